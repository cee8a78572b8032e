/* A scrub reads every tensor of a checkpoint, divided among the ranks, and goes on past damage.
 * Rank 0 then knows each tensor's CRC and all damaged ranges. Verify and salvage are built on it.
 */
#ifndef FSDP_OPS_SCRUB_H
#define FSDP_OPS_SCRUB_H

#include "ops/operation.h"
#include "tree/intern.h"

/* What reading a tensor, or some of it, has shown. */
typedef struct fsdp_scrubbed {
    uint64_t crc;
    uint64_t nan, inf, first_bad; /* if the scrub counts them */
} fsdp_scrubbed;

typedef struct fsdp_damaged_range {
    fsdp_damage where;
    size_t cause; /* its number in `causes` */
} fsdp_damaged_range;

/* Start from {0}. It is the operation's context, and may be the first member of a larger one. */
typedef struct fsdp_scrub {
    fsdp_operation op;
    fsdp_checkpoint *checkpoint;
    bool counts_not_finite;
    fsdp_arena arena;
    fsdp_scrubbed *tensors; /* by id, like the next */
    bool *is_damaged;
    fsdp_buf ranges;
    fsdp_interner causes;
} fsdp_scrub;

/* The operation is ready for fsdp_operation_agree() whatever the status, whose error it has. */
fsdp_status fsdp_scrub_init(fsdp_scrub *scrub, fsdp_checkpoint *checkpoint);

/* The operation's work() and merge(). */
fsdp_status fsdp_scrub_work(fsdp_buf *result, void *context, fsdp_error *err);
bool fsdp_scrub_merge(void *context, fsdp_cursor *result);

/* In its finish(). Sorts `ranges` by tensor and place, joins neighbours, and counts them. */
fsdp_status fsdp_scrub_sort(size_t *count, fsdp_scrub *scrub, fsdp_error *err);

/* Likewise. FSDP_ERR_DAMAGED if a tensor without damaged ranges lacks its stored fingerprint. */
fsdp_status fsdp_scrub_check_fingerprint(const fsdp_scrub *scrub, size_t id, fsdp_error *err);

/* fsdp_operation_end(), which also frees the scrub. */
fsdp_status fsdp_scrub_end(fsdp_report **out, fsdp_scrub *scrub, fsdp_status st, fsdp_error *err);

#endif
