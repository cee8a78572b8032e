/* For a load: pairing a state's leaves with a checkpoint's, or a state dict's. */
#ifndef FSDP_STATE_LOAD_MATCH_H
#define FSDP_STATE_LOAD_MATCH_H

#include "comm/rounds.h"
#include "state/snapshot.h"
#include "tree/report.h"

typedef struct fsdp_assignment {
    fsdp_node *target;
    const fsdp_node *value; /* a copy, in the state's arena */
} fsdp_assignment;

typedef struct fsdp_matching {
    /* Given. */
    fsdp_state *state;
    const fsdp_catalog *own, *stored;
    const char *what;                   /* `stored` is, for messages */
    const fsdp_open_options *selection; /* that gave `stored`; NULL for a state dict */
    uint64_t flags;                     /* FSDP_LOAD_* */
    fsdp_report *report;

    /* Found. */
    size_t rank, world_size;
    fsdp_buf wants;  /* of fsdp_read_item */
    fsdp_buf rivals; /* of fsdp_read_item: other stored tensors for memory that `wants` fills */
    fsdp_buf assignments; /* of fsdp_assignment */
    fsdp_buf missing;     /* names, each with its NUL: this rank's, and on rank 0 then all ranks' */
    fsdp_buf used;        /* a byte for each stored entry */
} fsdp_matching;

/* Collective, and given this rank's status so far. Changes nothing that the trainer can see. What
 * does not fit, on any rank, is FSDP_ERR_MISMATCH. */
fsdp_status fsdp_match_together(fsdp_matching *matching, fsdp_group *group, fsdp_status mine);

/* Collective, once the wants are filled and the rivals compared: reports those that differ, zeroes
 * the padding and, if all ranks have come this far, assigns the values. */
fsdp_status fsdp_match_finish(fsdp_matching *matching, fsdp_group *group);

/* For an error after the match. */
void fsdp_say_overwritten(fsdp_error *err);

void fsdp_matching_free(fsdp_matching *matching);

#endif
