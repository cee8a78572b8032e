#include "comm/heartbeat.h"

#include "util/clock.h"

#include <math.h>

/* With a long timeout, a failure should still end the others' work soon. */
#define LONGEST_INTERVAL 10.0

static void schedule(fsdp_heartbeat *heartbeat)
{
    heartbeat->due = fsdp_seconds() + fmin(heartbeat->group.timeout / 4, LONGEST_INTERVAL);
    heartbeat->bytes_then = heartbeat->bytes;
}

/* Returns whether any rank is still at work. */
static bool hold_round(fsdp_heartbeat *heartbeat, fsdp_status mine, bool is_at_work)
{
    fsdp_group *group = &heartbeat->group;
    fsdp_status st;

    group->flag = is_at_work;
    st = fsdp_gather_call(group, mine, "%s %s", heartbeat->verb, heartbeat->path);
    if (st != FSDP_OK && heartbeat->clear_away)
        heartbeat->clear_away(heartbeat->context);
    heartbeat->verdict = fsdp_broadcast(group, st, NULL);
    schedule(heartbeat);
    return heartbeat->verdict == FSDP_OK && group->flag;
}

void fsdp_heartbeat_tick(fsdp_heartbeat *heartbeat)
{
    if (heartbeat->group.size > 1 && heartbeat->verdict == FSDP_OK &&
        heartbeat->bytes != heartbeat->bytes_then && fsdp_seconds() >= heartbeat->due)
        hold_round(heartbeat, FSDP_OK, true);
}

static bool on_progress(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    fsdp_heartbeat *heartbeat = context;
    const fsdp_resources *callers = &heartbeat->callers;

    heartbeat->bytes = done_bytes;
    if (heartbeat->is_ticked_by_job)
        fsdp_heartbeat_tick(heartbeat);
    return heartbeat->verdict == FSDP_OK &&
           (!callers->progress ||
            callers->progress(callers->progress_context, done_bytes, total_bytes));
}

const fsdp_resources *fsdp_heartbeat_start(fsdp_heartbeat *heartbeat, const fsdp_group *group,
                                           const fsdp_resources *callers, bool jobs_tick)
{
    fsdp_group_init(&heartbeat->group, group->comm, group->timeout, FSDP_OK);
    heartbeat->is_ticked_by_job = jobs_tick;
    heartbeat->callers = heartbeat->resources = *callers;
    heartbeat->resources.size = sizeof heartbeat->resources;
    heartbeat->resources.progress = on_progress;
    heartbeat->resources.progress_context = heartbeat;
    schedule(heartbeat);
    return &heartbeat->resources;
}

fsdp_status fsdp_heartbeat_end(fsdp_heartbeat *heartbeat, fsdp_group *group, fsdp_status mine)
{
    const fsdp_resources *callers = &heartbeat->callers;

    if (heartbeat->verdict == FSDP_OK) {
        fsdp_group_result(group, mine, &heartbeat->group.err);
        /* A rank can be told to stop while it waits for the others. */
        while (hold_round(heartbeat, mine, false))
            if (heartbeat->is_ticked_by_job && callers->progress &&
                !callers->progress(callers->progress_context, heartbeat->bytes, heartbeat->bytes))
                mine = fsdp_fail(&heartbeat->group.err, FSDP_ERR_CANCELLED, "cancelled");
    }
    return fsdp_group_result(&heartbeat->group, heartbeat->verdict, &group->err);
}
