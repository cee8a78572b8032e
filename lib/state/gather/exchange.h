/* Filling memory on every rank from the memory of all ranks. */
#ifndef FSDP_STATE_GATHER_EXCHANGE_H
#define FSDP_STATE_GATHER_EXCHANGE_H

#include "state/plan/plan.h"

/* Collective. `items` is of fsdp_read_item, whose tensors are the plan's. A rank takes from its own
 * memory whatever piece it has. With `compare` nothing is written, and `differs` is set instead.
 * If `mine` is a failure on any rank, nothing happens on any. */
fsdp_status fsdp_exchange(fsdp_group *group, fsdp_status mine, fsdp_plan *plan,
                          const fsdp_buf *items, bool compare);

#endif
