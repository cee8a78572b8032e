/* As in torch's DTensorSpec and its redistribution, which full_tensor() follows. A _StridedShard
 * has two meanings:
 *
 * - Taken literally, it cuts a dimension into `split_factor` chunks, and takes a rank's chunk of
 *   each. This is so if use_strided_shard_as_shard_order is False, as after a view.
 * - Otherwise it is a plain shard that cuts after some later mesh dimensions, as FSDP2 does after
 *   tensor parallelism. If no order explains the split factors, torch takes them literally.
 *
 * The two agree if all sizes are even. Mesh dimensions cut from left to right, unless the strided
 * shards or, failing that, `shard_order` say otherwise. */
#include "formats/common/archive/placements.h"

#include <string.h>

typedef struct {
    size_t mesh_dim;
    uint64_t split_factor;
} cut;

/* Those of one dimension of a tensor, in the order in which they are made. */
typedef struct {
    size_t count;
    cut at[FSDP_MAX_DIMS];
} cuts;

/* Indices along one dimension, which lie from `local` on in the rank's tensor. */
typedef struct {
    uint64_t start, size, local;
} run;

static bool read_dim(size_t *out, const fsdp_py *py, size_t ndim)
{
    if (!fsdp_py_is(py, FSDP_PY_INT) || py->integer < -(int64_t)ndim ||
        py->integer >= (int64_t)ndim)
        return false;
    *out = (size_t)(py->integer < 0 ? py->integer + (int64_t)ndim : py->integer);
    return true;
}

static fsdp_status read_placements(cuts *by_dim, bool *strided, size_t ndim, const fsdp_mesh *m,
                                   const fsdp_py *placements, fsdp_error *err)
{
    if (fsdp_py_length(placements) != m->ndim)
        return fsdp_unknown_sharding(err);
    for (size_t d = 0, dim; d < m->ndim; d++) {
        const fsdp_py *placement = fsdp_py_item(placements, d);
        bool is_strided = fsdp_py_calls(placement, NULL, "_StridedShard");
        uint64_t factor = 1;

        if (fsdp_py_calls(placement, NULL, "Replicate"))
            continue;
        if (!is_strided && !fsdp_py_calls(placement, NULL, "Shard")) {
            const char *name = fsdp_py_is(placement, FSDP_PY_CALL)
                                   ? fsdp_py_global(placement->call->callee, NULL)
                                   : NULL;

            return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                             "its placement, %s, is neither Shard nor Replicate; exclude it",
                             name ? name : "of no class");
        }
        if (!read_dim(&dim, fsdp_py_attribute(placement, "dim"), ndim) ||
            (is_strided && !fsdp_py_size(&factor, fsdp_py_attribute(placement, "split_factor"))) ||
            factor == 0)
            return fsdp_unknown_sharding(err);
        by_dim[dim].at[by_dim[dim].count++] = (cut){d, factor};
        *strided |= is_strided;
    }
    return FSDP_OK;
}

/* Moves each strided shard behind those later cuts whose sizes multiply to its factor, where it is
 * a plain one. Returns a factor for which there are none, or else 0. */
static uint64_t decode_order(cuts *c, const fsdp_mesh *m)
{
    for (size_t first = c->count; first-- > 0;) {
        cut moved = c->at[first];
        uint64_t passed = 1;
        size_t at = first;

        for (; passed < moved.split_factor && at + 1 < c->count; at++) {
            c->at[at] = c->at[at + 1];
            passed *= m->shape[c->at[at].mesh_dim];
        }
        if (passed != moved.split_factor)
            return moved.split_factor;
        c->at[at] = (cut){moved.mesh_dim, 1};
    }
    return 0;
}

/* The entries are (tensor dimension, mesh dimensions). Each must reorder what the placements say.
 */
static bool apply_order(cuts *by_dim, size_t ndim, const fsdp_py *order)
{
    if (fsdp_py_length(order) > ndim)
        return false;
    for (size_t i = 0, dim, count; i < fsdp_py_length(order); i++) {
        const fsdp_py *entry = fsdp_py_item(order, i);
        uint64_t wanted[FSDP_MAX_DIMS];

        if (!read_dim(&dim, fsdp_py_arg(entry, 0), ndim) ||
            !fsdp_py_dims(wanted, &count, fsdp_py_arg(entry, 1)) || count != by_dim[dim].count)
            return false;
        for (size_t k = 0; k < count; k++) {
            cut *list = by_dim[dim].at, displaced = list[k];
            size_t at = k;

            while (at < count && list[at].mesh_dim != wanted[k])
                at++;
            if (at == count)
                return false;
            list[k] = list[at];
            list[at] = displaced;
        }
    }
    return true;
}

static fsdp_status check_early(const cuts *by_dim, size_t ndim, const fsdp_mesh *m, fsdp_error *err)
{
    for (size_t dim = 0; dim < ndim; dim++) {
        size_t real_cuts = 0;

        for (size_t i = 0; i < by_dim[dim].count; i++)
            real_cuts += m->shape[by_dim[dim].at[i].mesh_dim] > 1;
        if (real_cuts > 1)
            return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                             "its dimension %zu is sharded twice, and torch before 2.5 does not "
                             "record in which order; exclude it",
                             dim);
    }
    return FSDP_OK;
}

