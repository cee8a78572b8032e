/* Deciding what each place of a joined tree is. */
#include "formats/notes.h"
#include "formats/ranks/join.h"
#include "formats/ranks/place.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    fsdp_source *source;
    fsdp_arena *arena;
    size_t world_size;
    bool record_shards;
} finisher;

static fsdp_status finish(fsdp_node **out, finisher *f, fsdp_place *place, bool beside_shards,
                          fsdp_error *err);

static int compare_boxes(const fsdp_layout *layout, size_t a, size_t b)
{
    const uint64_t *x = fsdp_layout_offset(layout, a), *y = fsdp_layout_offset(layout, b);

    for (size_t i = 0; i < 2 * layout->ndim; i++)
        if (x[i] != y[i])
            return fsdp_order(x[i], y[i]);
    return 0;
}

static int by_box(const void *left, const void *right, void *layout)
{
    size_t a = *(const size_t *)left, b = *(const size_t *)right;
    int order = compare_boxes(layout, a, b);

    return order != 0 ? order : fsdp_order(a, b);
}

/* Without checksums this would read the whole model, so it is left to those of whole tensors. */
static fsdp_status compare_replicas(finisher *f, fsdp_node *node, const fsdp_piece pair[2],
                                    const fsdp_box *box, fsdp_error *err)
{
    const fsdp_tensor_info *info = &node->tensor->info;
    bool agree = true;
    fsdp_status st = FSDP_OK;

    if (!node->marked && (fsdp_box_volume(box) == info->elements ||
                          (pair[0].store->entry.has_crc && pair[1].store->entry.has_crc)))
        st = fsdp_pieces_agree(&agree, f->source, pair, info->dtype, box, err);
    if (st == FSDP_OK && !agree) {
        fsdp_source_note(f->source, FSDP_FOUND_CONFLICT, node,
                         "differs in %s between %s and %s; the first one's copy is used",
                         fsdp_show_box(box).text,
                         fsdp_files_path(f->source->files, pair[0].store->archive.file),
                         fsdp_files_path(f->source->files, pair[1].store->archive.file));
        node->marked = true;
    }
    return st;
}

/* Keeps the first piece for each box that is not empty. */
static fsdp_status drop_replicas(fsdp_piece_list *kept, finisher *f, fsdp_node *node,
                                 const fsdp_piece_list *all, fsdp_error *err)
{
    const fsdp_piece *pieces = (const fsdp_piece *)all->pieces.data;
    fsdp_layout layout = {.ndim = node->tensor->info.ndim,
                          .count = all->pieces.size / sizeof *pieces,
                          .records = (const uint64_t *)all->records.data};
    size_t *order = calloc(layout.count + 1, sizeof *order), first = 0;
    fsdp_status st = FSDP_OK;

    if (!order || all->pieces.failed || all->records.failed) {
        free(order);
        return fsdp_fail_memory(err);
    }
    for (size_t i = 0; i < layout.count; i++)
        order[i] = i;
    qsort_r(order, layout.count, sizeof *order, by_box, &layout);
    for (size_t i = 0; st == FSDP_OK && i < layout.count; i++) {
        fsdp_box box = fsdp_layout_box(&layout, order[i]);

        if (fsdp_box_volume(&box) == 0)
            continue;
        if (i > 0 && compare_boxes(&layout, order[i - 1], order[i]) == 0) {
            st = compare_replicas(f, node, (fsdp_piece[]){pieces[first], pieces[order[i]]}, &box,
                                  err);
        } else {
            first = order[i];
            fsdp_piece_list_add(kept, &box, &pieces[first]);
        }
    }
    node->marked = false;
    free(order);
    return st;
}

static fsdp_status finish_sharded(fsdp_node **out, finisher *f, fsdp_place *place, fsdp_error *err)
{
    fsdp_tensor *tensor = place->sharded;
    fsdp_piece_list kept = {0};
    fsdp_status st = fsdp_node_made(out, fsdp_node_new_tensor(f->arena, tensor), err);

    /* A rank that has all of a sharded tensor may not have known it for one. */
    for (size_t i = 0; i < fsdp_copy_count(place); i++) {
        const fsdp_node *copy = fsdp_copy_at(place, i)->node;

        if (copy->type != FSDP_NODE_TENSOR || copy->tensor->info.dtype != tensor->info.dtype ||
            !fsdp_tensor_same_shape(copy->tensor, tensor))
            return fsdp_damaged(err, "it is a sharded tensor on some ranks, but not on rank %zu",
                                fsdp_copy_at(place, i)->rank);
        fsdp_piece_list_add_all(&place->pieces, copy->tensor);
    }
    if (st == FSDP_OK)
        st = drop_replicas(&kept, f, *out, &place->pieces, err);
    if (st == FSDP_OK)
        st = fsdp_piece_list_give(tensor, f->arena, &kept, err);
    if (st == FSDP_OK)
        st = fsdp_layout_check_tiling(tensor->layout, err);
    if (st == FSDP_ERR_DAMAGED)
        fsdp_error_prefix(err, "%s may lack a rank's file", f->source->path);
    fsdp_piece_list_free(&kept);
    fsdp_piece_list_free(&place->pieces);
    return st;
}

static int by_rank(const void *a, const void *b)
{
    return fsdp_order(((const fsdp_rank_copy *)a)->rank, ((const fsdp_rank_copy *)b)->rank);
}

