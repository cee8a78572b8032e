/* Like any wrapper subclass, both are pickled as _rebuild_from_type_v2(_rebuild_wrapper_subclass,
 * class, (class, dtype, shape, strides, ...), state). */
#include "formats/common/archive/distributed.h"

#include "formats/common/archive/archive.h"
#include "formats/common/archive/placements.h"
#include "tensor/layout.h"

#include <string.h>

#define MAX_MESH_PARTS 256

static bool is_class(const fsdp_py *py, const char *name)
{
    const fsdp_py *type = fsdp_py_arg(py, 1);
    const char *found = fsdp_py_global(type, NULL);

    return fsdp_py_calls(py, "torch._tensor", "_rebuild_from_type_v2") && found &&
           strcmp(found, name) == 0 &&
           strncmp(type->global.module, "torch.distributed.", strlen("torch.distributed.")) == 0;
}

bool fsdp_py_is_distributed(const fsdp_py *py)
{
    return is_class(py, "DTensor") || is_class(py, "ShardedTensor");
}

bool fsdp_py_is_subclass(const fsdp_py *py)
{
    const char *rebuilder = fsdp_py_global(fsdp_py_arg(py, 0), "torch._utils");
    const fsdp_py *args = fsdp_py_arg(py, 2);

    return fsdp_py_calls(py, "torch._tensor", "_rebuild_from_type_v2") && rebuilder &&
           strcmp(rebuilder, "_rebuild_wrapper_subclass") == 0 && !fsdp_py_is_distributed(py) &&
           fsdp_py_global(fsdp_py_arg(py, 1), NULL) &&
           fsdp_py_global(fsdp_py_item(args, 1), "torch") && fsdp_py_item(args, 3) &&
           fsdp_py_is(fsdp_py_arg(py, 3), FSDP_PY_DICT);
}

static void learn(fsdp_job_facts *facts, const fsdp_py *rank, uint64_t world_size)
{
    if (!facts->knows_rank)
        facts->knows_rank = fsdp_py_size(&facts->rank, rank);
    facts->least_world_size = fsdp_max(facts->least_world_size, world_size);
}

/* The state is (local shards, metadata, process group state, ...). */
static fsdp_status read_sharded(fsdp_distributed *out, fsdp_job_facts *facts, const fsdp_py *state,
                                fsdp_error *err)
{
    const fsdp_py *shards = fsdp_py_item(state, 0), *group = fsdp_py_item(state, 2);
    uint64_t world_size = 0;

    if (!fsdp_py_is(shards, FSDP_PY_LIST))
        return fsdp_unknown_sharding(err);
    fsdp_py_size(&world_size, fsdp_py_attribute(group, "global_world_size"));
    learn(facts, fsdp_py_attribute(group, "global_rank"), world_size);
    for (size_t i = 0; i < fsdp_py_length(shards); i++) {
        const fsdp_py *shard = fsdp_py_item(shards, i), *at = fsdp_py_attribute(shard, "metadata");
        fsdp_local_part part = {.tensor = fsdp_py_attribute(shard, "tensor")};
        size_t ndim;

        if (!fsdp_py_dims(part.box.offset, &ndim, fsdp_py_attribute(at, "shard_offsets")) ||
            !fsdp_py_dims(part.box.extent, &part.box.ndim, fsdp_py_attribute(at, "shard_sizes")) ||
            ndim != part.box.ndim || ndim != out->whole.ndim)
            return fsdp_unknown_sharding(err);
        if (i == FSDP_MAX_LOCAL_SHARDS)
            return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                             "a rank has over %d shards of it, which is the limit; exclude it",
                             FSDP_MAX_LOCAL_SHARDS);
        part.local = fsdp_box_make(ndim, NULL, part.box.extent);
        fsdp_buf_add(&out->parts, &part, sizeof part);
    }
    return FSDP_OK;
}

/* Of an int, or of nested tuples of them. 0 for anything else, or if it has too many parts. */
static uint64_t product(const fsdp_py *py, int *parts_left)
{
    uint64_t total = 1;

    if (--*parts_left < 0)
        return 0;
    if (fsdp_py_size(&total, py))
        return total <= FSDP_MAX_FILES ? total : 0;
    if (!fsdp_py_is(py, FSDP_PY_TUPLE))
        return 0;
    for (size_t i = 0; i < fsdp_py_length(py) && total > 0 && total <= FSDP_MAX_FILES; i++)
        total *= product(fsdp_py_item(py, i), parts_left);
    return total <= FSDP_MAX_FILES ? total : 0;
}

