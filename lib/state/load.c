/* A collective load, in five rounds:
 *
 *  1. All ranks ask for the same thing.
 *  2. Rank 0 reads the index for all, so that all open the same save.
 *  3. Each rank pairs its state with the checkpoint. Nothing has changed yet.
 *  4. Each rank reads its parts.
 *  5. No rank gave up waiting for that, so values are assigned. */
#include "comm/rounds.h"
#include "core/abi.h"
#include "engine/checkpoint.h"
#include "engine/recognise.h"
#include "state/match.h"

#include <string.h>

typedef struct {
    fsdp_group group;
    const char *path;
    fsdp_load_options options;
    fsdp_open_options selection;
    fsdp_report report;
    fsdp_catalog own;
    fsdp_checkpoint *checkpoint;
    fsdp_matching matching;
    struct stat before; /* on rank 0: the path, before its index was read */
} loading;

static fsdp_status check_request(loading *l, const fsdp_state *state, fsdp_error *err)
{
    fsdp_status st =
        fsdp_import_options(&l->selection, sizeof l->selection, l->options.selection, 0, err);

    if (st == FSDP_OK && (!l->path || !*l->path))
        st = fsdp_fail(err, FSDP_ERR_ARGUMENT, "the checkpoint's path is empty");
    return st == FSDP_OK ? fsdp_snapshot(&l->own, state, err) : st;
}

static void describe_globs(fsdp_buf *call, const char *what, const char *const *globs)
{
    for (; globs && *globs; globs++)
        fsdp_buf_printf(call, "%s '%s', ", what, *globs);
}

static fsdp_status agree_on_request(loading *l, fsdp_status st)
{
    fsdp_buf call = {0};

    if (st == FSDP_OK) {
        fsdp_buf_printf(&call, "load %s (", l->path);
        describe_globs(&call, "select", (const char *[]){l->selection.select, NULL});
        describe_globs(&call, "include", l->selection.include);
        describe_globs(&call, "exclude", l->selection.exclude);
        fsdp_buf_printf(&call, "flags %" PRIu64 ", fsdp-ckpt " FSDP_VERSION ")", l->options.flags);
    }
    st = fsdp_agree_on(&l->group, st, &call);
    fsdp_buf_free(&call);
    return st;
}

/* The message is the index, a NUL, and its format's name. */
static fsdp_status share_index(fsdp_buf *message, loading *l)
{
    const fsdp_format *format = NULL;
    fsdp_status st = FSDP_OK;

    if (l->group.rank == 0) {
        stat(l->path, &l->before);
        st = fsdp_read_index(&format, message, l->path, &l->group.err);
    }
    if (l->group.rank == 0 && st == FSDP_OK)
        fsdp_buf_printf(message, "%c%s", '\0', format->name);
    return fsdp_announce(&l->group, st, message);
}

static fsdp_status open_and_match(loading *l, fsdp_buf *message, fsdp_error *err)
{
    const char *index = fsdp_buf_string(message), *end = memrchr(index, '\0', message->size);
    const fsdp_format *format = end ? fsdp_format_named(end + 1) : NULL;
    fsdp_status st;

    if (!format)
        return fsdp_fail(err, FSDP_ERR_COMM, "the message from rank 0 is garbled");
    message->size = (size_t)(end - index);
    st = fsdp_open_indexed(&l->checkpoint, l->path, format, message, l->options.selection, err);
    if (st != FSDP_OK)
        return st;
    l->matching.stored = &l->checkpoint->source.catalog;
    return fsdp_match(&l->matching, err);
}

static fsdp_status take_used(void *context, size_t rank, fsdp_cursor payload, fsdp_error *err)
{
    fsdp_buf *used = context;

    if (payload.left != used->size)
        return fsdp_fail(err, FSDP_ERR_MISMATCH, "rank %zu sees another checkpoint than rank 0",
                         rank);
    for (size_t i = 0; i < used->size; i++)
        used->data[i] = (char)(used->data[i] || payload.at[i]);
    return FSDP_OK;
}

/* Without a save id, ranks that opened one file at different times may each have another. */
static fsdp_status check_not_replaced(const loading *l, fsdp_error *err)
{
    struct stat now;

    if (!S_ISREG(l->before.st_mode) ||
        (stat(l->path, &now) == 0 && fsdp_same_version(&l->before, &now)))
        return FSDP_OK;
    return fsdp_fail(err, FSDP_ERR_REPLACED, "%s was replaced while being read; try again",
                     l->path);
}

static fsdp_status agree_on_matching(loading *l, fsdp_status st)
{
    fsdp_buf *used = &l->matching.used;

    st = fsdp_collect(&l->group, st, used, take_used, used);
    if (st == FSDP_OK)
        st = check_not_replaced(l, &l->group.err);
    st = fsdp_announce(&l->group, st, used);
    if (st != FSDP_OK)
        return st;
    /* Every rank has the same facts here, and so comes to the same status. */
    return fsdp_match_leftovers(&l->matching, l->options.flags & FSDP_LOAD_ALLOW_UNEXPECTED,
                                &l->group.err);
}

