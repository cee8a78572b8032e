#include "copy/target_layout.h"

#include "tree/intern.h"

typedef struct {
    fsdp_arena *arena;
    size_t world_size;
    const fsdp_layout **layouts;
    uint64_t *loads; /* by shard: the bytes of the tensors that stay whole */

    /* Tensors of one shape share their layout. */
    fsdp_interner shapes;
    const fsdp_layout **by_shape;
} cutter;

/* Dim 0 in chunks of ceil(n / world size), as FSDP2 cuts it. Late shards may get nothing. */
static fsdp_status cut_rows(const fsdp_layout **out, cutter *c, const fsdp_tensor *tensor,
                            fsdp_error *err)
{
    fsdp_buf records = {0};
    fsdp_status st;

    for (size_t shard = 0; shard < c->world_size; shard++) {
        fsdp_box box = fsdp_tensor_box(tensor);

        fsdp_box_take_chunk(&box, 0, shard, c->world_size);
        if (box.extent[0] == 0)
            break;
        fsdp_layout_add(&records, shard, &box);
    }
    st = fsdp_layout_new(out, c->arena, tensor->info.ndim, tensor->info.shape, &records, err);
    fsdp_buf_free(&records);
    return st;
}

static fsdp_status lay_out(cutter *c, const fsdp_entry *entry, fsdp_error *err)
{
    const fsdp_tensor *tensor = fsdp_entry_tensor(entry);
    const fsdp_tensor_info *info = &tensor->info;
    size_t shard = 0, shape;
    fsdp_status st;

    if ((info->placement == FSDP_SHARDED || info->placement == FSDP_UNRECORDED) && info->ndim > 0 &&
        info->elements > 0) {
        st = fsdp_intern(&shape, &c->shapes, info->shape, info->ndim * sizeof(uint64_t), err);
        if (st == FSDP_OK && !c->by_shape[shape])
            st = cut_rows(&c->by_shape[shape], c, tensor, err);
        if (st == FSDP_OK)
            c->layouts[tensor->id] = c->by_shape[shape];
        return st;
    }
    if (info->placement == FSDP_PER_RANK)
        shard = entry->leaf.rank % c->world_size;
    for (size_t i = 1; info->placement == FSDP_REPLICATED && i < c->world_size; i++)
        if (c->loads[i] < c->loads[shard])
            shard = i;
    c->loads[shard] += info->bytes;
    return fsdp_layout_whole(&c->layouts[tensor->id], c->arena, info->ndim, info->shape, shard,
                             err);
}

fsdp_status fsdp_target_layouts(const fsdp_layout ***out, fsdp_arena *arena,
                                const fsdp_catalog *catalog, size_t world_size, fsdp_error *err)
{
    cutter c = {.arena = arena, .world_size = world_size};
    fsdp_status st = FSDP_OK;

    *out = c.layouts = fsdp_arena_alloc(arena, catalog->tensor_count, sizeof(fsdp_layout *));
    c.by_shape = fsdp_arena_alloc(arena, catalog->tensor_count, sizeof(fsdp_layout *));
    c.loads = fsdp_arena_alloc(arena, world_size, sizeof *c.loads);
    if (!c.layouts || !c.by_shape || !c.loads)
        return fsdp_fail_memory(err);
    for (size_t i = 0; st == FSDP_OK && i < catalog->entry_count; i++) {
        const fsdp_tensor *tensor = fsdp_entry_tensor(&catalog->entries[i]);

        if (tensor && !c.layouts[tensor->id])
            st = lay_out(&c, &catalog->entries[i], err);
    }
    fsdp_interner_free(&c.shapes);
    return st;
}