static fsdp_status read_cuts(cuts *by_dim, size_t ndim, const fsdp_dtensor *t, fsdp_error *err)
{
    const fsdp_py *as_order = fsdp_py_attribute(t->spec, "use_strided_shard_as_shard_order");
    bool strided = false, is_recorded = fsdp_py_is(as_order, FSDP_PY_BOOL);
    fsdp_status st = read_placements(by_dim, &strided, ndim, &t->mesh,
                                     fsdp_py_attribute(t->spec, "placements"), err);
    cuts decoded[FSDP_MAX_DIMS];
    uint64_t unexplained = 0;

    if (st != FSDP_OK)
        return st;
    if (!strided || (is_recorded && !as_order->integer)) {
        if (!apply_order(by_dim, ndim, fsdp_py_attribute(t->spec, "shard_order")))
            return fsdp_unknown_sharding(err);
        return t->is_early ? check_early(by_dim, ndim, &t->mesh, err) : FSDP_OK;
    }
    memcpy(decoded, by_dim, ndim * sizeof(cuts));
    for (size_t dim = 0; dim < ndim && unexplained == 0; dim++)
        unexplained = decode_order(&decoded[dim], &t->mesh);
    if (unexplained == 0)
        memcpy(by_dim, decoded, ndim * sizeof(cuts));
    else if (!is_recorded)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "its _StridedShard's split factor, %" PRIu64
                         ", matches no order of its mesh's dimensions; exclude it",
                         unexplained);
    return FSDP_OK;
}

static size_t run_count(const fsdp_buf *runs)
{
    return runs->size / sizeof(run);
}

static uint64_t local_size(const fsdp_buf *runs)
{
    const run *last = run_count(runs) ? (const run *)runs->data + run_count(runs) - 1 : &(run){0};

    return last->local + last->size;
}

static fsdp_status too_many_boxes(fsdp_error *err)
{
    return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                     "its strided shards give a rank over %d boxes, which is the limit; exclude it",
                     FSDP_MAX_LOCAL_SHARDS);
}

/* Leaves of the runs what one cut gives this rank. */
static fsdp_status cut_runs(fsdp_buf *runs, const cut *c, const fsdp_mesh *m, fsdp_error *err)
{
    const run *from = (const run *)runs->data;
    uint64_t size = local_size(runs);
    fsdp_buf kept = {0};

    for (uint64_t split = 0; from && split < c->split_factor; split++) {
        fsdp_box wanted = fsdp_box_make(1, NULL, &size);

        fsdp_box_take_chunk(&wanted, 0, split, c->split_factor);
        fsdp_box_take_chunk(&wanted, 0, m->coordinate[c->mesh_dim], m->shape[c->mesh_dim]);
        for (uint64_t at = wanted.offset[0], end = at + wanted.extent[0], step; at < end;
             at += step) {
            while (from->local + from->size <= at)
                from++;
            step = fsdp_min(end, from->local + from->size) - at;
            fsdp_buf_add(&kept, &(run){from->start + at - from->local, step, local_size(&kept)},
                         sizeof(run));
        }
    }
    fsdp_buf_free(runs);
    *runs = kept;
    return fsdp_buf_check(runs, err);
}

static fsdp_status find_runs(fsdp_buf *runs, fsdp_distributed *out, size_t dim, const cuts *c,
                             const fsdp_mesh *m, fsdp_error *err)
{
    fsdp_status st;

    fsdp_buf_add(runs, &(run){.size = out->whole.extent[dim]}, sizeof(run));
    st = fsdp_buf_check(runs, err);
    for (size_t i = 0; st == FSDP_OK && i < c->count; i++) {
        if (c->at[i].split_factor > FSDP_MAX_LOCAL_SHARDS)
            return too_many_boxes(err);
        out->steps += c->at[i].split_factor + run_count(runs);
        st = cut_runs(runs, &c->at[i], m, err);
    }
    /* An empty part is listed too, so that the local tensor is seen to be empty. */
    if (st == FSDP_OK && run_count(runs) == 0)
        fsdp_buf_add(runs, &(run){0}, sizeof(run));
    return st == FSDP_OK ? fsdp_buf_check(runs, err) : st;
}

/* One for each choice of a run in every dimension. */
static fsdp_status add_parts(fsdp_distributed *out, const fsdp_buf *runs, const fsdp_py *tensor,
                             fsdp_error *err)
{
    size_t count = 1;

    for (size_t dim = 0; dim < out->whole.ndim; dim++) {
        count *= run_count(&runs[dim]);
        if (count > FSDP_MAX_LOCAL_SHARDS)
            return too_many_boxes(err);
    }
    for (size_t i = 0; i < count; i++) {
        fsdp_local_part part = {.box = out->whole, .tensor = tensor, .local = out->whole};

        for (size_t dim = out->whole.ndim, rest = i; dim-- > 0; rest /= run_count(&runs[dim])) {
            const run *r = (const run *)runs[dim].data + rest % run_count(&runs[dim]);

            part.box.offset[dim] = r->start;
            part.box.extent[dim] = r->size;
            part.local.offset[dim] = r->local;
            part.local.extent[dim] = local_size(&runs[dim]);
        }
        fsdp_buf_add(&out->parts, &part, sizeof part);
    }
    return FSDP_OK;
}

fsdp_status fsdp_dtensor_place(fsdp_distributed *out, const fsdp_dtensor *dtensor, fsdp_error *err)
{
    cuts by_dim[FSDP_MAX_DIMS] = {0};
    fsdp_buf runs[FSDP_MAX_DIMS] = {0};
    fsdp_status st = read_cuts(by_dim, out->whole.ndim, dtensor, err);

    for (size_t dim = 0; st == FSDP_OK && dim < out->whole.ndim; dim++)
        st = find_runs(&runs[dim], out, dim, &by_dim[dim], &dtensor->mesh, err);
    if (st == FSDP_OK)
        st = add_parts(out, runs, dtensor->local, err);
    for (size_t dim = 0; dim < out->whole.ndim; dim++)
        fsdp_buf_free(&runs[dim]);
    return st;
}
