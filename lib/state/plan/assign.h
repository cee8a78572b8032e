/* On rank 0: deciding which rank writes each piece. */
#ifndef FSDP_STATE_PLAN_ASSIGN_H
#define FSDP_STATE_PLAN_ASSIGN_H

#include "state/plan/union.h"

/* A tensor this small is not worth spreading: the lowest rank that has it writes it. */
#define FSDP_SMALL_TENSOR_BYTES (64 * FSDP_KIB)

/* Gives each tensor of a closed union its layout. Boxes that do not tile it, replicas aside, are
 * FSDP_ERR_MISMATCH. */
fsdp_status fsdp_assign(fsdp_union *all, fsdp_error *err);

#endif
