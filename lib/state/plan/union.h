/* On rank 0: merging the ranks' trees into the checkpoint's. */
#ifndef FSDP_STATE_PLAN_UNION_H
#define FSDP_STATE_PLAN_UNION_H

#include "tree/catalog.h"
#include "tree/intern.h"

/* The `stored` of a tensor in the union, which has no layout yet. */
typedef struct fsdp_claims {
    fsdp_buf records; /* as a layout's: the boxes that ranks hold, with the rank for the file */
    size_t last_rank; /* the last one to have it, plus 1 */
    struct fsdp_claims *next;
} fsdp_claims;

/* Start from {0}. Its values are all None. */
typedef struct fsdp_union {
    fsdp_catalog catalog;
    size_t rank_count;
    fsdp_claims *claims;

    /* If set, these are the names under which ranks have things of different types, shapes or
     * lengths. One that is met and not listed is added, and the union is then to be made again.
     * Under those that are listed, each rank's copy is kept. */
    fsdp_interner *unlike;
} fsdp_union;

/* Adds the next rank's tree. What cannot go together is FSDP_ERR_MISMATCH. */
fsdp_status fsdp_union_add(fsdp_union *all, const fsdp_catalog *theirs, fsdp_error *err);

/* After the last rank: checks the per-rank entries, records the holders, and indexes the catalog.
 */
fsdp_status fsdp_union_close(fsdp_union *all, fsdp_error *err);

void fsdp_union_free(fsdp_union *all);

#endif
