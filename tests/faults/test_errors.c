/* Each call that a job makes to the system goes wrong in turn, in each way that it can. */
#include "jobs.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#define KIND(kind) (1U << (kind))
#define RENAMES (KIND(CALL_RENAME) | KIND(CALL_RENAME_IF_FREE))
#define NEED_SPACE (KIND(CALL_UNLINK) - 1)
#define CHANGE_FILES (KIND(CALL_OPEN) - 1)
#define TOUCH_FILES (KIND(CALL_ALLOCATE) - 1)
#define NEED_MEMORY (KIND(CALL_ALLOCATE) | KIND(CALL_THREAD))

/* If one of these fails, the data may be lost, and so the job must fail. */
#define VITAL (NEED_SPACE & ~KIND(CALL_SYNC_DIRECTORY))

typedef struct {
    const char *name;
    unsigned kinds; /* of the calls that it can strike */
    fate fate;
    bool lasts; /* it strikes all the actor's later calls too */
    bool kills;
} fault;

static const fault faults[] = {
    {"EIO", TOUCH_FILES, {EIO}},
    {"a full disk", NEED_SPACE, {ENOSPC}, .lasts = true},
    {"a rename that lies", RENAMES, {ENOENT, .happens_anyway = true}},
    {"no memory", NEED_MEMORY, {ENOMEM}},
    {"a kill", CHANGE_FILES, .kills = true},
};

static struct {
    const job *job;
    version before;
    size_t entries_before, entries_after; /* on the disk, if nothing is left over */
    const fault *fault;
    int actor;
    size_t point;
    atomic_size_t calls;
    call_kind struck;
} trial;

static fate inject(const system_call *call)
{
    const fault *f = trial.fault;
    size_t number;

    if (call->actor != trial.actor || !(f->kinds & KIND(call->kind)))
        return (fate){0};
    number = trial.calls++;
    if (number < trial.point || (number > trial.point && !f->lasts))
        return (fate){0};
    if (f->kills)
        raise(SIGKILL);
    if (number == trial.point)
        trial.struck = call->kind;
    /* A disk fills up in the middle of a write, and it is the rest that fails. */
    if (number == trial.point && f->lasts && call->kind == CALL_WRITE)
        return (fate){.is_short = true};
    return f->fate;
}

static void expect(bool holds, const char *what, const char *message)
{
    if (!holds)
        ck_abort_msg("%s to %s path, %s at point %zu of rank %d (%s): %s: %s", trial.job->name,
                     trial.before == OLD ? "an old" : "a new", trial.fault->name, trial.point,
                     trial.actor, call_name(trial.struck), what, message);
}

static outcome run_trial(void)
{
    return run_job(trial.job, output_of(trial.job).text, NEW, trial.before == OLD, true);
}

static void check_message(const outcome *o)
{
    int code = trial.fault->fate.error;
    const fsdp_error *own = &o->of[trial.actor];

    if (code == ENOMEM) {
        expect(own->status == FSDP_ERR_MEMORY, "the error is not of memory", first_failure(o));
        return;
    }
    for (const fsdp_error *err = o->of; err < o->of + o->ranks; err++) {
        char rank[16];

        snprintf(rank, sizeof rank, "rank %d: ", trial.actor);
        expect(err->status == FSDP_ERR_IO && strstr(err->message, strerror(code)) &&
                   strstr(err->message, scratch_directory.text) &&
                   (o->ranks == 1 || trial.actor == 0 || strstr(err->message, rank)),
               "a rank was not told the cause, the file and the rank", err->message);
    }
}

static void check_outcome(const outcome *o, version now)
{
    size_t failures = count_failures(o);
    bool of_memory = trial.fault->fate.error == ENOMEM;

    expect(failures == o->ranks || now == NEW, "it claims success", "");
    if (trial.fault->fate.happens_anyway)
        expect(failures == 0, "it did not notice its success", first_failure(o));
    else if (VITAL & KIND(trial.struck))
        expect(failures > 0, "the failure was ignored", "");
    if (failures > 0)
        check_message(o);
    /* A rank without the memory to receive a message is lost, and may write after the clearing. */
    if (now != NEW && !(of_memory && o->ranks > 1))
        expect(count_tree(scratch("disk").text) == trial.entries_before, "it left files", "");
}

/* False once the job is over before the point is reached. */
static bool survive(version *now)
{
    size_t resources = count_resources();
    outcome o = run_trial();

    expect(count_resources() == resources, "it leaks", first_failure(&o));
    *now = version_at(output_of(trial.job).text);
    if (trial.calls > trial.point)
        check_outcome(&o, *now);
    return trial.calls > trial.point;
}

static bool has_latest(void)
{
    fsdp_history *history;
    bool found = fsdp_list_checkpoints(&history, scratch("disk/run").text, NULL) == FSDP_OK &&
                 fsdp_history_latest(history);

    fsdp_history_free(history);
    return found;
}

static bool die(version *now)
{
    pid_t child = fork();
    int status;

    if (child == 0) {
        run_trial();
        _exit(0);
    }
    expect(waitpid(child, &status, 0) == child &&
               (status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)),
           "it crashed", "");
    *now = version_at(output_of(trial.job).text);
    expect(*now != ABSENT || !has_latest(), "a partial save is the latest", "");
    return status != 0;
}

