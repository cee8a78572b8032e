/* The record of which ranks of a save had an entry, and which part of it each held. */
#ifndef FSDP_TREE_HOLDERS_H
#define FSDP_TREE_HOLDERS_H

#include "tree/intern.h"

/* What a rank held. Any larger number is a checksum of the boxes that it held of a tensor. */
enum {
    FSDP_HELD_ABSENT, /* its state lacked the entry */
    FSDP_HELD_WHOLE,
    FSDP_HELD_EMPTY /* it had the tensor, but no element of it */
};

typedef struct fsdp_rank_range {
    uint64_t first, count, held;
} fsdp_rank_range;

typedef struct fsdp_holders {
    fsdp_role role; /* of the copies in a per-rank node */
    size_t world_size;
    size_t count;
    fsdp_rank_range *ranges; /* ascending; at least one */
} fsdp_holders;

/* Adds ranks above those that it has, and makes *holders if that is NULL. False if memory runs out.
 */
bool fsdp_holders_add(fsdp_holders **holders, fsdp_arena *arena, fsdp_rank_range ranks);

/* NULL stands for all ranks, each with the whole. */
uint64_t fsdp_held_by(const fsdp_holders *holders, size_t rank);
size_t fsdp_lowest_holder(const fsdp_holders *holders);
bool fsdp_held_by_all(const fsdp_holders *holders);

/* Ranks that held the same are replicas. Counts them, and sets *before to those below `rank`. */
size_t fsdp_count_replicas(size_t *before, const fsdp_holders *holders, size_t rank);

/* Among the replicas of the first rank that held any element: the one with that index, or SIZE_MAX;
 * and their count. */
size_t fsdp_find_replica(const fsdp_holders *holders, size_t index, size_t *count);

/* Adds up boxes, in any order, to what a rank holds. Start from {0}. */
typedef struct fsdp_box_sum {
    uint64_t crc, elements;
} fsdp_box_sum;

void fsdp_box_sum_add(fsdp_box_sum *sum, const fsdp_box *box);
uint64_t fsdp_box_sum_held(const fsdp_box_sum *sum, const fsdp_tensor *tensor);

/* Numbers equal lists of ranks alike, so that a writer need give each only once. */
fsdp_status fsdp_holders_intern(size_t *number, fsdp_interner *known, const fsdp_holders *holders,
                                fsdp_error *err);

#endif
