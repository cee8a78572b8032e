#include "group.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#define CHANNELS 2

typedef struct {
    int from[MAX_RANKS], to[MAX_RANKS];
} channel;

typedef struct {
    channel channels[CHANNELS];
    size_t rank, ranks;
    bool hooked;
    member_fn body;
    const void *context;
    fsdp_error *err;
    pthread_t thread;
} member;

static fsdp_status hung_up(fsdp_error *err)
{
    snprintf(err->message, sizeof err->message, "it has hung up");
    return FSDP_ERR_COMM;
}

/* A pipe has room for all that these tests send at once. */
static fsdp_status send_bytes(void *context, size_t peer, const void *data, size_t size,
                              double timeout, fsdp_error *err)
{
    return write(((channel *)context)->to[peer], data, size) == (ssize_t)size ? FSDP_OK
                                                                              : hung_up(err);
}

static fsdp_status receive_bytes(void *context, size_t peer, void *data, size_t size,
                                 double timeout, fsdp_error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = read(((channel *)context)->from[peer], (char *)data + done, size - done);

        if (got <= 0)
            return hung_up(err);
        done += (size_t)got;
    }
    return FSDP_OK;
}

static fsdp_status open_channel(void **out, void *context, fsdp_error *err)
{
    *out = (channel *)context + 1;
    return FSDP_OK;
}

static void *run_member(void *context)
{
    static const fsdp_comm_ops ops = {sizeof ops, send_bytes, receive_bytes, NULL, open_channel};
    member *m = context;
    fsdp_comm *comm = NULL;

    if (m->ranks > 1)
        ASSERT_OK(fsdp_comm_new(&comm, &ops, m->channels, m->rank, m->ranks, &err));
    if (m->hooked)
        act_as((int)m->rank);
    m->err->status = m->body(comm, m->context, m->err);
    if (m->hooked)
        act_as(NOBODY);
    fsdp_comm_free(comm);
    for (channel *c = m->channels; c < m->channels + CHANNELS; c++)
        for (size_t peer = 0; peer < m->ranks; peer++)
            if (peer != m->rank && (close(c->from[peer]) != 0 || close(c->to[peer]) != 0))
                abort();
    return NULL;
}

static void connect_members(member *from, member *to)
{
    for (size_t c = 0; c < CHANNELS; c++) {
        int ends[2];

        if (pipe(ends) != 0)
            abort();
        to->channels[c].from[from->rank] = ends[0];
        from->channels[c].to[to->rank] = ends[1];
    }
}

outcome run_group(size_t ranks, bool hooked, member_fn body, const void *context)
{
    member all[MAX_RANKS] = {0};
    outcome o = {ranks};

    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < ranks; i++)
        all[i] = (member){.rank = i, ranks, hooked, body, context, &o.of[i]};
    for (size_t i = 0; i < ranks * ranks; i++)
        if (i / ranks != i % ranks)
            connect_members(&all[i / ranks], &all[i % ranks]);
    for (size_t i = 1; i < ranks; i++)
        if (pthread_create(&all[i].thread, NULL, run_member, &all[i]) != 0)
            abort();
    if (ranks > 0)
        run_member(&all[0]);
    for (size_t i = 1; i < ranks; i++)
        pthread_join(all[i].thread, NULL);
    return o;
}

size_t count_failures(const outcome *o)
{
    size_t count = 0;

    for (size_t i = 0; i < o->ranks; i++)
        count += o->of[i].status != FSDP_OK;
    return count;
}

const char *first_failure(const outcome *o)
{
    for (size_t i = 0; i < o->ranks; i++)
        if (o->of[i].status != FSDP_OK)
            return o->of[i].message;
    return "";
}
