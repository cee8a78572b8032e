/* What several ranks have: putting their values into a plan, and finding the copies that differ. */
#ifndef FSDP_STATE_PLAN_REPLICAS_H
#define FSDP_STATE_PLAN_REPLICAS_H

#include "state/plan/plan.h"
#include "tree/intern.h"

/* A rank's value, where that is not the lowest rank's. */
typedef struct fsdp_other_value {
    size_t entry, rank;
    fsdp_node *value;
} fsdp_other_value;

/* The checksum of a piece as one rank has it. */
typedef struct fsdp_piece_sum {
    uint64_t tensor, piece, crc;
} fsdp_piece_sum;

/* Start from {0} and a plan. */
typedef struct fsdp_replicas {
    fsdp_plan *plan;
    bool strict; /* fail on a difference */

    fsdp_buf sums;      /* of fsdp_piece_sum: this rank's */
    fsdp_buf differing; /* a byte for each tensor, which is set if it differs; empty if none does */

    /* Rank 0's. */
    fsdp_buf other_values; /* of fsdp_other_value */
    fsdp_interner seen;    /* entries and pieces */
    fsdp_buf firsts;       /* by those numbers: who had it first, and a piece's checksum there */
} fsdp_replicas;

/* The first half of a round. On rank 0, the plan's tree gets each value of the lowest rank that
 * has it. They last until the plan's next update. */
fsdp_status fsdp_gather_values(fsdp_replicas *replicas, fsdp_group *group, const fsdp_catalog *own);

/* Collective. On every rank, the plan's tree gets that rank's own values, and the lowest rank's of
 * those that it lacks. */
fsdp_status fsdp_all_gather_values(fsdp_plan *plan, fsdp_group *group, const fsdp_catalog *own);

/* Collective, and given this rank's status so far. Checksums every piece of the tensors that have
 * replicas, and sets `differing`. If no tensor has any, it returns `mine` and holds no round. */
fsdp_status fsdp_compare_replicas(fsdp_replicas *replicas, fsdp_group *group, fsdp_status mine);

void fsdp_replicas_free(fsdp_replicas *replicas);

#endif
