/* Finding the latest, setting aside and reclaiming, with a fault at each of their calls. */
#include "jobs.h"
#include "power.h"

#include <fsdp/retention.h>

#include <errno.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static const job to_directory = {"save", "step-3", SAVE, .ranks = 1};
static const job to_file = {"full save", "step-3.h5", SAVE_FULL, .ranks = 1};

static size_t point, calls;
static int fault; /* an errno, or 0 for a kill */

static fate inject(const system_call *call)
{
    if ((!fault && call->kind >= CALL_OPEN) || calls++ != point)
        return (fate){0};
    if (!fault)
        raise(SIGKILL);
    return (fate){call->kind == CALL_ALLOCATE ? ENOMEM : fault};
}

/* Returns whether a kill struck. */
static bool run_struck(void (*act)(void))
{
    size_t resources = count_resources();
    int status = 0;

    calls = 0;
    if (fault) {
        act();
    } else if (fork() == 0) {
        act();
        _exit(0);
    } else {
        ck_assert(wait(&status) > 0 && (status == 0 || WTERMSIG(status) == SIGKILL));
    }
    ck_assert_uint_eq(count_resources(), resources);
    return status != 0;
}

/* Starts each time from the tree "old", with an error at each point and then with a kill. */
static void try_each_point(const char *name, void (*act)(void), void (*check)(const char *root))
{
    set_hook(inject);
    for (int kills = 0; kills <= !SANITIZED; kills++) {
        bool was_killed;

        fault = kills ? 0 : EIO;
        point = 0;
        do {
            reset_tree(scratch("disk").text, scratch("old").text);
            was_killed = run_struck(act);
            check("disk");
        } while (calls > point++ || was_killed);
        ck_assert_uint_gt(point, 1);
        printf("%s, %s: %zu points\n", name, kills ? "a kill" : "EIO or no memory", point - 1);
        fflush(stdout);
    }
}

static test_path in(const char *root, const char *name)
{
    char path[128];

    snprintf(path, sizeof path, "%s/%s", root, name);
    return scratch(path);
}

/* Into "old": the run has gone back from step 3 to step 1. */
static void make_rollback(const job *j)
{
    write_version(j, in("old", j->output).text, OTHER);
    write_version(j, in("old", j == &to_file ? "step-1.h5" : "step-1").text, OLD);
}

static void find_latest(void)
{
    const fsdp_saved *latest = NULL;
    fsdp_history *history;
    fsdp_error err;
    fsdp_status st;

    act_as(0);
    st = fsdp_list_checkpoints(&history, scratch("old").text, &err);
    if (st == FSDP_OK)
        st = fsdp_history_find_latest(&latest, history, &err);
    act_as(NOBODY);
    ck_assert_msg(st == FSDP_OK ? latest && latest->step == OLD
                                : st == FSDP_ERR_IO || st == FSDP_ERR_MEMORY,
                  "point %zu: %s", point, st == FSDP_OK ? "not the latest" : err.message);
    fsdp_history_free(history);
}

START_TEST(the_latest_is_right_or_an_error_that_is_not_damage)
{
    const int errors[] = {EIO, EACCES, EMFILE};
    size_t points = 0;

    make_sources();
    if (_i < JOB_COUNT)
        write_version(&jobs[_i], in("old", jobs[_i].output).text, OLD);
    else
        make_rollback(&to_directory);
    if (_i >= JOB_SAFETENSORS && _i < JOB_COUNT) /* these record no step */
        ck_assert(rename(in("old", jobs[_i].output).text, in("old", "step-1").text) == 0);
    set_hook(inject);
    for (size_t i = 0; i < COUNT_OF(errors); i++) {
        fault = errors[i];
        point = 0;
        do
            run_struck(find_latest);
        while (calls > point++);
        points += point - 1;
    }
    ck_assert_uint_gt(points, 0);
    printf("latest: %zu points\n", points);
    fflush(stdout);
}
END_TEST

static time_t skew;

