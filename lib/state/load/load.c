/* A collective load. Rank 0 reads the index for all, so that all open the same save. Each rank then
 * pairs its state with the checkpoint, and only when all fit does each read its parts. */
#include "checkpoint/examine.h"
#include "checkpoint/open.h"
#include "comm/heartbeat.h"
#include "copy/budget.h"
#include "state/load/match.h"
#include "util/abi.h"

typedef struct {
    fsdp_group group;
    const char *path;
    fsdp_load_options options;
    fsdp_open_options selection;
    fsdp_resources resources;
    fsdp_report report;
    fsdp_catalog own;
    fsdp_device *device;
    fsdp_checkpoint *checkpoint;
    fsdp_matching matching;
} loading;

static fsdp_status check_request(loading *l, const fsdp_state *state, fsdp_error *err)
{
    fsdp_status st = fsdp_import_options(&l->selection, sizeof l->selection, l->options.selection,
                                         FSDP_OPEN_CLEAN_NAMES, err);

    if (st == FSDP_OK)
        st = fsdp_import(&l->resources, sizeof l->resources, l->options.resources, err);
    if (st == FSDP_OK && (!l->path || !*l->path))
        st = fsdp_fail(err, FSDP_ERR_ARGUMENT, "the checkpoint's path is empty");
    if (st == FSDP_OK)
        st = fsdp_snapshot(&l->own, state, false, &l->group);
    l->device = st == FSDP_OK ? fsdp_snapshot_device(&l->own) : NULL;
    return st;
}

static fsdp_status agree_on_request(loading *l, fsdp_status st)
{
    fsdp_buf call = {0};

    if (st == FSDP_OK) {
        fsdp_buf_printf(&call, "load %s (", l->path);
        fsdp_describe_selection(&call, &l->selection);
        st = fsdp_buf_check(&call, &l->group.err);
    }
    st = fsdp_agree_on(&l->group, st, "%sflags %" PRIu64 ")", fsdp_buf_string(&call),
                       l->options.flags);
    fsdp_buf_free(&call);
    return st;
}

static fsdp_status compare_rivals(loading *l, const fsdp_resources *resources, fsdp_error *err)
{
    fsdp_job job = {.source = &l->checkpoint->source, .resources = resources};
    size_t count = l->matching.rivals.size / sizeof(fsdp_read_item);

    return count > 0 ? fsdp_compare_with_memory(&job, (fsdp_read_item *)l->matching.rivals.data,
                                                count, err)
                     : FSDP_OK;
}

static fsdp_status read_tensors(loading *l, const fsdp_resources *resources, fsdp_error *err)
{
    fsdp_job job = {.source = &l->checkpoint->source, .resources = resources};
    const fsdp_checkpoint_info *info = &l->checkpoint->info;
    fsdp_summary *summary = &l->report.summary;
    size_t count = l->matching.wants.size / sizeof(fsdp_read_item);
    fsdp_read_item *wants = (fsdp_read_item *)l->matching.wants.data;
    fsdp_status st = fsdp_read_into_memory(&job, wants, count, err);

    summary->bytes = job.bytes;
    summary->unchecked_bytes = job.unchecked_bytes;
    summary->has_fingerprint = info->has_fingerprint;
    summary->fingerprint = info->fingerprint;
    fsdp_report_notes(&l->report, l->checkpoint);
    if (job.unchecked_bytes > 0)
        fsdp_report_add(&l->report, (fsdp_finding){.type = FSDP_FOUND_UNCHECKED},
                        "%" PRIu64 " bytes were loaded that the %s format gave no means to check",
                        job.unchecked_bytes, info->format);
    return st == FSDP_OK ? compare_rivals(l, resources, err) : st;
}

static fsdp_status read_together(loading *l)
{
    fsdp_heartbeat heartbeat = {.verb = "finish loading", .path = l->path};
    const fsdp_resources *resources =
        fsdp_heartbeat_start(&heartbeat, &l->group, &l->resources, true);

    return fsdp_heartbeat_end(&heartbeat, &l->group, read_tensors(l, resources, &l->group.err));
}

fsdp_status fsdp_load(fsdp_report **out, fsdp_comm *comm, const char *path, fsdp_state *state,
                      const fsdp_load_options *options, fsdp_error *err)
{
    loading l = {.path = path};
    bool is_matched;
    fsdp_status st =
        fsdp_import_options(&l.options, sizeof l.options, options,
                            FSDP_LOAD_ALLOW_MISSING | FSDP_LOAD_ALLOW_UNEXPECTED, &l.group.err);

    st = fsdp_group_init(&l.group, comm, l.options.timeout, st);
    l.matching = (fsdp_matching){.state = state,
                                 .own = &l.own,
                                 .what = "checkpoint",
                                 .selection = &l.selection,
                                 .flags = l.options.flags,
                                 .report = &l.report};
    if (st == FSDP_OK)
        st = check_request(&l, state, &l.group.err);
    st = agree_on_request(&l, st);
    if (st == FSDP_OK)
        st = fsdp_divide_cpus(&l.resources, &l.group);
    /* A lenient load may have no use for what is damaged. */
    l.selection.size = sizeof l.selection;
    if (l.options.flags & FSDP_LOAD_ALLOW_UNEXPECTED)
        l.selection.flags |= FSDP_OPEN_KEEP_UNREADABLE;
    if (st == FSDP_OK)
        st = fsdp_group_open(&l.checkpoint, &l.group, path, &l.selection);
    if (st == FSDP_OK) {
        l.matching.stored = &l.checkpoint->source.catalog;
        st = fsdp_match_together(&l.matching, &l.group, FSDP_OK);
    }
    is_matched = st == FSDP_OK;
    if (st == FSDP_OK)
        st = read_together(&l);
    if (st == FSDP_OK)
        st = fsdp_match_finish(&l.matching, &l.group);
    else /* the copies of a failed read must not land after the trainer's next work */
        fsdp_device_end(l.device, st, NULL);
    if (st == FSDP_ERR_DAMAGED && l.group.rank == 0 && l.checkpoint)
        fsdp_record_damage(l.checkpoint, l.group.err.message);
    if (st != FSDP_OK && is_matched)
        fsdp_say_overwritten(&l.group.err);

    fsdp_matching_free(&l.matching);
    fsdp_close(l.checkpoint);
    fsdp_catalog_free(&l.own);
    return fsdp_report_deliver(out, &l.report, fsdp_group_result(&l.group, st, err), err);
}
