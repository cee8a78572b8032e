/* Turning the unpickled contents of a torch.save archive into a tree of dicts, values and tensors.
 */
#ifndef FSDP_FORMATS_COMMON_ARCHIVE_TREE_H
#define FSDP_FORMATS_COMMON_ARCHIVE_TREE_H

#include "copy/source.h"
#include "formats/common/archive/archive.h"
#include "formats/common/archive/distributed.h"

typedef struct fsdp_torch_tree {
    fsdp_source *source;   /* which gets the storages */
    fsdp_arena *arena;     /* for the nodes and tensors */
    int depth;             /* how many containers the result will be put inside */
    fsdp_job_facts *facts; /* if NULL, a distributed tensor is unreadable */
} fsdp_torch_tree;

/* Containers, values and dense tensors become what they are; so do NumPy's scalars and arrays. A
 * distributed tensor becomes a sharded one that has only this archive's pieces, and a subclass with
 * inner tensors a dict. Any other tensor becomes an unreadable node, and any other object an opaque
 * one. */
fsdp_status fsdp_torch_to_tree(fsdp_node **out, const fsdp_torch_tree *tree,
                               const fsdp_archive *archive, fsdp_error *err);

/* The same for a whole torch.save file, zip or legacy. What is not a container is put in a dict,
 * as "tensor" or "value". Errors name the file. */
fsdp_status fsdp_torch_read_file(fsdp_node **out, const fsdp_torch_tree *tree, size_t file,
                                 fsdp_error *err);

#endif
