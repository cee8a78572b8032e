/* Joining the trees that the ranks of a job saved, one at a time, into one.
 *
 * A sharded tensor gets every rank's pieces. What several ranks have is kept once if their copies
 * agree. If they differ, each rank's is kept, as a save would: see tree/copies.h. */
#ifndef FSDP_FORMATS_COMMON_JOIN_JOIN_H
#define FSDP_FORMATS_COMMON_JOIN_JOIN_H

#include "copy/source.h"

/* How many levels a join can add to a tree: a subtree's name, and a per-rank entry. */
#define FSDP_JOIN_DEPTH 2

/* Set `source`, and leave the rest zero unless it applies. */
typedef struct fsdp_join {
    fsdp_source *source;
    bool shapes_grow; /* a sharded tensor's shape is the largest that any rank gives */
    fsdp_arena arena;
    size_t highest_rank;
    struct fsdp_place *root, *places;
} fsdp_join;

/* The tree goes under `subtree` unless that is NULL, and may be freed afterwards. */
fsdp_status fsdp_join_add(fsdp_join *join, const char *subtree, size_t rank, const fsdp_node *tree,
                          fsdp_error *err);

/* Sets the catalog's root. All ranks are below `world_size`, unless that is 0 for unknown.
 * Unless the files are known to `record_shards`, a note says that a tensor that differs may be one.
 */
fsdp_status fsdp_join_finish(fsdp_join *join, size_t world_size, bool record_shards,
                             fsdp_error *err);
void fsdp_join_free(fsdp_join *join);

/* FSDP_ERR_DAMAGED, naming the absent ones, unless `ranks` has all below `world_size`. It is an
 * ascending array of uint64_t, one for each file like `example` in the directory. */
fsdp_status fsdp_check_ranks_present(const fsdp_buf *ranks, size_t world_size,
                                     const char *directory, const char *example, fsdp_error *err);

#endif
