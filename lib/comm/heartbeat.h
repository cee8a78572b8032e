/* A heartbeat, for a step that can take longer than the timeout. Every quarter of that, the
 * ranks hold a round in which each says whether it is still at work. A rank takes part only if it
 * is done or has made progress since the last, so the timeout limits standing still, not slowness.
 * A failure on one rank ends the step on all at the next round. */
#ifndef FSDP_COMM_HEARTBEAT_H
#define FSDP_COMM_HEARTBEAT_H

#include "comm/rounds.h"

/* Set the first fields, of which the hook is optional, and then call fsdp_heartbeat_start(). */
typedef struct fsdp_heartbeat {
    const char *verb, *path;           /* the step, in words that all ranks must agree on */
    void (*clear_away)(void *context); /* on rank 0, before the others hear of a failure */
    void *context;

    fsdp_group group; /* of its own, since another thread may be doing the work */
    double due;
    uint64_t bytes_then;
    _Atomic uint64_t bytes;
    _Atomic fsdp_status verdict;
    bool is_ticked_by_job;
    fsdp_resources callers, resources;
} fsdp_heartbeat;

/* Returns resources for the step's jobs: the caller's, which must be whole, with a progress
 * callback that also feeds the heartbeat. If `jobs_tick`, that callback holds the rounds. */
const fsdp_resources *fsdp_heartbeat_start(fsdp_heartbeat *heartbeat, const fsdp_group *group,
                                           const fsdp_resources *callers, bool jobs_tick);

/* Holds a round if one is due. */
void fsdp_heartbeat_tick(fsdp_heartbeat *heartbeat);

/* Collective. Waits until all ranks are done, and returns the first failure of any. Its error
 * is in `group`, where that of `mine` must be. */
fsdp_status fsdp_heartbeat_end(fsdp_heartbeat *heartbeat, fsdp_group *group, fsdp_status mine);

#endif
