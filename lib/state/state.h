/* A state as the trainer builds it. */
#ifndef FSDP_STATE_STATE_H
#define FSDP_STATE_STATE_H

#include "engine/fill.h"

#include <fsdp/state.h>

/* A state's tensor has no layout. Its `stored` is a list of these. */
typedef struct fsdp_holding {
    fsdp_region region;
    struct fsdp_holding *next;
} fsdp_holding;

/* A node is `marked` once it has a parent, which rules out cycles. */
struct fsdp_state {
    fsdp_arena arena;
    fsdp_node *root;
    size_t tensor_count; /* their ids count up as they are made */
    fsdp_error failure;
};

static inline bool fsdp_state_is_sound(const fsdp_state *state)
{
    return state && state->failure.status == FSDP_OK;
}

#endif
