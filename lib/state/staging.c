#include "state/staging.h"

#include <stdlib.h>
#include <string.h>

static uint64_t bytes_of(const fsdp_tensor *tensor, const fsdp_own_piece *own)
{
    return fsdp_tensor_piece_bytes(tensor, tensor->layout, own->piece);
}

fsdp_status fsdp_stage_changing(fsdp_saving *s)
{
    const fsdp_catalog *planned = &s->plan->source.catalog;
    fsdp_status st = FSDP_OK;

    for (size_t id = 0; id < planned->tensor_count; id++) {
        const fsdp_tensor *tensor = planned->tensors[id];
        fsdp_own *own = fsdp_own_of(tensor);

        own->is_copy =
            own->held && (own->held->is_changing || tensor->info.placement == FSDP_PER_RANK);
        for (size_t i = 0; st == FSDP_OK && own->is_copy && i < own->count; i++) {
            fsdp_own_piece *piece = &own->pieces[i];
            char *copy = fsdp_arena_alloc(&s->arena, bytes_of(tensor, piece), 1);

            st = copy ? fsdp_device_read(copy, piece->device, piece->data, bytes_of(tensor, piece),
                                         &s->group.err)
                      : fsdp_fail_memory(&s->group.err);
            *piece = (fsdp_own_piece){piece->piece, NULL, copy};
        }
    }
    return st;
}

static bool is_ours_to_write(const fsdp_saving *s, const fsdp_tensor *tensor,
                             const fsdp_own_piece *piece)
{
    return fsdp_layout_file(tensor->layout, piece->piece) == s->group.rank;
}

/* One piece on its way into the pool. */
typedef struct {
    fsdp_region region;
    const fsdp_tensor *tensor;
    fsdp_own_piece *piece;
    size_t offset; /* in the pool */
} move;

/* Adds the tensor's moves if they fit under `limit`, and returns how much of the pool is then used.
 */
static size_t plan_moves(fsdp_buf *moves, const fsdp_saving *s, const fsdp_tensor *tensor,
                         size_t used, size_t limit)
{
    fsdp_own *own = fsdp_own_of(tensor);
    size_t before = moves->size, end = used;

    for (size_t i = 0; !own->is_copy && i < own->count; i++) {
        move m = {.region.box = fsdp_layout_box(tensor->layout, own->pieces[i].piece),
                  .tensor = tensor,
                  .piece = &own->pieces[i],
                  .offset = end};

        if (!is_ours_to_write(s, tensor, m.piece))
            continue;
        m.region.count = fsdp_box_volume(&m.region.box);
        fsdp_buf_add(moves, &m, sizeof m);
        end += bytes_of(tensor, m.piece);
    }
    own->is_copy = end <= limit;
    if (!own->is_copy)
        moves->size = before;
    return own->is_copy ? end : used;
}

static fsdp_status grow(fsdp_pool *pool, size_t size, fsdp_error *err)
{
    if (size <= pool->size)
        return FSDP_OK;
    free(pool->data);
    pool->data = malloc(size);
    pool->size = pool->data ? size : 0;
    if (!pool->data)
        return fsdp_fail(err, FSDP_ERR_MEMORY,
                         "out of memory for a staging pool of %zu bytes; give it a smaller size",
                         size);
    return FSDP_OK;
}

static fsdp_status make_moves(fsdp_saving *s, move *moves, size_t count, char *pool,
                              fsdp_error *err)
{
    fsdp_resources quiet = {
        .size = sizeof quiet, .memory = s->resources.memory, .threads = s->resources.threads};
    fsdp_job job = {.source = &s->plan->source, .resources = &quiet};
    fsdp_want *wants = fsdp_arena_alloc(&s->arena, count, sizeof *wants);
    fsdp_status st;

    if (!wants)
        return fsdp_fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        moves[i].region.data = pool + moves[i].offset;
        wants[i] = (fsdp_want){.tensor = moves[i].tensor, .region = &moves[i].region};
    }
    st = fsdp_fill(&job, wants, count, err);
    for (size_t i = 0; i < count; i++)
        *moves[i].piece = (fsdp_own_piece){moves[i].piece->piece, NULL, moves[i].region.data};
    s->report.summary.staged_bytes = job.bytes;
    return st;
}

fsdp_status fsdp_stage(bool *all, fsdp_saving *s, fsdp_pool *pool)
{
    const fsdp_catalog *planned = &s->plan->source.catalog;
    fsdp_error *err = &s->group.err;
    fsdp_buf moves = {0};
    size_t used = 0;
    fsdp_status st;

    *all = true;
    for (size_t id = 0; id < planned->tensor_count; id++) {
        used = plan_moves(&moves, s, planned->tensors[id], used, pool->limit);
        *all &= fsdp_own_of(planned->tensors[id])->is_copy;
    }
    st = moves.failed ? fsdp_fail_memory(err) : grow(pool, used, err);
    if (st == FSDP_OK)
        st = make_moves(s, (move *)moves.data, moves.size / sizeof(move), pool->data, err);
    fsdp_buf_free(&moves);
    return st;
}

/* Both groups keep their order, which is that of the file. */
fsdp_status fsdp_unstaged_first(size_t *count, fsdp_saving *s)
{
    fsdp_sink *sink = s->sink;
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
