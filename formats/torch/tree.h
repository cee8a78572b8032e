/* An archive's contents as a tree. */
#ifndef FSDP_TORCH_TREE_H
#define FSDP_TORCH_TREE_H

#include "formats/torch/archive.h"

typedef struct fsdp_torch_tree {
    fsdp_arena *arena;
    int depth; /* how many containers the result will be put inside */
    /* Gives a new tensor its layout, and what else is needed to read the view later. */
    fsdp_status (*adopt)(fsdp_tensor *tensor, const fsdp_view *view, void *context,
                         fsdp_error *err);
    void *context;
} fsdp_torch_tree;

/* Containers, values and dense tensors become what they are; any other tensor becomes an
 * unreadable node, and any other object an opaque one. */
fsdp_status fsdp_torch_to_tree(fsdp_node **out, const fsdp_torch_tree *tree,
                               const fsdp_archive *archive, fsdp_error *err);

#endif
