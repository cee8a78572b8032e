#include "comm/rounds.h"

#include "util/clock.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* Past the deadline, the time that a message which has already arrived gets to be seen. */
#define LAST_LOOK_SECONDS 0.01
#define MAX_TIMEOUT 1e7
#define RANKS_IN_A_MESSAGE 16

typedef struct {
    uint64_t round;
    uint64_t payload_size; /* it follows as a second message */
    uint64_t is_at_work;
    fsdp_error error;
} envelope;

fsdp_status fsdp_group_init(fsdp_group *group, fsdp_comm *comm, double timeout, fsdp_status so_far)
{
    group->comm = comm;
    group->is_at_work = false;
    group->rank = fsdp_comm_rank(comm);
    group->size = fsdp_comm_world_size(comm);
    group->timeout = timeout > 0 ? fmin(timeout, MAX_TIMEOUT) : FSDP_DEFAULT_TIMEOUT;
    if (so_far != FSDP_OK || timeout >= 0)
        return so_far;
    return fsdp_fail(&group->err, FSDP_ERR_ARGUMENT,
                     "the timeout must be a number of seconds, or 0");
}

static fsdp_status send_to(const fsdp_group *g, size_t peer, fsdp_status st,
                           const fsdp_buf *payload, double timeout, fsdp_error *err)
{
    fsdp_comm *comm = g->comm;
    envelope sent = {.round = comm->round,
                     .payload_size = st == FSDP_OK && payload ? payload->size : 0,
                     .is_at_work = g->is_at_work};
    fsdp_status result;

    if (st != FSDP_OK)
        fsdp_error_set(&sent.error, st, "%s", g->err.message);
    *err = (fsdp_error){.message = "the transport failed"};
    result = comm->ops.send(comm->context, peer, &sent, sizeof sent, timeout, err);
    if (result == FSDP_OK && payload && sent.payload_size > 0)
        result = comm->ops.send(comm->context, peer, payload->data, payload->size, timeout, err);
    return result;
}

/* Returns the transport's status; the peer's own is in *theirs. */
static fsdp_status receive_from(fsdp_error *theirs, fsdp_buf *payload, fsdp_group *g, size_t peer,
                                double timeout, fsdp_error *err)
{
    fsdp_comm *comm = g->comm;
    envelope got;
    fsdp_status st;

    *err = (fsdp_error){.message = "the transport failed"};
    st = comm->ops.receive(comm->context, peer, &got, sizeof got, timeout, err);
    if (st != FSDP_OK)
        return st;
    if (got.round != comm->round)
        return fsdp_fail(err, FSDP_ERR_COMM, "its messages are out of step with ours");
    g->is_at_work |= got.is_at_work != 0;
    *theirs = got.error;
    theirs->message[sizeof theirs->message - 1] = '\0';
    payload->size = 0;
    if (got.payload_size == 0)
        return FSDP_OK;
    if (!fsdp_buf_extend(payload, got.payload_size))
        return fsdp_fail_memory(err);
    return comm->ops.receive(comm->context, peer, payload->data, payload->size, g->timeout, err);
}

/* Ranks for a message: "rank 2", "ranks 1, 3". */
typedef struct {
    size_t count;
    char text[RANKS_IN_A_MESSAGE * 10 + 8];
} rank_list;

static void list_rank(rank_list *list, size_t rank)
{
    size_t used = strlen(list->text);

    if (list->count < RANKS_IN_A_MESSAGE)
        snprintf(list->text + used, sizeof list->text - used, "%s%zu", used > 0 ? ", " : "", rank);
    else if (list->count == RANKS_IN_A_MESSAGE)
        snprintf(list->text + used, sizeof list->text - used, ", ...");
    list->count++;
}

static const char *noun(const rank_list *list)
{
    return list->count == 1 ? "rank" : "ranks";
}

/* Rank 0's account of a round. */
typedef struct {
    fsdp_error first; /* the first failure */
    rank_list failed; /* the ranks that report that same one */
    rank_list absent;
} tally;

static void note_failure(tally *t, size_t rank, const fsdp_error *failure)
{
    if (t->first.status == FSDP_OK)
        t->first = *failure;
    if (strcmp(t->first.message, failure->message) == 0)
        list_rank(&t->failed, rank);
}