/* Takes libc's place, for the library too. */
__attribute__((visibility("default"))) int clock_gettime(clockid_t clock_id, struct timespec *tp)
{
    int result = (int)syscall(SYS_clock_gettime, clock_id, tp);

    tp->tv_sec += clock_id == CLOCK_REALTIME ? skew : 0;
    return result;
}

START_TEST(a_host_with_a_wrong_clock_makes_no_rollback)
{
    const job *j = _i ? &to_file : &to_directory;
    fsdp_history *history;

    skew = 3600;
    write_version(j, in("run", "step-1.h5").text, OLD);
    skew = -3600;
    write_version(j, in("run", "step-2.h5").text, NEW);
    skew = 0;
    ASSERT_OK(fsdp_list_checkpoints(&history, scratch("run").text, &err));
    ck_assert_int_eq(fsdp_history_latest(history)->step, NEW);
    fsdp_history_free(history);
}
END_TEST

static fate refuse_rank_files(const system_call *call)
{
    return (fate){call->kind == CALL_OPEN && strstr(call->path, "/shard_") ? EACCES : 0};
}

START_TEST(files_that_cannot_be_peeked_into_are_not_taken_for_none)
{
    const fsdp_saved *latest;
    fsdp_history *history;

    write_version(&to_directory, in("run", "step-1").text, OLD);
    ck_assert(mkdir(in("run", "step-2").text, 0777) == 0);
    fclose(fopen(in("run", "step-2/shard_0.pt").text, "w"));
    fclose(fopen(in("run", "step-2/shard_1.pt").text, "w"));
    set_hook(refuse_rank_files);
    act_as(0);
    ASSERT_OK(fsdp_list_checkpoints(&history, scratch("run").text, &err));
    ASSERT_FAILS(fsdp_history_find_latest(&latest, history, &err), FSDP_ERR_IO, strerror(EACCES));
    fsdp_history_free(history);
}
END_TEST

static const job *writer;

static void save_over_abandoned(void)
{
    run_job(writer, in("disk", writer->output).text, NEW, false, true);
}

static bool has_abandoned(const char *root)
{
    char aside[64];

    snprintf(aside, sizeof aside, "set-aside/%s", writer->output);
    return version_at(in(root, writer->output).text) == OTHER ||
           version_at(in(root, aside).text) == OTHER;
}

static void check_set_aside(const char *root)
{
    test_path path = in(root, writer->output);

    ck_assert_msg(has_abandoned(root), "point %zu loses the abandoned checkpoint", point);
    if (version_at(path.text) != NEW) {
        outcome o = run_job(writer, path.text, NEW, false, false);

        ck_assert_msg(count_failures(&o) == 0, "point %zu: %s", point, first_failure(&o));
    }
    ck_assert_int_eq(version_at(path.text), NEW);
}

static void check_cut(void)
{
    check_set_aside("cut");
}

START_TEST(what_is_set_aside_stays_whole_and_the_run_goes_on)
{
    writer = _i ? &to_file : &to_directory;
    make_rollback(writer);
    try_each_point("setting aside", save_over_abandoned, check_set_aside);

    reset_tree(scratch("disk").text, scratch("old").text);
    start_power_model(check_cut);
    set_hook(follow_power);
    save_over_abandoned();
    printf("setting aside: %zu power cuts\n", end_power_model(check_cut));
    fflush(stdout);
}
END_TEST

static fate die_at_the_commit(const system_call *call)
{
    if (call->to && strstr(call->path, ".tmp") && !strstr(call->path, ".part"))
        raise(SIGKILL);
    return (fate){0};
}

static void prune(void)
{
    act_as(0);
    fsdp_prune(NULL, scratch("disk").text, 1, NULL, NULL);
    act_as(NOBODY);
}

static void check_reclaimed(const char *root)
{
    const fsdp_saved *saved;
    fsdp_history *history;

    ASSERT_OK(fsdp_prune(&history, scratch(root).text, 1, NULL, &err));
    for (size_t i = 0; (saved = fsdp_history_entry(history, i)); i++)
        ck_assert_msg(saved->condition != FSDP_DAMAGED, "point %zu: %s", point, saved->note);
    fsdp_history_free(history);
    ck_assert_int_eq(version_at(in(root, "step-2.h5").text), NEW);
    /* A model's files that have their own names are known only by a journal that could be read. */
    if (writer != &jobs[JOB_HF] || !fault || calls <= point) {
        rmdir(in(root, writer->output).text);
        ck_assert_msg(count_tree(scratch(root).text) == 1, "point %zu leaves files", point);
    }
}

