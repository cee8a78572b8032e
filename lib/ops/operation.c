#include "ops/operation.h"

#include "checkpoint/open.h"
#include "copy/budget.h"
#include "copy/partials.h"
#include "formats/common/listing.h"
#include "storage/os.h"
#include "tree/serialize_report.h"
#include "util/abi.h"
#include "util/clock.h"
#include "util/crc.h"

/* Opening every file on every rank would weigh on a parallel filesystem. */
#define SAMPLED_FILES 16

#define PROGRESS_SECONDS 0.1

void fsdp_operation_init(fsdp_operation *team, fsdp_checkpoint *input, fsdp_checkpoint *other,
                         bool together)
{
    fsdp_group_init(&team->group, together ? input->comm : NULL, input->timeout, FSDP_OK);
    team->inputs[0] = input;
    team->inputs[1] = other;
    team->job.source = &input->source;
    team->job.other = other ? &other->source : NULL;
}

static size_t input_count(const fsdp_operation *team)
{
    return team->inputs[1] ? 2 : 1;
}

/* What fails here fails again, with a better message, if the job needs that file. */
static uint64_t sample_files(const fsdp_checkpoint *input)
{
    size_t count = input->info.file_count;
    uint64_t crc = 0, stamp;

    for (size_t i = 0; i < count; i += fsdp_ceil_div(count, SAMPLED_FILES)) {
        fsdp_listing_stamp(&stamp, input->source.files, i, NULL);
        crc = fsdp_crc64(crc, &stamp, sizeof stamp);
    }
    return crc;
}

typedef struct {
    const char *path;
    uint64_t sample;
} sighting;

static fsdp_status compare_sample(void *context, size_t rank, fsdp_cursor theirs, fsdp_error *err)
{
    const sighting *ours = context;

    if (fsdp_take_u64(&theirs) == ours->sample)
        return FSDP_OK;
    return fsdp_fail(err, FSDP_ERR_MISMATCH,
                     "rank %zu finds other files at %s than rank 0; they must be on a filesystem "
                     "that all ranks share, and stay as they are",
                     rank, ours->path);
}

/* Rank 0 reads the metadata for all. Where data files have no save id, as torch's DCP has not,
 * nothing else would keep hosts that each have another save at that path from mixing them. */
static fsdp_status agree_on_files(fsdp_group *group, const fsdp_checkpoint *input)
{
    sighting ours = {input->source.path, sample_files(input)};
    fsdp_buf payload = {.data = (char *)&ours.sample, .size = sizeof ours.sample};

    return fsdp_broadcast(group, fsdp_gather(group, FSDP_OK, &payload, compare_sample, &ours),
                          NULL);
}

fsdp_status fsdp_operation_agree(fsdp_operation *team, fsdp_status mine,
                                 const fsdp_resources *resources, const char *verb,
                                 fsdp_buf *details)
{
    fsdp_group *group = &team->group;
    const char *words = fsdp_buf_string(details);
    fsdp_status st = mine == FSDP_OK ? fsdp_buf_check(details, &group->err) : mine;

    team->heartbeat.verb = verb;
    team->heartbeat.path = team->inputs[0]->source.path;
    if (st == FSDP_OK)
        st = fsdp_import(&team->callers, sizeof team->callers, resources, &group->err);
    st = fsdp_agree_on(group, st, "%s %s %s", verb, team->heartbeat.path, words);
    fsdp_buf_free(details);
    for (size_t i = 0; st == FSDP_OK && group->size > 1 && i < input_count(team); i++)
        st = agree_on_files(group, team->inputs[i]);

    return st == FSDP_OK ? fsdp_divide_cpus(&team->callers, group) : st;
}

static bool tell_caller(fsdp_operation *team, uint64_t done, uint64_t total)
{
    team->told_bytes = done;
    team->told_at = fsdp_seconds();
    return !team->callers.progress ||
           team->callers.progress(team->callers.progress_context, done, total);
}

/* Ranks have like shares, so one's progress stands for that of all, without a message. */
static bool on_progress(void *context, uint64_t done, uint64_t total)
{
    fsdp_operation *team = context;

    if (team->group.size > 1) {
        done = done < total ? (uint64_t)((double)done / (double)total * (double)team->total_bytes)
                            : team->total_bytes;
        total = team->total_bytes;
    }
    return tell_caller(team, done, total);
}

static void start_watch(fsdp_operation *team)
{
    fsdp_resources resources = team->callers;

    resources.progress = on_progress;
    resources.progress_context = team;
    team->heartbeat.clear_away = team->ops->clear_away;
    team->heartbeat.context = team->context;
    team->job.resources = fsdp_heartbeat_start(&team->heartbeat, &team->group, &resources, true);
}

static void gather_parts(fsdp_operation *team, bool gather)
{
    for (size_t i = 0; i < input_count(team); i++)
        team->inputs[i]->source.parts = gather ? &team->parts[i] : NULL;
}

