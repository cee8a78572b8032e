/* A job on stored checkpoints, done by the ranks that opened them. One process is a team of one.
 *
 *   fsdp_team_init()    local
 *   fsdp_team_agree()   collective: all are ready, and ask for the same
 *   fsdp_team_run()     collective: each does its share, and rank 0 makes the report for all
 *   fsdp_team_end()     local, in any case
 *
 * Errors are in the group. */
#ifndef FSDP_ENGINE_TEAM_H
#define FSDP_ENGINE_TEAM_H

#include "comm/watch.h"
#include "engine/checkpoint.h"
#include "engine/executor.h"

typedef struct fsdp_team_ops {
    /* On every rank: does its share, and writes down what rank 0 must know of that. */
    fsdp_status (*work)(fsdp_buf *account, void *context, fsdp_error *err);

    /* On rank 0: each account in rank order, its own too. False if one makes no sense. */
    bool (*hear)(void *context, fsdp_cursor *account);

    /* On rank 0, once the job's results are the whole team's: completes the report. */
    fsdp_status (*conclude)(void *context, fsdp_error *err);

    /* Optional. On rank 0, before the others hear of a failure. */
    void (*clear_away)(void *context);
} fsdp_team_ops;

typedef struct fsdp_team {
    fsdp_group group;
    fsdp_report report;
    fsdp_job job;         /* for work() to complete, and to give to fsdp_team_execute() */
    uint64_t total_bytes; /* of all ranks: progress is shown as a fraction of that */

    fsdp_checkpoint *inputs[2];
    fsdp_buf parts[2]; /* of fsdp_partial, for each input */
    fsdp_resources callers;
    uint64_t told_bytes; /* what their progress callback last got, and when */
    double told_at;
    fsdp_watch watch;
    const fsdp_team_ops *ops;
    void *context;
} fsdp_team;

/* `team` starts as {0}, and `other` may be NULL. Unless `together`, this rank is on its own. */
void fsdp_team_init(fsdp_team *team, fsdp_checkpoint *input, fsdp_checkpoint *other, bool together);

/* The call is `verb`, the input's path, and `details`, which this frees. */
fsdp_status fsdp_team_agree(fsdp_team *team, fsdp_status mine, const fsdp_resources *resources,
                            const char *verb, fsdp_buf *details);

fsdp_status fsdp_team_run(fsdp_team *team, const fsdp_team_ops *ops, void *context);

/* Within work(): runs the job into the sink. */
fsdp_status fsdp_team_execute(fsdp_team *team, fsdp_sink *sink, fsdp_error *err);

/* Within work(), between steps that are no job: keeps in touch, and fails if another rank has,
 * or this one is told to stop. */
fsdp_status fsdp_team_step(fsdp_team *team, fsdp_error *err);

fsdp_status fsdp_team_end(fsdp_report **out, fsdp_team *team, fsdp_status st, fsdp_error *err);

#endif