/* Old meshes are a tensor of ranks. New ones have a layout, with a shape or with axes that do. */
static bool read_mesh(fsdp_mesh *out, const fsdp_py *py)
{
    const fsdp_py *ranks = fsdp_py_attribute(py, "mesh"),
                  *layout = fsdp_py_attribute(py, "_layout");
    const fsdp_py *axes = fsdp_py_attribute(layout, "axes");
    const fsdp_py *sizes = fsdp_py_is_tensor(ranks) ? fsdp_py_arg(ranks, 2)
                           : axes                   ? axes
                                                    : fsdp_py_attribute(layout, "shape");
    int parts_left = MAX_MESH_PARTS;
    uint64_t total = 1;

    if (!fsdp_py_dims(out->coordinate, &out->ndim, fsdp_py_attribute(py, "_coordinate_on_dim")) ||
        fsdp_py_length(sizes) != out->ndim)
        return false;
    for (size_t d = 0; d < out->ndim; d++) {
        const fsdp_py *size = fsdp_py_item(sizes, d);

        out->shape[d] =
            product(sizes == axes ? fsdp_py_attribute(size, "shape") : size, &parts_left);
        total *= out->shape[d];
        if (out->coordinate[d] >= out->shape[d] || total > FSDP_MAX_FILES)
            return false;
    }
    return true;
}

static void learn_from_mesh(fsdp_job_facts *facts, const fsdp_mesh *m, const fsdp_py *py)
{
    const fsdp_py *members = fsdp_py_attribute(py, "_flatten_mesh_list");
    uint64_t position = 0, size = 1, last = 0;

    for (size_t d = 0; d < m->ndim; d++) {
        position = position * m->shape[d] + m->coordinate[d];
        size *= m->shape[d];
    }
    learn(facts, fsdp_py_attribute(py, "_rank"), size);
    learn(facts, NULL, fsdp_py_length(fsdp_py_attribute(py, "_flatten_rank_map")));
    if (fsdp_py_length(members) == size && fsdp_py_size(&last, fsdp_py_item(members, size - 1)))
        learn(facts, fsdp_py_item(members, position), last + 1);
}

static fsdp_status read_dtensor(fsdp_distributed *out, fsdp_job_facts *facts, const fsdp_py *state,
                                bool is_early, fsdp_error *err)
{
    const fsdp_py *slots = fsdp_py_length(state) == 2 ? fsdp_py_item(state, 1) : state;
    fsdp_dtensor dtensor = {.spec = fsdp_py_get(slots, "_spec"),
                            .local = fsdp_py_get(slots, "_local_tensor"),
                            .is_early = is_early};
    const fsdp_py *py_mesh = fsdp_py_attribute(dtensor.spec, "mesh");

    if (fsdp_py_is(fsdp_py_attribute(py_mesh, "_coordinate_on_dim"), FSDP_PY_NONE))
        return FSDP_OK; /* this rank is outside the mesh */
    if (!read_mesh(&dtensor.mesh, py_mesh))
        return fsdp_unknown_sharding(err);
    learn_from_mesh(facts, &dtensor.mesh, py_mesh);
    return fsdp_dtensor_place(out, &dtensor, err);
}

fsdp_status fsdp_distributed_read(fsdp_distributed *out, fsdp_job_facts *facts, const fsdp_py *py,
                                  fsdp_error *err)
{
    const fsdp_py *args = fsdp_py_arg(py, 2), *state = fsdp_py_arg(py, 3);
    fsdp_status st;

    *out = (fsdp_distributed){.dtype = fsdp_py_item(args, 1)};
    facts->has_shards = true;
    if (!fsdp_py_dims(out->whole.extent, &out->whole.ndim, fsdp_py_item(args, 2)))
        return fsdp_unknown_sharding(err);
    st =
        is_class(py, "DTensor")
            ? read_dtensor(out, facts, state,
                           fsdp_py_global(fsdp_py_arg(py, 1), "torch.distributed._tensor.api"), err)
            : read_sharded(out, facts, state, err);
    return st == FSDP_OK ? fsdp_buf_check(&out->parts, err) : st;
}