/* Formats without ties store a tied tensor once for each name, and the copies may differ. */
static fsdp_status check_rivals(loading *l, fsdp_error *err)
{
    fsdp_job job = {.source = &l->checkpoint->source, .resources = l->options.resources};
    size_t count = l->matching.rivals.size / sizeof(fsdp_want);
    fsdp_want *rivals = (fsdp_want *)l->matching.rivals.data;
    fsdp_status st = count > 0 ? fsdp_fill_compare(&job, rivals, count, err) : FSDP_OK;
    const fsdp_tensor *reported = NULL;

    for (size_t i = 0; st == FSDP_OK && i < count; i++) {
        const char *name = rivals[i].tensor->info.name;

        if (!rivals[i].differs || rivals[i].tensor == reported)
            continue;
        reported = rivals[i].tensor;
        fsdp_report_add(
            &l->report, (fsdp_finding){.type = FSDP_FOUND_CONFLICT, .name = name},
            "'%s' was not loaded: the state ties it to an earlier name, under which the "
            "checkpoint has other values",
            name);
    }
    return st;
}

static fsdp_status read_tensors(loading *l, fsdp_error *err)
{
    fsdp_job job = {.source = &l->checkpoint->source, .resources = l->options.resources};
    const fsdp_checkpoint_info *info = &l->checkpoint->info;
    fsdp_summary *summary = &l->report.summary;
    size_t count = l->matching.wants.size / sizeof(fsdp_want);
    fsdp_want *wants = (fsdp_want *)l->matching.wants.data;
    fsdp_status st = fsdp_fill(&job, wants, count, err);

    if (st == FSDP_OK)
        st = fsdp_fill_check(&job, wants, count, err);

    /* Between them, the ranks look at every file, even one that none has read from. */
    for (size_t i = l->group.rank;
         st == FSDP_OK && !l->checkpoint->is_selection && i < info->file_count; i += l->group.size)
        st = fsdp_check_file(l->checkpoint, i, false, err);
    summary->bytes = job.bytes;
    summary->unchecked_bytes = job.unchecked_bytes;
    summary->has_fingerprint = info->has_fingerprint;
    summary->fingerprint = info->fingerprint;
    if (job.unchecked_bytes > 0)
        fsdp_report_add(&l->report, (fsdp_finding){.type = FSDP_FOUND_UNCHECKED},
                        "%" PRIu64 " bytes were loaded that the %s format gave no means to check",
                        job.unchecked_bytes, info->format);
    return st == FSDP_OK ? check_rivals(l, err) : st;
}

static void assign_values(const fsdp_buf *assignments)
{
    for (size_t i = 0; i < assignments->size / sizeof(fsdp_assignment); i++) {
        const fsdp_assignment *assignment = (const fsdp_assignment *)assignments->data + i;

        *assignment->target = *assignment->value;
        assignment->target->marked = true;
    }
}

fsdp_status fsdp_load(fsdp_report **out, fsdp_comm *comm, const char *path, fsdp_state *state,
                      const fsdp_load_options *options, fsdp_error *err)
{
    loading l = {.path = path};
    fsdp_buf message = {0};
    fsdp_status st =
        fsdp_import_options(&l.options, sizeof l.options, options,
                            FSDP_LOAD_ALLOW_MISSING | FSDP_LOAD_ALLOW_UNEXPECTED, &l.group.err);

    st = fsdp_group_init(&l.group, comm, l.options.timeout, st);
    l.matching = (fsdp_matching){.state = state,
                                 .own = &l.own,
                                 .rank = l.group.rank,
                                 .world_size = l.group.size,
                                 .allow_missing = l.options.flags & FSDP_LOAD_ALLOW_MISSING,
                                 .report = &l.report};
    if (st == FSDP_OK)
        st = check_request(&l, state, &l.group.err);
    st = agree_on_request(&l, st);
    if (st == FSDP_OK)
        st = share_index(&message, &l);
    if (st == FSDP_OK)
        st = agree_on_matching(&l, open_and_match(&l, &message, &l.group.err));
    fsdp_buf_free(&message);
    if (st == FSDP_OK)
        st = fsdp_agree(&l.group, read_tensors(&l, &l.group.err));
    if (st == FSDP_OK)
        st = fsdp_agree(&l.group, FSDP_OK);
    if (st == FSDP_OK)
        assign_values(&l.matching.assignments);

    fsdp_matching_free(&l.matching);
    fsdp_close(l.checkpoint);
    fsdp_catalog_free(&l.own);
    if (st != FSDP_OK)
        fsdp_error_set(err, st, "%s", l.group.err.message);
    return fsdp_report_deliver(out, &l.report, st, err);
}
