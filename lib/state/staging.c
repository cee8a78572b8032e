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

/* Whether it has yet to be staged: it is this rank's to write, and in the trainer's memory. */
static bool needs_staging(const fsdp_saving *s, const fsdp_tensor *tensor,
                          const fsdp_own_piece *piece)
{
    return !fsdp_own_of(tensor)->is_copy &&
           fsdp_layout_file(tensor->layout, piece->piece) == s->group.rank;
}

static uint64_t staged_size(const fsdp_saving *s, const fsdp_tensor *tensor)
{
    const fsdp_own *own = fsdp_own_of(tensor);
    uint64_t size = 0;

    for (size_t i = 0; i < own->count; i++)
        if (needs_staging(s, tensor, &own->pieces[i]))
            size += bytes_of(tensor, &own->pieces[i]);
    return size;
}

/* Both groups keep their order, which is that of the file. Returns the bytes to stage. */
static uint64_t choose_items(size_t *unstaged, fsdp_item *spare, const fsdp_saving *s,
                             uint64_t limit)
{
    fsdp_sink *sink = s->sink;
    uint64_t total = 0;
    size_t chosen = 0;

    *unstaged = 0;
    for (size_t i = 0; i < sink->item_count; i++) {
        uint64_t size = staged_size(s, sink->items[i].tensor);

        if (size <= limit - total) {
            spare[chosen++] = sink->items[i];
            total += size;
        } else {
            sink->items[(*unstaged)++] = sink->items[i];
        }
    }
    memcpy(sink->items + *unstaged, spare, chosen * sizeof *spare);
    return total;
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

/* One piece on its way into the pool. */
typedef struct {
    fsdp_region region;
    fsdp_own_piece *piece;
} move;

static void plan_moves(fsdp_buf *wants, fsdp_saving *s, size_t first_item, char *room)
{
    for (size_t i = first_item; i < s->sink->item_count; i++) {
        const fsdp_tensor *tensor = s->sink->items[i].tensor;
        fsdp_own *own = fsdp_own_of(tensor);

        for (fsdp_own_piece *piece = own->pieces; piece && piece < own->pieces + own->count;
             piece++) {
            move m = {
                .region = {.box = fsdp_layout_box(tensor->layout, piece->piece), .data = room},
                .piece = piece};
            fsdp_want want = {.tensor = tensor};

            if (!needs_staging(s, tensor, piece))
                continue;
            m.region.count = fsdp_box_volume(&m.region.box);
            want.region = fsdp_arena_copy(&s->arena, &m, sizeof m);
            wants->failed |= !want.region;
            fsdp_buf_add(wants, &want, sizeof want);
            room += bytes_of(tensor, piece);
        }
    }
}

fsdp_status fsdp_stage(size_t *unstaged, fsdp_saving *s, fsdp_pool *pool)
{
    fsdp_resources quiet = {
        .size = sizeof quiet, .memory = s->resources.memory, .threads = s->resources.threads};
    fsdp_job job = {.source = &s->plan->source, .resources = &quiet};
    fsdp_item *spare = fsdp_arena_alloc(&s->arena, s->sink->item_count, sizeof *spare);
    fsdp_error *err = &s->group.err;
    fsdp_status st = spare ? grow(pool, choose_items(unstaged, spare, s, pool->limit), err)
                           : fsdp_fail_memory(err);
    fsdp_buf list = {0};
    fsdp_want *wants;
    size_t count;

    if (st != FSDP_OK)
        return st;
    plan_moves(&list, s, *unstaged, pool->data);
    wants = (fsdp_want *)list.data;
    count = list.size / sizeof *wants;
    st = list.failed ? fsdp_fail_memory(err) : fsdp_fill(&job, wants, count, err);
    for (size_t i = 0; st == FSDP_OK && i < count; i++) {
        const move *m = (const move *)wants[i].region;

        m->piece->device = NULL;
        m->piece->data = m->region.data;
    }
    s->report.summary.staged_bytes = job.bytes;
    fsdp_buf_free(&list);
    return st;
}