static void hear_from(tally *t, fsdp_buf *payload, fsdp_group *g, size_t rank, double deadline)
{
    fsdp_status *lost = &g->comm->lost[rank];
    fsdp_error theirs, transport;

    if (*lost != FSDP_OK) {
        list_rank(&t->absent, rank);
        return;
    }
    *lost = receive_from(&theirs, payload, g, rank,
                         fmax(deadline - fsdp_seconds(), LAST_LOOK_SECONDS), &transport);
    transport.status = *lost;
    if (*lost == FSDP_ERR_TIMEOUT)
        list_rank(&t->absent, rank);
    else if (*lost != FSDP_OK || theirs.status != FSDP_OK)
        note_failure(t, rank, *lost != FSDP_OK ? &transport : &theirs);
}

static fsdp_status sum_up(fsdp_group *g, const tally *t)
{
    if (t->first.status != FSDP_OK) {
        g->err = t->first;
        if (t->failed.count > 0 && t->failed.count < g->size)
            fsdp_error_prefix(&g->err, "%s %s", noun(&t->failed), t->failed.text);
        if (t->absent.count > 0)
            fsdp_error_prefix(&g->err, "%s %s did not answer, and", noun(&t->absent),
                              t->absent.text);
        return g->err.status;
    }
    if (t->absent.count > 0)
        return fsdp_fail(&g->err, FSDP_ERR_TIMEOUT,
                         "%s %s did not answer within %g s; every rank must make the call",
                         noun(&t->absent), t->absent.text, g->timeout);
    return FSDP_OK;
}

static fsdp_status collect_at_root(fsdp_group *g, fsdp_status mine, const fsdp_buf *own,
                                   fsdp_take_fn take, void *context)
{
    double deadline = fsdp_seconds() + g->timeout;
    fsdp_buf received = {0};
    tally t = {0};

    g->err.status = mine;
    if (mine != FSDP_OK)
        note_failure(&t, 0, &g->err);
    for (size_t rank = 0; rank < g->size; rank++) {
        const fsdp_buf *payload = rank == 0 && own ? own : &received;

        if (rank > 0 && g->comm)
            hear_from(&t, &received, g, rank, deadline);
        if (take && t.first.status == FSDP_OK && t.absent.count == 0)
            t.first.status =
                take(context, rank, fsdp_cursor_over(payload->data, payload->size), &t.first);
    }
    fsdp_buf_free(&received);
    return sum_up(g, &t);
}

static fsdp_status lose_root(fsdp_group *g, fsdp_status st, const fsdp_error *transport)
{
    g->comm->lost[0] = st;
    if (st == FSDP_ERR_TIMEOUT)
        return fsdp_fail(&g->err, st,
                         "rank 0 did not answer within %g s; every rank must make the call",
                         2 * g->timeout);
    return fsdp_fail(&g->err, st, "rank 0: %s", transport->message);
}

fsdp_status fsdp_gather(fsdp_group *group, fsdp_status mine, const fsdp_buf *payload,
                        fsdp_take_fn take, void *context)
{
    fsdp_error transport;
    fsdp_status st;

    if (mine == FSDP_OK && payload)
        mine = fsdp_buf_check(payload, &group->err);
    if (group->comm)
        group->comm->round++;
    if (group->rank == 0 || !group->comm)
        return collect_at_root(group, mine, payload, take, context);
    if (group->comm->lost[0] != FSDP_OK && mine != FSDP_OK)
        return mine; /* which may say how we lost it */
    if (group->comm->lost[0] != FSDP_OK)
        return fsdp_fail(&group->err, FSDP_ERR_COMM,
                         "this comm lost touch with rank 0 in an earlier call");
    st = send_to(group, 0, mine, payload, 2 * group->timeout, &transport);
    return st == FSDP_OK ? st : lose_root(group, st, &transport);
}

static fsdp_status announce_from_root(fsdp_group *g, fsdp_status verdict, const fsdp_buf *payload)
{
    fsdp_error transport;

    if (verdict == FSDP_OK && payload)
        verdict = fsdp_buf_check(payload, &g->err);
    /* A rank that is merely late finds the verdict waiting, if the transport can buffer it. */
    for (size_t rank = 1; rank < g->size; rank++) {
        fsdp_status *lost = &g->comm->lost[rank];
        fsdp_status st =
            send_to(g, rank, verdict, payload, *lost ? LAST_LOOK_SECONDS : g->timeout, &transport);

        if (*lost == FSDP_OK)
            *lost = st;
    }
    return verdict;
}

fsdp_status fsdp_broadcast(fsdp_group *group, fsdp_status verdict, fsdp_buf *payload)
{
    fsdp_error transport;
    fsdp_buf none = {0};
    fsdp_status st;

    if (group->rank == 0)
        return announce_from_root(group, verdict, payload);
    if (verdict != FSDP_OK)
        return verdict; /* we have lost rank 0 */
    st = receive_from(&group->err, payload ? payload : &none, group, 0, 2 * group->timeout,
                      &transport);
    fsdp_buf_free(&none);
    return st == FSDP_OK ? group->err.status : lose_root(group, st, &transport);
}

