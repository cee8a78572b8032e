/* A saver's stages, and what moves it on:
 *
 *   IDLE -start-> STAGING -thread-> WRITING -thread-> WRITTEN -complete-> ENDED -wait-> IDLE
 *
 * With a channel of its own (or no other ranks) the thread commits too, and completing only joins
 * it. Otherwise the thread never touches the comm: the start compares the replicas, and completing
 * runs the commit's rounds. Until it is joined, the thread owns `saving`, `plan` and `pool`, but
 * from WRITING on it leaves the pool's staging buffer as it is, for the trainer's stream to wait
 * on. */
#include "state/save/samples.h"
#include "state/save/staging.h"
#include "util/abi.h"
#include "util/clock.h"
#include "util/thread.h"

#include <fsdp/saver.h>

#include <pthread.h>
#include <stdlib.h>

typedef enum {
    IDLE,
    STAGING,
    WRITING,
    WRITTEN,
    ENDED
} stage;

struct fsdp_saver {
    fsdp_comm *comm, *channel;
    bool is_lazy, thread_commits;
    fsdp_plan plan;
    fsdp_pool pool;
    fsdp_buf samples; /* empty unless the save is lazy */

    fsdp_saving saving;
    fsdp_status status;
    double timeout;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock;
    pthread_cond_t moved_on;
    stage stage;
};

fsdp_status fsdp_saver_new(fsdp_saver **out, fsdp_comm *comm, const fsdp_saver_options *options,
                           fsdp_error *err)
{
    fsdp_saver_options opts;
    fsdp_comm *channel = NULL;
    fsdp_status st = fsdp_import_options(&opts, sizeof opts, options, FSDP_SAVER_LAZY, err);

    if (st == FSDP_OK)
        st = fsdp_comm_open_channel(&channel, comm, err);
    *out = st == FSDP_OK ? malloc(sizeof **out) : NULL;
    if (!*out) {
        fsdp_comm_free(channel);
        return st == FSDP_OK ? fsdp_fail_memory(err) : st;
    }
    **out = (fsdp_saver){.comm = comm,
                         .channel = channel,
                         .is_lazy = opts.flags & FSDP_SAVER_LAZY,
                         .thread_commits = channel || fsdp_comm_world_size(comm) == 1,
                         .pool.limit = opts.pool_size > 0 ? opts.pool_size : SIZE_MAX,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .moved_on = PTHREAD_COND_INITIALIZER};
    return FSDP_OK;
}

void fsdp_saver_free(fsdp_saver *saver)
{
    if (!saver)
        return;
    fsdp_saver_wait(NULL, saver, NULL);
    fsdp_comm_free(saver->channel);
    fsdp_plan_free(&saver->plan);
    fsdp_pool_free(&saver->pool);
    fsdp_buf_free(&saver->samples);
    pthread_cond_destroy(&saver->moved_on);
    pthread_mutex_destroy(&saver->lock);
    free(saver);
}

static void move_to(fsdp_saver *saver, stage next)
{
    pthread_mutex_lock(&saver->lock);
    saver->stage = next;
    pthread_cond_signal(&saver->moved_on);
    pthread_mutex_unlock(&saver->lock);
}

static stage stage_of(fsdp_saver *saver)
{
    stage now;

    pthread_mutex_lock(&saver->lock);
    now = saver->stage;
    pthread_mutex_unlock(&saver->lock);
    return now;
}

static void *work(void *context)
{
    fsdp_saver *saver = context;
    fsdp_saving *s = &saver->saving;
    fsdp_status st = saver->status;
    bool all_staged = false;
    size_t unstaged = 0;

    /* Until they are compared, it is not known which large replicas this rank has to copy. */
    if (st == FSDP_OK && !s->is_compared && fsdp_has_large_replicas(s))
        st =
            fsdp_saving_compare(s, fsdp_staging_buffer_await(&saver->pool.changing, &s->group.err));
    if (st == FSDP_OK)
        st = fsdp_stage(&all_staged, s, &saver->pool);
    if (st == FSDP_OK && all_staged)
        st = fsdp_check_samples(&saver->samples, &s->group.err);
    if (all_staged && saver->is_lazy) /* its stream waits for the device */
        move_to(saver, WRITING);
    if (st == FSDP_OK)
        st = fsdp_stage_await(&saver->pool, &s->group.err);
    if (all_staged) /* then the trainer never waits for the filesystem */
        move_to(saver, WRITING);
    if (!s->is_compared)
        st = fsdp_saving_compare(s, st);
    if (st == FSDP_OK)
        st = fsdp_saving_open(s);
    if (st == FSDP_OK)
        st = fsdp_unstaged_first(&unstaged, s);
    if (st == FSDP_OK && unstaged > 0)
        st = fsdp_saving_write(s, 0, unstaged);
    if (st == FSDP_OK && !all_staged)
        st = fsdp_check_samples(&saver->samples, &s->group.err);
    move_to(saver, WRITING);
    if (st == FSDP_OK)
        st = fsdp_saving_write(s, unstaged, s->writer.sink->item_count - unstaged);
    if (st == FSDP_OK)
        st = fsdp_saving_close(s);
    saver->status = saver->thread_commits ? fsdp_saving_commit(s, st) : st;
    move_to(saver, WRITTEN);
    return NULL;
}

