/* A comm's lifetime, and single messages between two of its ranks. */
#include "comm/rounds.h"
#include "tensor/layout.h"
#include "util/abi.h"

#include <math.h>
#include <stdlib.h>

#define MAX_TIMEOUT 1e7

fsdp_status fsdp_comm_new(fsdp_comm **out, const fsdp_comm_ops *ops, void *context, size_t rank,
                          size_t world_size, fsdp_error *err)
{
    fsdp_comm comm = {.context = context, .rank = rank, .world_size = world_size};
    fsdp_status st = fsdp_import(&comm.ops, sizeof comm.ops, ops, err);

    *out = NULL;
    if (st != FSDP_OK)
        return st;
    if (!comm.ops.send || !comm.ops.receive)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "a comm needs a send and a receive function");
    if (rank >= world_size || world_size > FSDP_MAX_FILES)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                         "there is no rank %zu of %zu; the most ranks is %zu", rank, world_size,
                         FSDP_MAX_FILES);
    *out = calloc(1, sizeof comm + world_size * sizeof *comm.lost);
    if (!*out)
        return fsdp_fail_memory(err);
    comm.ops.size = sizeof comm.ops;
    comm.lost = (fsdp_status *)(*out + 1);
    **out = comm;
    return FSDP_OK;
}

fsdp_status fsdp_comm_open_channel(fsdp_comm **out, fsdp_comm *comm, fsdp_error *err)
{
    fsdp_error cause = {.message = "the transport cannot open a channel"};
    void *context = NULL;
    fsdp_status st;

    *out = NULL;
    if (!comm || !comm->ops.open_channel)
        return FSDP_OK;
    st = comm->ops.open_channel(&context, comm->context, &cause);
    if (st != FSDP_OK)
        return fsdp_fail(err, st, "%s", cause.message);
    st = fsdp_comm_new(out, &comm->ops, context, comm->rank, comm->world_size, err);
    if (st != FSDP_OK && comm->ops.release)
        comm->ops.release(context);
    return st;
}

bool fsdp_comm_has_lost(const fsdp_comm *comm)
{
    for (size_t rank = 0; rank < comm->world_size; rank++)
        if (comm->lost[rank] != FSDP_OK)
            return true;
    return false;
}

void fsdp_comm_free(fsdp_comm *comm)
{
    if (comm && comm->fabric)
        comm->fabric->release(comm->fabric);
    else if (comm && comm->ops.release)
        comm->ops.release(comm->context);
    free(comm);
}

size_t fsdp_comm_rank(const fsdp_comm *comm)
{
    return comm ? comm->rank : 0;
}

size_t fsdp_comm_world_size(const fsdp_comm *comm)
{
    return comm ? comm->world_size : 1;
}

fsdp_status fsdp_group_init(fsdp_group *group, fsdp_comm *comm, double timeout, fsdp_status so_far)
{
    group->comm = comm;
    group->flag = false;
    group->rank = fsdp_comm_rank(comm);
    group->size = fsdp_comm_world_size(comm);
    group->timeout = timeout > 0 ? fmin(timeout, MAX_TIMEOUT) : FSDP_DEFAULT_TIMEOUT;
    if (so_far != FSDP_OK || timeout >= 0)
        return so_far;
    return fsdp_fail(&group->err, FSDP_ERR_ARGUMENT,
                     "the timeout must be a number of seconds, or 0");
}

fsdp_status fsdp_group_result(const fsdp_group *group, fsdp_status st, fsdp_error *err)
{
    if (st != FSDP_OK)
        fsdp_error_set(err, st, "%s", group->err.message);
    return st;
}

fsdp_status fsdp_comm_transfer(fsdp_comm *comm, size_t peer, const void *from, void *to,
                               size_t size, double timeout, fsdp_error *err)
{
    *err = (fsdp_error){.message = "the transport failed"};
    err->status = from ? comm->ops.send(comm->context, peer, from, size, timeout, err)
                       : comm->ops.receive(comm->context, peer, to, size, timeout, err);
    return err->status;
}

static fsdp_status transfer(fsdp_group *g, size_t peer, const void *from, void *to, size_t size,
                            fsdp_error *err)
{
    fsdp_status *lost = &g->comm->lost[peer];
    /* Rank 0 gives up first, so that the others still wait to hear why. */
    double timeout = g->rank == 0 ? g->timeout : 2 * g->timeout;

    if (*lost == FSDP_OK)
        *lost = fsdp_comm_transfer(g->comm, peer, from, to, size, timeout, err);
    else
        fsdp_error_set(err, *lost, "the transport failed");
    if (*lost == FSDP_ERR_TIMEOUT)
        return fsdp_fail(err, *lost, "rank %zu did not answer within %g s", peer, timeout);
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
