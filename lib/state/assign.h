/* On rank 0: deciding which rank writes each piece. */
#ifndef FSDP_STATE_ASSIGN_H
#define FSDP_STATE_ASSIGN_H

#include "state/union.h"

/* The replicas of a tensor this small, such as a BatchNorm buffer, may well differ. It always comes
 * from the lowest rank, so that a module's buffers belong together. */
#define FSDP_SMALL_TENSOR_BYTES (64 * FSDP_KIB)

/* Gives each tensor of a closed union its layout. Boxes that do not tile it, replicas aside, are
 * FSDP_ERR_MISMATCH. */
fsdp_status fsdp_assign(fsdp_union *all, fsdp_error *err);

#endif
