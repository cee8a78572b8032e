/* Collective steps. A round is fsdp_collect() and then fsdp_announce(), or the latter alone
 * if only rank 0 has had a chance to fail, on every rank, whatever
 * has gone wrong on it: that is how a failure anywhere becomes the same status everywhere.
 *
 * Rank 0 waits `timeout` for the others, and they wait twice that for its answer. A rank that
 * misses a round is lost to this comm, and every later round fails, naming it. */
#ifndef FSDP_COMM_ROUNDS_H
#define FSDP_COMM_ROUNDS_H

#include "core/bytes.h"

#include <fsdp/comm.h>

#define FSDP_DEFAULT_TIMEOUT 600.0

struct fsdp_comm {
    fsdp_comm_ops ops;
    void *context;
    size_t rank, world_size;
    uint64_t round;
    fsdp_status *lost; /* by rank: why we no longer wait for it */
};

typedef struct fsdp_group {
    fsdp_comm *comm; /* NULL for a single process */
    size_t rank, size;
    double timeout;
    fsdp_error err; /* this rank's failure before a round, and everyone's after it */
} fsdp_group;

/* Sets all but `err`. Returns `so_far`, or refuses the timeout, for which 0 is the default; either
 * way the group is ready for the round that reports it. */
fsdp_status fsdp_group_init(fsdp_group *group, fsdp_comm *comm, double timeout, fsdp_status so_far);

typedef fsdp_status (*fsdp_take_fn)(void *context, size_t rank, fsdp_cursor payload,
                                    fsdp_error *err);

/* Sends `mine` and the payload to rank 0. There `take`, if not NULL, gets each rank's payload in
 * rank order until something fails, and the first failure is returned. */
fsdp_status fsdp_collect(fsdp_group *group, fsdp_status mine, const fsdp_buf *payload,
                         fsdp_take_fn take, void *context);

/* Gives every rank rank 0's `verdict`, and with FSDP_OK its payload, which may be NULL on all. */
fsdp_status fsdp_announce(fsdp_group *group, fsdp_status verdict, fsdp_buf *payload);

/* A round without payloads. */
fsdp_status fsdp_agree(fsdp_group *group, fsdp_status mine);

/* A round that also checks that all ranks describe the call in the same words. */
fsdp_status fsdp_agree_on(fsdp_group *group, fsdp_status mine, fsdp_buf *call);

#endif
