/* Sorting the replicas of a tensor's pieces into the distinct whole tensors that the ranks had.
 *
 * A rank's copy has the pieces that it held. The rest come from its own replica group: if it is the
 * k-th rank to hold its first piece, from the k-th holder of each other piece. */
#ifndef FSDP_TREE_DISTINCT_H
#define FSDP_TREE_DISTINCT_H

#include "tree/holders.h"

typedef struct fsdp_replica {
    uint64_t rank, piece;
    uint64_t content; /* equal for equal bytes, within one piece */
} fsdp_replica;

typedef struct fsdp_distinct {
    /* Given. */
    const fsdp_tensor *tensor;
    const fsdp_replica *replicas; /* in the order of their ranks */
    size_t replica_count, world_size;

    /* Makes a copy from the replicas with these indices, one for each piece. */
    fsdp_status (*make)(fsdp_tensor **out, const struct fsdp_distinct *self, const size_t *chosen,
                        fsdp_error *err);
    void *context;
} fsdp_distinct;

/* A per-rank node with a copy for every rank; equal ones are tied. Its role is for the caller to
 * set. */
fsdp_status fsdp_distinct_copies(fsdp_node **out, fsdp_arena *arena, const fsdp_distinct *given,
                                 fsdp_error *err);

/* The same node for one of the tensor's names, which only `holders` have. NULL if memory runs out.
 */
fsdp_node *fsdp_copies_held_by(fsdp_arena *arena, const fsdp_node *copies,
                               const fsdp_holders *holders);

#endif
