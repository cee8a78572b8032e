/* A lazy save reads the trainer's memory after its start has returned. A few bytes of each piece in
 * host memory, taken at the start, show whether the trainer has written it meanwhile: a collective,
 * an average or a step rewrites all of a tensor. A write to other elements alone goes unseen. */
#ifndef FSDP_STATE_SAVE_SAMPLES_H
#define FSDP_STATE_SAVE_SAMPLES_H

#include "state/plan/plan.h"

/* Fills `out`, for the tensors that have not been copied. */
fsdp_status fsdp_take_samples(fsdp_buf *out, const fsdp_plan *plan, fsdp_error *err);

/* After the last read of the trainer's memory. A change is FSDP_ERR_CANCELLED. */
fsdp_status fsdp_check_samples(const fsdp_buf *samples, fsdp_error *err);

#endif
