/* A state as a catalog, checked, and this rank's memory as a source. */
#ifndef FSDP_STATE_SNAPSHOT_H
#define FSDP_STATE_SNAPSHOT_H

#include "state/state.h"

/* The `stored` of a snapshot's tensor, whose layout has the boxes that this rank holds. */
typedef struct fsdp_memory {
    const fsdp_holding *holdings;
    const char *const *pieces; /* where each of those boxes is */
} fsdp_memory;

/* Fills an empty catalog, and indexes it. Its value leaves are the state's own nodes. */
fsdp_status fsdp_snapshot(fsdp_catalog *out, const fsdp_state *state, fsdp_error *err);

/* Reads tensors whose `stored` is an fsdp_memory. */
extern const fsdp_source_ops fsdp_memory_ops;

#endif
