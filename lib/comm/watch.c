#include "comm/watch.h"

#include "core/os.h"

#include <math.h>

/* With a long timeout, a failure should still end the others' work soon. */
#define LONGEST_INTERVAL 10.0

static void wind(fsdp_watch *watch)
{
    watch->due = fsdp_seconds() + fmin(watch->group.timeout / 4, LONGEST_INTERVAL);
    watch->bytes_then = watch->bytes;
}

/* Returns whether any rank is still at work. */
static bool hold_round(fsdp_watch *watch, fsdp_status mine, bool is_at_work)
{
    fsdp_group *group = &watch->group;
    fsdp_status st;

    group->is_at_work = is_at_work;
    st = fsdp_collect_call(group, mine, "%s %s", watch->verb, watch->path);
    if (st != FSDP_OK && watch->clear_away)
        watch->clear_away(watch->context);
    watch->verdict = fsdp_announce(group, st, NULL);
    wind(watch);
    return watch->verdict == FSDP_OK && group->is_at_work;
}

void fsdp_watch_tick(fsdp_watch *watch)
{
    if (watch->group.size > 1 && watch->verdict == FSDP_OK && watch->bytes != watch->bytes_then &&
        fsdp_seconds() >= watch->due)
        hold_round(watch, FSDP_OK, true);
}

static bool on_progress(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    fsdp_watch *watch = context;
    const fsdp_resources *callers = &watch->callers;

    watch->bytes = done_bytes;
    if (watch->is_ticked_by_job)
        fsdp_watch_tick(watch);
    return watch->verdict == FSDP_OK &&
           (!callers->progress ||
            callers->progress(callers->progress_context, done_bytes, total_bytes));
}

const fsdp_resources *fsdp_watch_start(fsdp_watch *watch, const fsdp_group *group,
                                       const fsdp_resources *callers, bool jobs_tick)
{
    fsdp_group_init(&watch->group, group->comm, group->timeout, FSDP_OK);
    watch->is_ticked_by_job = jobs_tick;
    watch->callers = watch->resources = *callers;
    watch->resources.size = sizeof watch->resources;
    watch->resources.progress = on_progress;
    watch->resources.progress_context = watch;
    wind(watch);
    return &watch->resources;
}

fsdp_status fsdp_watch_end(fsdp_watch *watch, fsdp_group *group, fsdp_status mine)
{
    const fsdp_resources *callers = &watch->callers;

    if (watch->verdict == FSDP_OK) {
        fsdp_group_result(group, mine, &watch->group.err);
        /* A rank can be told to stop while it waits for the others. */
        while (hold_round(watch, mine, false))
            if (watch->is_ticked_by_job && callers->progress &&
                !callers->progress(callers->progress_context, watch->bytes, watch->bytes))
                mine = fsdp_fail(&watch->group.err, FSDP_ERR_CANCELLED, "cancelled");
    }
    return fsdp_group_result(&watch->group, watch->verdict, &group->err);
}
