/* Copying a save's data out of the trainer's memory. The plan then points at the copies. */
#ifndef FSDP_STATE_SAVE_STAGING_H
#define FSDP_STATE_SAVE_STAGING_H

#include "device/staging_buffer.h"
#include "state/save/steps.h"

/* It only ever grows, so that its pages are touched once. Start from {0} and a limit. */
typedef struct fsdp_pool {
    char *data; /* for what is in host memory */
    size_t size;
    fsdp_staging_buffer from_device; /* for what is on a device */
    size_t limit;                    /* on those two together */
    fsdp_staging_buffer changing;
} fsdp_pool;

void fsdp_pool_free(fsdp_pool *pool);

/* On the trainer's thread. If `is_lazy`, it copies the tensors that may change before the rest is
 * staged, whatever the pool's limit. */
fsdp_status fsdp_stage_begin(fsdp_saving *s, fsdp_pool *pool, bool is_lazy);

/* Whether this rank has replicas, not copied yet, that are too large to copy just for comparing. */
bool fsdp_has_large_replicas(const fsdp_saving *s);

/* Copies as many tensors as fit the pool: what this rank writes of them, and their replicas if
 * those have yet to be compared. *all says if that is all. A device's copies are only queued. */
fsdp_status fsdp_stage(bool *all, fsdp_saving *s, fsdp_pool *pool);

/* Waits for the copies of both calls. */
fsdp_status fsdp_stage_await(const fsdp_pool *pool, fsdp_error *err);

/* Moves the sink's items that were not staged to its front, and says how many those are. */
fsdp_status fsdp_unstaged_first(size_t *count, fsdp_saving *s);

#endif
