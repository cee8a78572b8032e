#include "state/plan/assign.h"

#include "tree/intern.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    fsdp_arena *arena;
    uint64_t *loads; /* bytes, by rank */
    fsdp_buf chosen, key;
    fsdp_interner known;
    const fsdp_layout **layouts; /* by their numbers in `known` */
} assigner;

/* Orders records by box, and then by rank. */
static int by_box(const void *left, const void *right, void *ndim)
{
    const uint64_t *a = left, *b = right;

    for (size_t i = 1; i <= 2 * *(const size_t *)ndim; i++)
        if (a[i] != b[i])
            return fsdp_order(a[i], b[i]);
    return fsdp_order(a[0], b[0]);
}

/* How many records, from the first, have its box. */
static size_t count_replicas(const fsdp_layout *claims, size_t first)
{
    size_t count = 1;

    while (first + count < claims->count &&
           memcmp(fsdp_layout_offset(claims, first), fsdp_layout_offset(claims, first + count),
                  2 * claims->ndim * sizeof(uint64_t)) == 0)
        count++;
    return count;
}

/* One choice serves all of a tensor's boxes, so that there are few distinct layouts. */
static size_t choose_replica(const assigner *a, const fsdp_tensor *tensor,
                             const fsdp_layout *claims)
{
    size_t best = 0, count;

    if (claims->count == 0 || tensor->info.bytes <= FSDP_SMALL_TENSOR_BYTES)
        return 0;
    count = count_replicas(claims, 0);
    for (size_t i = 1; i < count; i++)
        if (a->loads[fsdp_layout_file(claims, i)] < a->loads[fsdp_layout_file(claims, best)])
            best = i;
    return best;
}

static void choose_pieces(assigner *a, fsdp_tensor *tensor)
{
    fsdp_buf *records = &((fsdp_claims *)tensor->stored)->records;
    size_t ndim = tensor->info.ndim, record_size = fsdp_layout_record_size(ndim), replica;
    fsdp_layout claims = {.ndim = ndim,
                          .count = records->size / record_size,
                          .records = (const uint64_t *)records->data};
    fsdp_box box = fsdp_tensor_box(tensor);

    a->chosen.size = 0;
    if (tensor->info.elements == 0)
        fsdp_layout_add(&a->chosen, 0, &box); /* so that it has a dataset */
    if (claims.count > 0)
        qsort_r(records->data, claims.count, record_size, by_box, &ndim);
    replica = choose_replica(a, tensor, &claims);
    for (size_t i = 0, count; i < claims.count; i += count) {
        size_t rank;

        count = count_replicas(&claims, i);
        tensor->has_replicas |= count > 1;
        rank = fsdp_layout_file(&claims, i + replica % count);
        box = fsdp_layout_box(&claims, i);
        fsdp_layout_add(&a->chosen, rank, &box);
        a->loads[rank] += fsdp_box_volume(&box) * fsdp_tensor_element_size(tensor);
    }
    fsdp_buf_free(records);
}

static fsdp_status assign_tensor(assigner *a, fsdp_tensor *tensor, fsdp_error *err)
{
    const fsdp_tensor_info *info = &tensor->info;
    size_t known = a->known.count, number;
    fsdp_status st;

    choose_pieces(a, tensor);
    a->key.size = 0;
    fsdp_buf_sized(&a->key, info->shape, info->ndim * sizeof(uint64_t));
    fsdp_buf_add(&a->key, a->chosen.data, a->chosen.size);
    if (a->key.failed || a->chosen.failed)
        return fsdp_fail_memory(err);
    st = fsdp_intern(&number, &a->known, a->key.data, a->key.size, err);
    if (st == FSDP_OK && number == known) {
        st = fsdp_layout_new(&a->layouts[number], a->arena, info->ndim, info->shape, &a->chosen,
                             err);
        if (st == FSDP_OK)
            st = fsdp_layout_check_tiling(a->layouts[number], err);
    }
    if (st == FSDP_OK)
        tensor->layout = a->layouts[number];
    if (st != FSDP_ERR_DAMAGED)
        return st;
    fsdp_error_prefix(err, "what the ranks hold does not make up '%s', which is %s", info->name,
                      fsdp_show_tensor(tensor).text);
    if (err)
        err->status = FSDP_ERR_MISMATCH;
    return FSDP_ERR_MISMATCH;
}

fsdp_status fsdp_assign(fsdp_union *all, fsdp_error *err)
{
    fsdp_catalog *catalog = &all->catalog;
    assigner a = {.arena = &catalog->arena};
    fsdp_status st = FSDP_OK;

    a.loads = fsdp_arena_alloc(a.arena, all->rank_count, sizeof *a.loads);
    a.layouts = fsdp_arena_alloc(a.arena, catalog->tensor_count, sizeof(fsdp_layout *));
    if (!a.loads || !a.layouts)
        return fsdp_fail_memory(err);
    for (size_t i = 0; st == FSDP_OK && i < catalog->tensor_count; i++)
        st = assign_tensor(&a, catalog->tensors[i], err);
    fsdp_buf_free(&a.chosen);
    fsdp_buf_free(&a.key);
    fsdp_interner_free(&a.known);
    return st;
}