static void check_recovery(version now)
{
    test_path path = output_of(trial.job);
    outcome o;

    if (trial.job->never_replaces && now == NEW)
        return;
    o = run_job(trial.job, path.text, OTHER, now != ABSENT, false);
    expect(count_failures(&o) == 0, "it cannot save again", first_failure(&o));
    expect(read_version(path.text, NULL) == OTHER, "the next save is not whole", "");
    expect(count_tree(scratch("disk").text) == trial.entries_after, "the next save left files", "");
}

static size_t try_each_point(void)
{
    for (trial.point = 0;; trial.point++) {
        version now;
        bool struck;

        reset_tree(scratch("disk").text, trial.before == OLD ? scratch("old").text : NULL);
        trial.calls = 0;
        struck = trial.fault->kills ? die(&now) : survive(&now);
        expect(now == NEW || (struck && now == trial.before), "neither version is whole", "");
        if (!struck)
            return trial.point;
        if (!SANITIZED)
            check_recovery(now);
    }
}

/* A job starts with nothing at its path, and then with the old version if it can replace that. */
static version last_start(void)
{
    return trial.job->never_replaces ? ABSENT : OLD;
}

static void prepare(const job *j)
{
    make_sources();
    write_version(j, output_of(j).text, OLD);
    reset_tree(scratch("old").text, scratch("disk").text);
    trial.job = j;
    trial.entries_after = count_tree(scratch("old").text);
}

START_TEST(a_fault_at_any_point_leaves_the_old_or_the_new_checkpoint)
{
    prepare(&jobs[_i]);
    set_hook(inject);
    for (trial.fault = faults; trial.fault < faults + COUNT_OF(faults); trial.fault++) {
        size_t points = 0;

        if (SANITIZED && trial.fault->kills)
            continue;
        for (trial.before = SANITIZED ? last_start() : ABSENT; trial.before <= last_start();
             trial.before++) {
            trial.entries_before = trial.before == OLD ? trial.entries_after : 0;
            for (trial.actor = 0; trial.actor < (int)trial.job->ranks; trial.actor++)
                points += try_each_point();
        }
        ck_assert_uint_gt(points, 0);
        printf("%s, %s: %zu points\n", trial.job->name, trial.fault->name, points);
        fflush(stdout);
    }
}
END_TEST

static fsdp_status load(fsdp_comm *comm, const void *path, fsdp_error *err)
{
    version loaded;
    fsdp_status st = load_version(&loaded, comm, path, err);

    expect(st != FSDP_OK || loaded == OLD, "a load returned wrong bytes", "");
    return st;
}

START_TEST(a_fault_at_any_point_of_a_load_is_reported_or_harmless)
{
    static const fault any = {"an error in loading", TOUCH_FILES | NEED_MEMORY, {EIO}};
    size_t points = 0, resources;

    prepare(&jobs[_i ? JOB_MERGE : JOB_SAVE]);
    resources = count_resources();
    set_hook(inject);
    trial.fault = &any;
    for (trial.actor = 0; trial.actor < 2; trial.actor++) {
        for (trial.point = 0; trial.point == 0 || trial.calls >= trial.point; trial.point++) {
            outcome o;

            trial.calls = 0;
            o = run_group(2, true, load, output_of(trial.job).text);
            expect(count_resources() == resources, "it leaks", first_failure(&o));
            expect(o.of[0].status != FSDP_ERR_DAMAGED, "it is called damage", first_failure(&o));
        }
        points += trial.point - 1;
    }
    ck_assert_uint_gt(points, 0);
    printf("load, EIO or no memory: %zu points\n", points);
    fflush(stdout);
}
END_TEST

/* Every call that a signal can interrupt is, and then moves only half of what it was asked to. */
static fate harass(const system_call *call)
{
    static _Thread_local bool is_retry;

    switch (call->kind) {
    case CALL_CLOSE:
    case CALL_CLOSE_WRITTEN:
        return (fate){EINTR};
    case CALL_CREATE:
    case CALL_OPEN:
    case CALL_READ:
    case CALL_WRITE:
    case CALL_SYNC:
    case CALL_SYNC_DIRECTORY:
    case CALL_RENAME:
    case CALL_RENAME_IF_FREE:
    case CALL_MKDIR:
        trial.calls++;
        is_retry = !is_retry;
        return is_retry ? (fate){EINTR} : (fate){.is_short = true};
    default:
        return (fate){0};
    }
}

START_TEST(interrupted_and_short_calls_do_no_harm)
{
    prepare(&jobs[_i]);
    set_hook(harass);
    for (trial.before = ABSENT; trial.before <= last_start(); trial.before++) {
        outcome o;

        reset_tree(scratch("disk").text, trial.before == OLD ? scratch("old").text : NULL);
        o = run_trial();
        ck_assert_msg(count_failures(&o) == 0, "%s", first_failure(&o));
        ck_assert_int_eq(version_at(output_of(trial.job).text), NEW);
        ck_assert_uint_eq(count_tree(scratch("disk").text), trial.entries_after);
    }
    ck_assert_uint_gt(trial.calls, 0);
}
END_TEST

const test_entry tests[] = {{&a_fault_at_any_point_leaves_the_old_or_the_new_checkpoint, JOB_COUNT},
                            {&a_fault_at_any_point_of_a_load_is_reported_or_harmless, 2},
                            {&interrupted_and_short_calls_do_no_harm, JOB_COUNT},
                            {0}};
