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

/* Copies as many of the tensors that this rank writes as fit the pool. *all says if that is all. */
fsdp_status fsdp_stage(bool *all, fsdp_saving *s, fsdp_pool *pool);

/* Moves the sink's items that were not staged to its front, and says how many those are. */
fsdp_status fsdp_unstaged_first(size_t *count, fsdp_saving *s);

#endif