fsdp_status fsdp_operation_execute(fsdp_operation *team, fsdp_sink *sink, fsdp_error *err)
{
    fsdp_status st;

    team->job.sink = sink;
    gather_parts(team, team->group.size > 1);
    st = fsdp_execute(&team->job, err);
    gather_parts(team, false);
    team->job.sink = NULL;
    return st;
}

fsdp_status fsdp_operation_step(fsdp_operation *team, fsdp_error *err)
{
    if (team->group.size > 1 && fsdp_seconds() >= team->told_at + PROGRESS_SECONDS &&
        !tell_caller(team, team->told_bytes, team->total_bytes))
        return fsdp_fail(err, FSDP_ERR_CANCELLED, "cancelled");
    team->heartbeat.bytes++;
    fsdp_heartbeat_tick(&team->heartbeat);
    return fsdp_group_result(&team->heartbeat.group, team->heartbeat.verdict, err);
}

/* Moves the job's results to the account, after what work() has put there. */
static void close_account(fsdp_buf *account, fsdp_operation *team)
{
    fsdp_buf_u64(account, team->job.bytes);
    fsdp_buf_u64(account, team->job.unchecked_bytes);
    team->job.bytes = team->job.unchecked_bytes = 0;
    for (size_t i = 0; i < FSDP_COUNT_OF(team->parts); i++) {
        account->failed |= team->parts[i].failed;
        fsdp_buf_sized(account, team->parts[i].data, team->parts[i].size);
        team->parts[i].size = 0;
    }
}

static fsdp_status take_account(void *context, size_t rank, fsdp_cursor in, fsdp_error *err)
{
    fsdp_operation *team = context;
    bool makes_sense = team->ops->hear(team->context, &in);

    team->job.bytes += fsdp_take_u64(&in);
    team->job.unchecked_bytes += fsdp_take_u64(&in);
    for (size_t i = 0, size; i < FSDP_COUNT_OF(team->parts); i++) {
        const char *parts = fsdp_take_sized(&size, &in);

        fsdp_buf_add(&team->parts[i], parts, size);
    }
    if (!makes_sense || in.failed || in.left > 0)
        return fsdp_fail(err, FSDP_ERR_COMM, "the message from rank %zu is garbled", rank);
    return FSDP_OK;
}

static fsdp_status conclude(fsdp_operation *team, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    for (size_t i = 0; st == FSDP_OK && i < input_count(team); i++) {
        if (team->group.size > 1)
            st = fsdp_check_unchanged(team->inputs[i], err);
        if (st == FSDP_OK)
            st = fsdp_check_partials(&team->job, &team->inputs[i]->source, &team->parts[i], err);
    }
    team->report.summary.bytes = team->job.bytes;
    team->report.summary.unchecked_bytes = fsdp_min(team->job.unchecked_bytes, team->job.bytes);
    return st == FSDP_OK ? team->ops->conclude(team->context, err) : st;
}

static fsdp_status share_report(fsdp_operation *team, fsdp_status verdict)
{
    fsdp_buf message = {0};
    fsdp_cursor in;
    fsdp_status st;

    if (verdict == FSDP_OK && team->group.rank == 0 && team->group.size > 1)
        fsdp_put_report(&message, &team->report);
    st = fsdp_broadcast(&team->group, verdict, &message);
    in = fsdp_cursor_over(message.data, message.size);
    if (st == FSDP_OK && team->group.rank > 0)
        fsdp_take_report(&team->report, &in);
    fsdp_buf_free(&message);
    return st;
}

static fsdp_status settle(fsdp_operation *team, fsdp_buf *account)
{
    fsdp_group *group = &team->group;
    fsdp_status st = FSDP_OK;

    /* A rank may have been told to stop while it waited for the others. */
    if (group->size > 1 && !on_progress(team, 0, 0))
        st = fsdp_fail(&group->err, FSDP_ERR_CANCELLED, "cancelled");
    close_account(account, team);
    st = fsdp_gather(group, st, account, take_account, team);
    if (st == FSDP_OK && group->rank == 0)
        st = conclude(team, &group->err);
    if (st != FSDP_OK && team->ops->clear_away)
        team->ops->clear_away(team->context);
    return share_report(team, st);
}

fsdp_status fsdp_operation_run(fsdp_operation *team, const fsdp_operation_ops *ops, void *context)
{
    fsdp_buf account = {0};
    fsdp_status st;

    team->ops = ops;
    team->context = context;
    start_watch(team);
    st = fsdp_heartbeat_end(&team->heartbeat, &team->group,
                            ops->work(&account, context, &team->group.err));
    if (st == FSDP_OK)
        st = settle(team, &account);
    fsdp_buf_free(&account);
    return st;
}

fsdp_status fsdp_operation_end(fsdp_report **out, fsdp_operation *team, fsdp_status st,
                               fsdp_error *err)
{
    for (size_t i = 0; i < FSDP_COUNT_OF(team->parts); i++)
        fsdp_buf_free(&team->parts[i]);
    return fsdp_report_deliver(out, &team->report, fsdp_group_result(&team->group, st, err), err);
}
