#include "ranks.h"

#include <pthread.h>
#include <time.h>

typedef struct letter {
    struct letter *next;
    size_t from, size;
    char data[];
} letter;

typedef struct member {
    struct member *all;
    size_t rank, world_size;
    rank_fn body;
    const void *context;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t arrived;
    letter *inbox;
} member;

static fsdp_status post(void *context, size_t peer, const void *data, size_t size, double timeout,
                        fsdp_error *err)
{
    member *from = context, *to = &from->all[peer];
    letter *sent = allocate(sizeof *sent + size), **last = &to->inbox;

    sent->from = from->rank;
    sent->size = size;
    memcpy(sent->data, data, size);
    pthread_mutex_lock(&to->lock);
    while (*last)
        last = &(*last)->next;
    *last = sent;
    pthread_cond_signal(&to->arrived);
    pthread_mutex_unlock(&to->lock);
    return FSDP_OK;
}

static letter *take_letter(member *to, size_t peer)
{
    letter **at = &to->inbox, *found;

    while (*at && (*at)->from != peer)
        at = &(*at)->next;
    found = *at;
    if (found)
        *at = found->next;
    return found;
}

static fsdp_status fetch(void *context, size_t peer, void *data, size_t size, double timeout,
                         fsdp_error *err)
{
    member *to = context;
    struct timespec until;
    letter *got;

    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += (long)(timeout * 1e9);
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_mutex_lock(&to->lock);
    do
        got = take_letter(to, peer);
    while (!got && pthread_cond_timedwait(&to->arrived, &to->lock, &until) == 0);
    pthread_mutex_unlock(&to->lock);
    if (!got)
        return FSDP_ERR_TIMEOUT;
    ck_assert_uint_eq(got->size, size);
    memcpy(data, got->data, size);
    free(got);
    return FSDP_OK;
}

static void *run_member(void *context)
{
    static const fsdp_comm_ops ops = {sizeof ops, post, fetch, NULL};
    member *m = context;
    fsdp_comm *comm;

    ASSERT_OK(fsdp_comm_new(&comm, &ops, m, m->rank, m->world_size, &err));
    m->body(comm, m->rank, m->context);
    fsdp_comm_free(comm);
    return NULL;
}

void run_ranks(size_t world_size, rank_fn body, const void *context)
{
    member *all = allocate(world_size * sizeof *all);

    for (size_t i = 0; i < world_size; i++)
        all[i] = (member){all,
                          i,
                          world_size,
                          body,
                          context,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .arrived = PTHREAD_COND_INITIALIZER};
    for (size_t i = 0; i < world_size; i++)
        ck_assert_int_eq(pthread_create(&all[i].thread, NULL, run_member, &all[i]), 0);
    for (size_t i = 0; i < world_size; i++)
        pthread_join(all[i].thread, NULL);
    for (size_t i = 0; i < world_size; i++)
        while (all[i].inbox)
            free(take_letter(&all[i], all[i].inbox->from));
    free(all);
}