static void complete(fsdp_saver *saver)
{
    if (stage_of(saver) == ENDED)
        return;
    for (double start = fsdp_seconds(); !saver->thread_commits && stage_of(saver) != WRITTEN;
         fsdp_pause(start))
        fsdp_heartbeat_tick(&saver->saving.heartbeat);
    if (saver->has_thread)
        pthread_join(saver->thread, NULL);
    if (!saver->thread_commits)
        saver->status = fsdp_saving_commit(&saver->saving, saver->status);
    move_to(saver, ENDED);
}

/* A channel that has timed out on any rank is spent. */
static fsdp_status renew_channel(fsdp_saver *saver, fsdp_group *group)
{
    bool is_spent = fsdp_comm_has_lost(saver->channel);
    fsdp_status st = fsdp_agree_any(&is_spent, group);
    fsdp_comm *fresh = NULL;

    if (st != FSDP_OK || !is_spent)
        return st;
    st = fsdp_agree(group, fsdp_comm_open_channel(&fresh, saver->comm, &group->err));
    fsdp_comm_free(st == FSDP_OK ? saver->channel : fresh);
    if (st == FSDP_OK)
        saver->channel = fresh;
    return st;
}

fsdp_status fsdp_saver_start(fsdp_saver *saver, const char *path, const fsdp_state *state,
                             const fsdp_save_options *options, fsdp_error *err)
{
    fsdp_saving *s = &saver->saving;
    fsdp_status st = fsdp_saver_wait(NULL, saver, err);

    if (st != FSDP_OK) {
        fsdp_error_prefix(err, "the previous save failed, so this one was not started");
        return st;
    }
    st = fsdp_saving_begin(s, &saver->plan, saver->comm, path, state, options, true);
    if (st == FSDP_OK && saver->channel)
        st = renew_channel(saver, &s->group);
    if (st != FSDP_OK)
        return fsdp_saving_end(NULL, s, st, err);

    /* From here on, a failure of this rank's own reaches the others through the commit. */
    if (!saver->thread_commits)
        st = fsdp_saving_compare(s, FSDP_OK);
    if (st == FSDP_OK)
        st = fsdp_stage_begin(s, &saver->pool, saver->is_lazy);
    if (st == FSDP_OK && saver->is_lazy)
        st = fsdp_take_samples(&saver->samples, s->plan, &s->group.err);
    saver->status = st;
    saver->timeout = s->group.timeout;
    if (saver->thread_commits)
        s->group.comm = saver->channel;
    fsdp_saving_start_heartbeat(s, saver->thread_commits);
    move_to(saver, STAGING);
    saver->has_thread = fsdp_thread_start(&saver->thread, work, saver);
    if (!saver->has_thread)
        work(saver);
    return saver->is_lazy ? FSDP_OK : fsdp_saver_wait_staged(saver, err);
}

fsdp_status fsdp_saver_wait_staged(fsdp_saver *saver, fsdp_error *err)
{
    bool is_in_flight;

    if (!saver)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "the saver is NULL");

    pthread_mutex_lock(&saver->lock);
    while (saver->stage == STAGING)
        pthread_cond_wait(&saver->moved_on, &saver->lock);
    is_in_flight = saver->stage == WRITING;
    pthread_mutex_unlock(&saver->lock);
    return is_in_flight ? fsdp_staging_buffer_hold_stream(&saver->pool.from_device, err) : FSDP_OK;
}

fsdp_status fsdp_saver_test(bool *done, fsdp_saver *saver, fsdp_error *err)
{
    stage now = stage_of(saver);
    bool busy = now != WRITTEN;
    fsdp_group group;
    fsdp_status st;

    *done = now == IDLE || now == ENDED;
    if (*done)
        return FSDP_OK;
    st = fsdp_group_init(&group, saver->comm, saver->timeout, FSDP_OK);
    st = fsdp_agree_on(&group, st, "test the save of %s", saver->saving.name);
    if (st == FSDP_OK)
        st = fsdp_agree_any(&busy, &group);
    *done = st == FSDP_OK && !busy;
    if (*done)
        complete(saver);
    return fsdp_group_result(&group, st, err);
}

fsdp_status fsdp_saver_wait(fsdp_report **out, fsdp_saver *saver, fsdp_error *err)
{
    if (out)
        *out = NULL;
    if (stage_of(saver) == IDLE)
        return FSDP_OK;
    complete(saver);
    move_to(saver, IDLE);
    return fsdp_saving_end(out, &saver->saving, saver->status, err);
}
