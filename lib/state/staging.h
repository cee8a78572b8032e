/* Copying a save's data out of the trainer's memory. The plan then points at the copies. */
#ifndef FSDP_STATE_STAGING_H
#define FSDP_STATE_STAGING_H

#include "state/saving.h"

/* It only ever grows, so that its pages are touched once. Start from {0} and a limit. */
typedef struct fsdp_pool {
    char *data;
    size_t size, limit;
} fsdp_pool;

/* Copies the tensors that may change before a lazy save has staged. They are outside the pool. */
fsdp_status fsdp_stage_changing(fsdp_saving *s);

/* Copies as many of the sink's items as fit the pool, and moves the others to its front.
 * *unstaged is how many those are. */
fsdp_status fsdp_stage(size_t *unstaged, fsdp_saving *s, fsdp_pool *pool);

#endif
