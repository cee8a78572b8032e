/* Streaming what all ranks hold into a sink on rank 0, a window at a time. */
#ifndef FSDP_STATE_SAVE_STREAM_H
#define FSDP_STATE_SAVE_STREAM_H

#include "state/plan/plan.h"

/* Collective, but with no verdict: it returns this rank's own status, for the next round. On
 * rank 0 it runs the job, whose source it sets; the others serve. `mine` is this rank's so far. */
fsdp_status fsdp_stream_to_root(fsdp_job *job, fsdp_group *group, fsdp_status mine,
                                fsdp_plan *plan);

#endif
