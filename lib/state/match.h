/* For a load: pairing a state's leaves with a checkpoint's. */
#ifndef FSDP_STATE_MATCH_H
#define FSDP_STATE_MATCH_H

#include "core/report.h"
#include "state/snapshot.h"

typedef struct fsdp_assignment {
    fsdp_node *target;
    const fsdp_node *value; /* a copy, in the state's arena */
} fsdp_assignment;

typedef struct fsdp_matching {
    /* Given. */
    fsdp_state *state;
    const fsdp_catalog *own, *stored;
    size_t rank, world_size;
    bool allow_missing;
    fsdp_report *report;

    /* Found. */
    fsdp_buf wants;       /* of fsdp_want */
    fsdp_buf rivals;      /* of fsdp_want: other stored tensors for memory that `wants` fills */
    fsdp_buf assignments; /* of fsdp_assignment */
    fsdp_buf used;        /* a byte for each stored entry */
} fsdp_matching;

/* Changes nothing that the trainer can see. What does not fit is FSDP_ERR_MISMATCH. */
fsdp_status fsdp_match(fsdp_matching *matching, fsdp_error *err);

/* Once `used` is that of all ranks together: reports the rest of the checkpoint. */
fsdp_status fsdp_match_leftovers(const fsdp_matching *matching, bool allow_unexpected,
                                 fsdp_error *err);

void fsdp_matching_free(fsdp_matching *matching);

#endif
