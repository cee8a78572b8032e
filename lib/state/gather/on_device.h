/* Gathering whole tensors over a fabric, from device to device. */
#ifndef FSDP_STATE_GATHER_ON_DEVICE_H
#define FSDP_STATE_GATHER_ON_DEVICE_H

#include "state/plan/plan.h"

/* Collective, on a comm with a fabric. It is fsdp_exchange() for items that are whole tensors, and
 * the same ones (per-rank entries aside) on every rank, or on rank 0 alone. */
fsdp_status fsdp_gather_whole(fsdp_group *group, fsdp_status mine, fsdp_plan *plan,
                              const fsdp_buf *items, bool everywhere);

#endif