/* A rank that saved nothing there gets an empty dict. The copies are in order. */
static fsdp_status keep_per_rank(fsdp_node **out, finisher *f, const fsdp_place *place,
                                 fsdp_error *err)
{
    fsdp_status st = fsdp_node_made(out, fsdp_node_new(f->arena, FSDP_NODE_PER_RANK), err);

    for (size_t rank = 0, next = 0; st == FSDP_OK && rank < f->world_size; rank++) {
        bool has_copy = next < fsdp_copy_count(place) && fsdp_copy_at(place, next)->rank == rank;
        fsdp_node *node =
            has_copy ? fsdp_copy_at(place, next++)->node : fsdp_node_new(f->arena, FSDP_NODE_DICT);

        if (has_copy && node->type == FSDP_NODE_TENSOR) {
            node->tensor->info.placement = FSDP_PER_RANK;
            st = fsdp_clone_tensor(&node, f->arena, node->tensor, err);
        }
        if (st == FSDP_OK && !fsdp_node_add(f->arena, *out, NULL, node))
            st = fsdp_fail_memory(err);
        if (st == FSDP_OK && has_copy && next == 1)
            fsdp_source_note(f->source, FSDP_FOUND_REMARK, node,
                             "differs between ranks, and is kept for each rank");
    }
    return st;
}

static fsdp_status finish_copies(fsdp_node **out, finisher *f, fsdp_place *place,
                                 bool beside_shards, fsdp_error *err)
{
    size_t first_rank = fsdp_copy_at(place, 0)->rank;
    fsdp_tensor *tensor;

    qsort(place->copies.data, fsdp_copy_count(place), sizeof(fsdp_rank_copy), by_rank);
    *out = fsdp_copy_at(place, 0)->node;
    tensor = (*out)->type == FSDP_NODE_TENSOR ? (*out)->tensor : NULL;
    if (!place->differs) {
        if (tensor)
            tensor->info.placement = FSDP_UNRECORDED;
        return FSDP_OK;
    }
    if (tensor && !f->record_shards)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "it differs between ranks %zu and %zu, and a record of how it was sharded "
                         "is missing from the files, which have no DTensor, ShardedTensor or "
                         "fairscale metadata; exclude it, or give one rank's file",
                         first_rank, place->differing_rank);
    if (!tensor || !beside_shards || place->shape_differs ||
        tensor->info.placement == FSDP_PER_RANK)
        return keep_per_rank(out, f, place, err);
    fsdp_source_note(
        f->source, FSDP_FOUND_CONFLICT, *out,
        "is not sharded, but differs between ranks %zu and %zu; rank %zu's copy is used",
        first_rank, place->differing_rank, fsdp_copy_at(place, 0)->rank);
    return FSDP_OK;
}

static fsdp_place *child_at(const fsdp_place *place, size_t index)
{
    return place->children->items.values[index]->variable;
}

/* What a rank with nothing to save may put where another has a container. */
static bool is_vacant(const fsdp_node *node)
{
    return node->type == FSDP_NODE_NONE || (fsdp_node_is_sequence(node) && node->items.count == 0);
}

static fsdp_status finish_container(fsdp_node **out, finisher *f, fsdp_place *place,
                                    fsdp_error *err)
{
    fsdp_status st = fsdp_node_made(out, fsdp_node_new(f->arena, place->type), err);
    bool has_shards = false, has_leaves = place->sharded != NULL;

    for (size_t i = 0; i < fsdp_copy_count(place); i++)
        has_leaves |= !is_vacant(fsdp_copy_at(place, i)->node);
    if (has_leaves)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "it is a subtree on some ranks and one entry on others; exclude it");
    for (size_t i = 0; i < place->children->items.count; i++)
        has_shards |= child_at(place, i)->sharded != NULL;
    for (size_t i = 0; st == FSDP_OK && i < place->children->items.count; i++) {
        fsdp_node *key = place->type == FSDP_NODE_DICT ? place->children->items.keys[i] : NULL;
        fsdp_node *child = NULL;

        st = finish(&child, f, child_at(place, i), has_shards, err);
        if (st == FSDP_OK && !fsdp_node_add(f->arena, *out, key, child))
            st = fsdp_fail_memory(err);
    }
    return st;
}

static fsdp_status finish(fsdp_node **out, finisher *f, fsdp_place *place, bool beside_shards,
                          fsdp_error *err)
{
    fsdp_status st = FSDP_OK;
    fsdp_error cause;

    if (!place->refusal)
        st = place->children  ? finish_container(out, f, place, &cause)
             : place->sharded ? finish_sharded(out, f, place, &cause)
                              : finish_copies(out, f, place, beside_shards, &cause);
    if (st != FSDP_OK)
        st = fsdp_place_refuse(place, f->source, &cause, err);
    if (place->refusal) {
        place->refusal->text.may_be_subtree |= place->children != NULL;
        *out = place->refusal;
    }
    return st;
}

fsdp_status fsdp_join_finish(fsdp_join *join, size_t world_size, bool record_shards,
                             fsdp_error *err)
{
    fsdp_catalog *catalog = &join->source->catalog;
    finisher f = {join->source, &catalog->arena, world_size, record_shards};

    if (!join->root)
        return fsdp_damaged(err, "the index is garbled");
    return finish_container(&catalog->root, &f, join->root, err);
}
