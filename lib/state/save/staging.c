#include "state/save/staging.h"

#include "state/plan/assign.h"

#include <stdlib.h>
#include <string.h>

static uint64_t bytes_of(const fsdp_tensor *tensor, const fsdp_own_piece *own)
{
    return fsdp_tensor_piece_bytes(tensor, tensor->layout, own->piece);
}

void fsdp_pool_free(fsdp_pool *pool)
{
    free(pool->data);
    fsdp_staging_buffer_free(&pool->from_device);
    fsdp_staging_buffer_free(&pool->changing);
}

/* One piece on its way out of the trainer's memory. */
typedef struct {
    fsdp_region region;
    const fsdp_tensor *tensor;
    fsdp_own_piece *piece;
} move;

/* Pieces to be moved, and their bytes. Each array is indexed by whether they are on a device. */
typedef struct {
    fsdp_buf moves[2];
    uint64_t bytes[2];
} move_list;

static void add_move(move_list *r, const fsdp_tensor *tensor, fsdp_own_piece *piece)
{
    move m = {.region.box = fsdp_layout_box(tensor->layout, piece->piece),
              .tensor = tensor,
              .piece = piece};
    bool on_device = piece->device != NULL;

    m.region.count = fsdp_box_volume(&m.region.box);
    fsdp_buf_add(&r->moves[on_device], &m, sizeof m);
    r->bytes[on_device] += bytes_of(tensor, piece);
}

static fsdp_status move_from_device(fsdp_staging_buffer *buffer, const move_list *r,
                                    fsdp_error *err)
{
    const move *moves = (const move *)r->moves[true].data;
    fsdp_status st = fsdp_buf_check(&r->moves[true], err), finished;

    if (st == FSDP_OK)
        st = fsdp_staging_buffer_reserve(buffer, r->bytes[true], err);
    for (size_t i = 0; st == FSDP_OK && i < r->moves[true].size / sizeof *moves; i++) {
        fsdp_own_piece *piece = moves[i].piece;

        st = fsdp_staging_buffer_add(&piece->data, buffer, piece->data,
                                     bytes_of(moves[i].tensor, piece), err);
        piece->device = NULL;
    }
    finished = fsdp_staging_buffer_finish(buffer, st == FSDP_OK ? err : NULL);
    return st == FSDP_OK ? finished : st;
}

static fsdp_status stage_changing(fsdp_saving *s, fsdp_staging_buffer *buffer, fsdp_error *err)
{
    const fsdp_catalog *planned = &s->plan->source.catalog;
    fsdp_status st = FSDP_OK;
    move_list r = {0};

    for (size_t id = 0; id < planned->tensor_count; id++) {
        const fsdp_tensor *tensor = planned->tensors[id];
        fsdp_own *own = fsdp_own_of(tensor);

        own->is_copy =
            own->held && (own->held->is_changing || tensor->info.placement == FSDP_PER_RANK);
        for (size_t i = 0; st == FSDP_OK && own->is_copy && i < own->count; i++) {
            fsdp_own_piece *piece = &own->pieces[i];

            if (piece->device)
                add_move(&r, tensor, piece);
            else if (!(piece->data =
                           fsdp_arena_copy(&s->arena, piece->data, bytes_of(tensor, piece))))
                st = fsdp_fail_memory(err);
        }
    }
    if (st == FSDP_OK)
        st = move_from_device(buffer, &r, err);
    fsdp_buf_free(&r.moves[true]);
    return st == FSDP_OK ? fsdp_staging_buffer_hold_stream(buffer, err) : st;
}

fsdp_status fsdp_stage_begin(fsdp_saving *s, fsdp_pool *pool, bool is_lazy)
{
    fsdp_error *err = &s->group.err;
    fsdp_status st = fsdp_staging_buffer_begin(&pool->from_device, s->device, err);

    if (st == FSDP_OK && is_lazy)
        st = fsdp_staging_buffer_begin(&pool->changing, s->device, err);
    return st == FSDP_OK && is_lazy ? stage_changing(s, &pool->changing, err) : st;
}

fsdp_status fsdp_stage_await(const fsdp_pool *pool, fsdp_error *err)
{
    fsdp_status st = fsdp_staging_buffer_await(&pool->changing, err);

    return st == FSDP_OK ? fsdp_staging_buffer_await(&pool->from_device, err) : st;
}

static bool is_ours_to_write(const fsdp_saving *s, const fsdp_tensor *tensor,
                             const fsdp_own_piece *piece)
{
    return fsdp_layout_file(tensor->layout, piece->piece) == s->group.rank;
}

