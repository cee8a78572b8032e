/* A job on stored checkpoints, done by the ranks that opened them. One process is a team of one.
 *
 *   fsdp_operation_init()    local
 *   fsdp_operation_agree()   collective: all are ready, and ask for the same
 *   fsdp_operation_run()     collective: each does its share, and rank 0 makes the report for all
 *   fsdp_operation_end()     local, in any case
 *
 * Errors are in the group. */
#ifndef FSDP_OPS_OPERATION_H
#define FSDP_OPS_OPERATION_H

#include "checkpoint/checkpoint.h"
#include "comm/heartbeat.h"
#include "copy/executor.h"

typedef struct fsdp_operation_ops {
    /* On every rank: does its share, and writes down what rank 0 must know of that. */
    fsdp_status (*work)(fsdp_buf *account, void *context, fsdp_error *err);

    /* On rank 0: each account in rank order, its own too. False if one makes no sense. */
    bool (*hear)(void *context, fsdp_cursor *account);

    /* On rank 0, once the job's results are the whole team's: completes the report. */
    fsdp_status (*conclude)(void *context, fsdp_error *err);

    /* Optional. On rank 0, before the others hear of a failure. */
    void (*clear_away)(void *context);
} fsdp_operation_ops;

typedef struct fsdp_operation {
    fsdp_group group;
    fsdp_report report;
    fsdp_job job;         /* for work() to complete, and to give to fsdp_operation_execute() */
    uint64_t total_bytes; /* of all ranks: progress is shown as a fraction of that */

    fsdp_checkpoint *inputs[2];
    fsdp_buf parts[2]; /* of fsdp_partial, for each input */
    fsdp_resources callers;
    uint64_t told_bytes; /* what their progress callback last got, and when */
    double told_at;
    fsdp_heartbeat heartbeat;
    const fsdp_operation_ops *ops;
    void *context;
} fsdp_operation;

/* `team` starts as {0}, and `other` may be NULL. Unless `together`, this rank is on its own. */
void fsdp_operation_init(fsdp_operation *team, fsdp_checkpoint *input, fsdp_checkpoint *other,
                         bool together);

/* The call is `verb`, the input's path, and `details`, which this frees. */
fsdp_status fsdp_operation_agree(fsdp_operation *team, fsdp_status mine,
                                 const fsdp_resources *resources, const char *verb,
                                 fsdp_buf *details);

fsdp_status fsdp_operation_run(fsdp_operation *team, const fsdp_operation_ops *ops, void *context);

/* Within work(): runs the job into the sink. */
fsdp_status fsdp_operation_execute(fsdp_operation *team, fsdp_sink *sink, fsdp_error *err);

/* Within work(), between steps that are no job: keeps in touch, and fails if another rank has,
 * or this one is told to stop. */
fsdp_status fsdp_operation_step(fsdp_operation *team, fsdp_error *err);

fsdp_status fsdp_operation_end(fsdp_report **out, fsdp_operation *team, fsdp_status st,
                               fsdp_error *err);

#endif
