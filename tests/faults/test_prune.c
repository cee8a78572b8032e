/* A prune that fails, is killed or loses power keeps the newest checkpoint, and leaves the others
 * whole or not looking complete. */
#include "jobs.h"
#include "power.h"

#include <fsdp/retention.h>

#include <errno.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static size_t point, calls;
static enum {
    FAIL,
    KILL
} fault;

static fate inject(const system_call *call)
{
    if ((fault == KILL && call->kind >= CALL_OPEN) || calls++ != point)
        return (fate){0};
    if (fault == KILL)
        raise(SIGKILL);
    return (fate){call->kind == CALL_ALLOCATE ? ENOMEM : EIO};
}

static void make_run(void)
{
    make_sources();
    write_version(&jobs[JOB_RESHARD], scratch("old/a").text, OLD);
    write_version(&jobs[JOB_MERGE], scratch("old/b.h5").text, NEW);
    write_version(&jobs[JOB_RESHARD], scratch("old/c").text, OTHER);
}

static void prune_hooked(void)
{
    act_as(0);
    fsdp_prune(NULL, scratch("disk").text, 1, NULL, NULL);
    act_as(NOBODY);
}

static void check_and_finish(const char *root)
{
    const fsdp_saved *saved;
    fsdp_history *history;

    ASSERT_OK(fsdp_list_checkpoints(&history, root, &err));
    ck_assert_str_eq(fsdp_history_latest(history)->name, "c");
    for (size_t i = 0; (saved = fsdp_history_entry(history, i)); i++)
        ck_assert_int_eq(version_at(saved->path),
                         saved->condition == FSDP_COMPLETE ? saved->step : ABSENT);
    fsdp_history_free(history);

    ASSERT_OK(fsdp_prune(NULL, root, 1, NULL, &err));
    ASSERT_OK(fsdp_list_checkpoints(&history, root, &err));
    ck_assert_msg(!fsdp_history_entry(history, 1), "the next prune leaves %s",
                  fsdp_history_entry(history, 0)->name);
    fsdp_history_free(history);
}

START_TEST(an_error_or_a_kill_at_any_point)
{
    size_t resources;
    int status = 0;

    make_run();
    set_hook(inject);
    fault = _i ? KILL : FAIL;
    resources = count_resources();
    do {
        reset_tree(scratch("disk").text, scratch("old").text);
        calls = 0;
        if (fault == FAIL) {
            prune_hooked();
        } else if (fork() == 0) {
            prune_hooked();
            _exit(0);
        } else {
            ck_assert(wait(&status) > 0 && (status == 0 || WTERMSIG(status) == SIGKILL));
        }
        ck_assert_uint_eq(count_resources(), resources);
        check_and_finish(scratch("disk").text);
    } while (calls > point++ || status != 0);
    ck_assert_uint_gt(point, 1);
    printf("prune, %s: %zu points\n", fault == KILL ? "a kill" : "EIO or no memory", point - 1);
    fflush(stdout);
}
END_TEST

static void check_cut(void)
{
    check_and_finish(scratch("cut").text);
}

START_TEST(a_power_cut_at_any_instant)
{
    make_run();
    reset_tree(scratch("disk").text, scratch("old").text);
    start_power_model(check_cut);
    set_hook(follow_power);
    prune_hooked();
    printf("prune: %zu power cuts\n", end_power_model(check_cut));
    fflush(stdout);
    ck_assert_uint_eq(count_files("disk/*"), 1);
}
END_TEST

const test_entry tests[] = {
    {&an_error_or_a_kill_at_any_point, 2}, {&a_power_cut_at_any_instant, 1}, {0}};