bool fsdp_has_large_replicas(const fsdp_saving *s)
{
    const fsdp_catalog *planned = &s->plan->source.catalog;

    for (size_t id = 0; id < planned->tensor_count; id++) {
        const fsdp_tensor *tensor = planned->tensors[id];
        const fsdp_own *own = fsdp_own_of(tensor);

        if (tensor->has_replicas && tensor->info.bytes > FSDP_SMALL_TENSOR_BYTES &&
            own->count > 0 && !own->is_copy)
            return true;
    }
    return false;
}

/* Adds the tensor's moves, if they fit under `limit`. */
static void plan_moves(move_list *r, fsdp_saving *s, const fsdp_tensor *tensor, size_t limit)
{
    fsdp_own *own = fsdp_own_of(tensor);
    bool all_pieces = tensor->has_replicas && !s->is_compared;
    uint64_t written = 0, compared = 0;

    if (own->is_copy)
        return;
    for (size_t i = 0; i < own->count; i++)
        *(is_ours_to_write(s, tensor, &own->pieces[i]) ? &written : &compared) +=
            bytes_of(tensor, &own->pieces[i]);
    own->is_copy =
        r->bytes[false] + r->bytes[true] + written + (all_pieces ? compared : 0) <= limit;
    for (size_t i = 0; own->is_copy && i < own->count; i++)
        if (all_pieces || is_ours_to_write(s, tensor, &own->pieces[i]))
            add_move(r, tensor, &own->pieces[i]);
    s->report.summary.staged_bytes += own->is_copy ? written : 0;
}

static fsdp_status grow(fsdp_pool *pool, size_t size, fsdp_error *err)
{
    if (size <= pool->size)
        return FSDP_OK;
    free(pool->data);
    pool->data = fsdp_allocate_large(size);
    pool->size = pool->data ? size : 0;
    if (!pool->data)
        return fsdp_fail(err, FSDP_ERR_MEMORY,
                         "out of memory for a staging pool of %zu bytes; give it a smaller size",
                         size);
    return FSDP_OK;
}

static fsdp_status move_from_host(fsdp_pool *pool, const move_list *r, fsdp_saving *s,
                                  fsdp_error *err)
{
    fsdp_resources quiet = {
        .size = sizeof quiet, .memory = s->resources.memory, .threads = s->resources.threads};
    fsdp_job job = {.source = &s->plan->source, .resources = &quiet};
    move *moves = (move *)r->moves[false].data;
    size_t count = r->moves[false].size / sizeof *moves;
    fsdp_read_item *items = fsdp_arena_alloc(&s->arena, count, sizeof *items);
    fsdp_status st =
        items && !r->moves[false].failed ? grow(pool, r->bytes[false], err) : fsdp_fail_memory(err);

    if (st != FSDP_OK)
        return st;
    for (size_t i = 0, offset = 0; i < count; i++) {
        moves[i].region.data = pool->data + offset;
        items[i] = (fsdp_read_item){.tensor = moves[i].tensor, .region = &moves[i].region};
        offset += bytes_of(moves[i].tensor, moves[i].piece);
    }
    st = fsdp_read_into_memory(&job, items, count, err);
    for (size_t i = 0; i < count; i++)
        moves[i].piece->data = moves[i].region.data;
    return st;
}

fsdp_status fsdp_stage(bool *all, fsdp_saving *s, fsdp_pool *pool)
{
    const fsdp_catalog *planned = &s->plan->source.catalog;
    fsdp_error *err = &s->group.err;
    move_list r = {0};
    fsdp_status st;

    *all = true;
    for (size_t id = 0; id < planned->tensor_count; id++) {
        plan_moves(&r, s, planned->tensors[id], pool->limit);
        *all &= fsdp_own_of(planned->tensors[id])->is_copy;
    }
    st = move_from_device(&pool->from_device, &r, err);
    if (st == FSDP_OK)
        st = move_from_host(pool, &r, s, err);
    fsdp_buf_free(&r.moves[false]);
    fsdp_buf_free(&r.moves[true]);
    return st;
}

/* Both groups keep their order, which is that of the file. */
fsdp_status fsdp_unstaged_first(size_t *count, fsdp_saving *s)
{
    fsdp_sink *sink = s->writer.sink;
    fsdp_item *staged = fsdp_arena_alloc(&s->arena, sink->item_count, sizeof *staged);
    size_t staged_count = 0;

    *count = 0;
    if (!staged)
        return fsdp_fail_memory(&s->group.err);
    for (size_t i = 0; i < sink->item_count; i++) {
        if (fsdp_own_of(sink->items[i].tensor)->is_copy)
            staged[staged_count++] = sink->items[i];
        else
            sink->items[(*count)++] = sink->items[i];
    }
    memcpy(sink->items + *count, staged, staged_count * sizeof *staged);
    return FSDP_OK;
}