START_TEST(a_killed_save_of_any_kind_is_reclaimed)
{
    int status;

    writer = &jobs[_i];
    make_sources();
    set_hook(die_at_the_commit);
    if (fork() == 0) {
        run_job(writer, in("old", writer->output).text, OLD, false, true);
        _exit(0);
    }
    ck_assert(wait(&status) > 0 && WIFSIGNALED(status));
    usleep(20000); /* for the filesystem's clock to tick */
    write_version(&to_file, in("old", "step-2.h5").text, NEW);
    try_each_point("reclaiming", prune, check_reclaimed);
}
END_TEST

static fate overtake_and_prune(const system_call *call)
{
    if (call->kind < CALL_OPEN && calls++ == point) {
        usleep(10000); /* for the filesystem's clock to tick */
        write_version(&to_file, in("disk", "step-1.h5").text, OLD);
        ASSERT_OK(fsdp_prune(NULL, scratch("disk").text, 2, NULL, &err));
    }
    return (fate){0};
}

START_TEST(a_running_save_that_is_reclaimed_never_commits)
{
    const job *writers[] = {&to_directory, &to_file, &jobs[JOB_DCP], &jobs[JOB_HF]};
    size_t fenced = 0;

    writer = writers[_i];
    make_sources();
    set_hook(overtake_and_prune);
    do {
        test_path path = in("disk", writer->output);
        outcome o;

        reset_tree(scratch("disk").text, NULL);
        calls = 0;
        o = run_job(writer, path.text, NEW, false, true);
        fenced += count_failures(&o);
        ck_assert_int_eq(version_at(path.text), count_failures(&o) ? ABSENT : NEW);
        ck_assert_msg(!count_failures(&o) || count_tree(scratch("disk").text) == 1,
                      "point %zu leaves files", point);
    } while (calls > point++);
    ck_assert_uint_gt(fenced, 0);
    printf("reclaiming a running %s: %zu points\n", writer->name, point - 1);
    fflush(stdout);
}
END_TEST

static fate replace_then_die(const system_call *call)
{
    static bool has_replaced;

    if (has_replaced && call->kind < CALL_OPEN)
        raise(SIGKILL);
    if (call->kind == CALL_RENAME) {
        write_version(writer, in("disk", writer->output).text, OTHER);
        has_replaced = true;
    }
    return (fate){0};
}

START_TEST(the_next_prune_puts_back_what_a_killed_one_took_by_mistake)
{
    int status;

    writer = _i ? &to_file : &to_directory;
    write_version(writer, in("disk", writer->output).text, OLD);
    write_version(&to_file, in("disk", "step-2.h5").text, NEW);
    set_hook(replace_then_die);
    if (fork() == 0) {
        prune();
        _exit(0);
    }
    ck_assert(wait(&status) > 0 && WIFSIGNALED(status));
    ck_assert_int_eq(version_at(in("disk", writer->output).text), ABSENT);
    ASSERT_OK(fsdp_prune(NULL, scratch("disk").text, 1, NULL, &err));
    ck_assert_int_eq(version_at(in("disk", writer->output).text), OTHER);
}
END_TEST

const test_entry tests[] = {{&the_latest_is_right_or_an_error_that_is_not_damage, JOB_COUNT + 1},
                            {&a_host_with_a_wrong_clock_makes_no_rollback, 2},
                            {&files_that_cannot_be_peeked_into_are_not_taken_for_none, 1},
                            {&what_is_set_aside_stays_whole_and_the_run_goes_on, 2},
                            {&a_killed_save_of_any_kind_is_reclaimed, JOB_COUNT},
                            {&a_running_save_that_is_reclaimed_never_commits, 4},
                            {&the_next_prune_puts_back_what_a_killed_one_took_by_mistake, 2},
                            {0}};
