/* A plan stores what several ranks hold once. Where their copies turn out to differ, a save follows
 * a revised plan, which has each distinct copy and a rank to write it. */
#ifndef FSDP_STATE_PLAN_REVISE_H
#define FSDP_STATE_PLAN_REVISE_H

#include "state/plan/replicas.h"

/* Collective if a tensor differs, after fsdp_compare_replicas(). `out` starts as {0}, and the
 * original must outlive it. Its tree is its own to change. Only rank 0's has the values. */
fsdp_status fsdp_plan_revise(fsdp_plan *out, const fsdp_replicas *replicas, fsdp_group *group);

#endif
