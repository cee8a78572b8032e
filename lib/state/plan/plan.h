/* A plan is the union of the ranks' trees, with one rank as the owner of each piece of a tensor. A
 * save writes by it, and a state dict is gathered by it. All ranks have the same one. It has no
 * values and no addresses of its own, so it serves for as long as the layout stands. */
#ifndef FSDP_STATE_PLAN_PLAN_H
#define FSDP_STATE_PLAN_PLAN_H

#include "comm/rounds.h"
#include "device/ring.h"
#include "state/snapshot.h"

/* A piece that this rank has, as its owner or as a replica. */
typedef struct fsdp_own_piece {
    size_t piece;
    fsdp_device *device;
    char *data;
} fsdp_own_piece;

/* The `stored` of a plan's tensor. */
typedef struct fsdp_own {
    fsdp_own_piece *pieces;
    size_t count;
    double timeout; /* for reading them, which may go on while other calls set the device's */
    bool is_copy;   /* what this rank writes of it is no longer in the trainer's memory */
    const fsdp_held *held; /* NULL if our state lacks the tensor; it lives as long as that state */
} fsdp_own;

/* Start from {0}. */
typedef struct fsdp_plan {
    /* Its layouts' file numbers are ranks, and it reads the pieces that this rank has. */
    fsdp_source source;
    uint64_t crc;       /* of the plan as rank 0 sent it */
    fsdp_buf signature; /* this rank's part in it */
    bool was_reused;
    /* Set by the caller: where ranks have things of different types or shapes under one name, the
     * plan has each rank's. Otherwise that is an error. */
    bool keeps_unlike;

    /* Of the latest fsdp_plan_update(). */
    fsdp_arena arena;
    size_t *entry_of; /* by the number of an entry in our own catalog */
} fsdp_plan;

/* Collective. Keeps the plan if no rank's layout has changed, and makes a new one otherwise. Either
 * way it then points at the memory of `own`, a snapshot. */
fsdp_status fsdp_plan_update(fsdp_plan *plan, fsdp_group *group, const fsdp_catalog *own);
void fsdp_plan_free(fsdp_plan *plan);

static inline fsdp_own *fsdp_own_of(const fsdp_tensor *tensor)
{
    return tensor->stored;
}

/* NULL unless this rank has that piece of a plan's tensor. */
fsdp_own_piece *fsdp_own_piece_of(const fsdp_tensor *tensor, size_t piece);

/* Calls `visit` with a piece's bytes in host memory, at most a window at a time. */
fsdp_status fsdp_own_piece_visit(const fsdp_tensor *tensor, const fsdp_own_piece *piece,
                                 fsdp_visitor visit, void *context, fsdp_error *err);

#endif
