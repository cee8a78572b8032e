/* A model as the trainer describes it. Everything lives in the model's arena. */
#ifndef FSDP_MODEL_MODEL_H
#define FSDP_MODEL_MODEL_H

#include "state/plan/plan.h"

#include <fsdp/model.h>

struct fsdp_model {
    fsdp_arena arena;
    size_t rank, world_size;
    fsdp_buf devices;                 /* all that it has used */
    fsdp_device *device;              /* of what is bound now */
    size_t module_count, param_count; /* their ids count up as they are made */
    uint64_t moves;                   /* how often parameters have been bound to other memory */
    fsdp_plan gradient_plan;
    fsdp_error failure;
};

/* One name in a module: of a parameter, or of a submodule. */
typedef struct fsdp_member {
    const char *name;
    fsdp_param *param;
    fsdp_module *module;
    struct fsdp_member *next;
} fsdp_member;

/* What makes a module a unit. */
typedef struct fsdp_sharding {
    bool is_flat, is_replicated;
    size_t chunk, chunk_count; /* this rank's, in its group */

    /* Of a flat unit. */
    uint64_t alignment;
    uint64_t size; /* up to the end of its last member */
    fsdp_param *first, *last;
    bool is_bound;
    fsdp_device *device;
    void *data, *gradients;
} fsdp_sharding;

struct fsdp_module {
    fsdp_model *model;
    size_t id;
    const char *path; /* where it was made; under another root it has another */
    fsdp_member *first, *last;
    fsdp_module *unit; /* the nearest at or above where it was made, or NULL */
    fsdp_sharding sharding;
    fsdp_phase phase;
};

/* A buffer is a parameter too. */
struct fsdp_param {
    size_t id;
    const char *path;
    fsdp_module *module;
    fsdp_module *unit; /* NULL if it is replicated outside any */
    const fsdp_tensor *tensor;
    bool is_buffer, is_frozen, is_summoned;
    size_t dim;
    uint64_t flat_offset;
    fsdp_param *next_in_unit;

    /* Unless it is flat. */
    fsdp_device *device;
    void *data, *gradient;

    fsdp_box box; /* what `info` points into */
    fsdp_param_info info;
};

static inline bool fsdp_param_is_flat(const fsdp_param *param)
{
    return param->unit && param->unit->sharding.is_flat;
}

/* Where a member's part is in a slice of its unit with `dtype` elements. NULL if it has none. */
void *fsdp_param_in_slice(const fsdp_param *param, void *slice, fsdp_dtype dtype);

/* A rank with no part of a parameter may or may not say that it has one. */
bool fsdp_param_has_gradient(const fsdp_param *param);

/* For a state: a tensor that is sharded as the parameter is, with our part at `data`. */
fsdp_node *fsdp_make_like(fsdp_state *state, const fsdp_param *param, fsdp_dtype dtype,
                          fsdp_device *device, void *data);

/* That, over the parameter's own memory or its gradient's. */
fsdp_node *fsdp_make_param(fsdp_state *state, const fsdp_param *param, bool gradient);

#endif