fsdp_status fsdp_agree(fsdp_group *group, fsdp_status mine)
{
    return fsdp_broadcast(group, fsdp_gather(group, mine, NULL, NULL, NULL), NULL);
}

fsdp_status fsdp_conclude(fsdp_group *group, fsdp_status mine)
{
    fsdp_status st = fsdp_agree(group, mine);

    return st == FSDP_OK ? fsdp_agree(group, FSDP_OK) : st;
}

typedef struct {
    fsdp_cursor ours;
    rank_list others;
    fsdp_error example;
} poll;

static fsdp_status compare_call(void *context, size_t rank, fsdp_cursor theirs, fsdp_error *err)
{
    poll *p = context;

    if (theirs.left == p->ours.left && memcmp(theirs.at, p->ours.at, theirs.left) == 0)
        return FSDP_OK;
    if (p->others.count == 0)
        fsdp_error_set(&p->example, FSDP_ERR_MISMATCH, "rank %zu asks to %.*s", rank,
                       (int)fsdp_min(theirs.left, FSDP_KIB), theirs.at);
    list_rank(&p->others, rank);
    return FSDP_OK;
}

fsdp_status fsdp_gather_call(fsdp_group *group, fsdp_status mine, const char *format, ...)
{
    fsdp_buf call = {0};
    poll p = {0};
    fsdp_status st;
    va_list args;

    va_start(args, format);
    fsdp_buf_vprintf(&call, format, args);
    va_end(args);
    fsdp_buf_text(&call, " with fsdp-ckpt " FSDP_VERSION);
    p.ours = fsdp_cursor_over(call.data, call.size);
    st = fsdp_gather(group, mine, &call, compare_call, &p);
    if (st == FSDP_OK && p.others.count > 0)
        st = fsdp_fail(&group->err, FSDP_ERR_MISMATCH,
                       "%s %s disagree%s with rank 0, which asks to %.1024s; %s", noun(&p.others),
                       p.others.text, p.others.count == 1 ? "s" : "", fsdp_buf_string(&call),
                       p.example.message);
    fsdp_buf_free(&call);
    return st;
}

static fsdp_status take_flag(void *flag, size_t rank, fsdp_cursor theirs, fsdp_error *err)
{
    *(bool *)flag |= theirs.left > 0;
    return FSDP_OK;
}

fsdp_status fsdp_agree_any(bool *flag, fsdp_group *group)
{
    fsdp_buf raised = {0};
    fsdp_status st;

    fsdp_buf_add(&raised, "!", *flag);
    st = fsdp_gather(group, FSDP_OK, &raised, take_flag, flag);
    fsdp_buf_add(&raised, "!", *flag);
    st = fsdp_broadcast(group, st, &raised);
    *flag = raised.size > 0;
    fsdp_buf_free(&raised);
    return st;
}

fsdp_status fsdp_group_result(const fsdp_group *group, fsdp_status st, fsdp_error *err)
{
    if (st != FSDP_OK)
        fsdp_error_set(err, st, "%s", group->err.message);
    return st;
}

/* Sends `from` or receives `to`, whichever is not NULL. */
static fsdp_status transfer(fsdp_group *g, size_t peer, const void *from, void *to, size_t size,
                            fsdp_error *err)
{
    fsdp_comm *comm = g->comm;
    fsdp_status *lost = &comm->lost[peer];
    /* Rank 0 gives up first, so that the others still wait to hear why. */
    double timeout = g->rank == 0 ? g->timeout : 2 * g->timeout;

    *err = (fsdp_error){.message = "the transport failed"};
    if (*lost == FSDP_OK)
        *lost = from ? comm->ops.send(comm->context, peer, from, size, timeout, err)
                     : comm->ops.receive(comm->context, peer, to, size, timeout, err);
    if (*lost == FSDP_ERR_TIMEOUT)
        return fsdp_fail(err, *lost, "rank %zu did not answer within %g s", peer, timeout);
    err->status = *lost;
    if (*lost != FSDP_OK)
        fsdp_error_prefix(err, "talking to rank %zu", peer);
    return *lost;
}

fsdp_status fsdp_send(fsdp_group *group, size_t peer, const void *data, size_t size,
                      fsdp_error *err)
{
    return transfer(group, peer, data, NULL, size, err);
}

fsdp_status fsdp_receive(fsdp_group *group, size_t peer, void *data, size_t size, fsdp_error *err)
{
    return transfer(group, peer, NULL, data, size, err);
}
