#include "formats/common/unflatten/flat.h"

#include "formats/common/notes.h"
#include "formats/common/source/pieces.h"
#include "formats/common/unflatten/layout_file.h"
#include "formats/common/unflatten/members.h"
#include "tree/repr.h"

/* With use_orig_params=True, members start at multiples of this, in the dtype of the forward pass.
 */
#define FSDP1_ALIGN_BYTES 16

#define WHY_ORDER_MATTERS                                                                       \
    "they got the wrong values, since the model's own order is needed (lists of [name, shape] " \
    "pairs keep it)"

#define wrong(err, ...) fsdp_fail(err, FSDP_ERR_ARGUMENT, __VA_ARGS__)

typedef struct {
    fsdp_source *source;
    fsdp_arena *arena;
    fsdp_flat_layout file; /* a unit is `marked` once it has been used */
    fsdp_buf name;
    const char *example; /* the name of a flat vector that there is */
} unflattener;

static bool is_vector(const fsdp_node *node)
{
    return node->type == FSDP_NODE_TENSOR && node->tensor->info.ndim == 1;
}

static const char *key_at(const fsdp_node *node, size_t index)
{
    const fsdp_node *key = fsdp_node_key(node, index);

    return key && key->type == FSDP_NODE_STRING ? key->text.data : "";
}

static bool is_flat_vector(const fsdp_node *dict, size_t index)
{
    return is_vector(dict->items.values[index]) &&
           fsdp_ends_with(key_at(dict, index), "flat_param");
}

void fsdp_note_flat_vectors(fsdp_source *source, const fsdp_node *node)
{
    for (size_t i = 0; fsdp_node_is_container(node) && i < node->items.count; i++) {
        if (is_flat_vector(node, i))
            fsdp_source_note(
                source, FSDP_FOUND_MISSING, node->items.values[i],
                "is a flat vector of FSDP1, and the names and shapes of its parameters "
                "are missing from the files; give them with --flat-layout FILE");
        fsdp_note_flat_vectors(source, node->items.values[i]);
    }
}

/* An aligned vector is also padded at its end, to a multiple of the number of ranks. */
static uint64_t ranks_of(const unflattener *u, const fsdp_tensor *flat)
{
    return u->file.world_size > 0 ? u->file.world_size : fsdp_max(flat->layout->count, 1);
}

static fsdp_status check_length(const unflattener *u, const fsdp_node *unit,
                                const fsdp_tensor *flat, fsdp_error *err)
{
    uint64_t end = 0, aligned = 0, ranks = ranks_of(u, flat), length = flat->info.elements;
    fsdp_status st = fsdp_members_length(&end, unit, fsdp_max(u->file.align, 1), err);

    if (st != FSDP_OK || end == length ||
        (u->file.align > 0 && fsdp_round_up(end, ranks) == length))
        return st;
    for (uint64_t size = fsdp_tensor_element_size(flat); size >= 2; size /= 2)
        if (fsdp_members_length(&aligned, unit, FSDP1_ALIGN_BYTES / size, NULL) == FSDP_OK &&
            fsdp_round_up(aligned, ranks) == length)
            return wrong(err,
                         "its parameters take %" PRIu64 " elements, but the vector has %" PRIu64
                         "; check for a missing one or, if the model had use_orig_params=True and "
                         "computed in %" PRIu64 " bits, set \"" FSDP_ALIGN_KEY "\": %" PRIu64
                         " at the top level",
                         end, length, 8 * size, FSDP1_ALIGN_BYTES / size);
    if (u->file.align > 0 && end < length)
        return wrong(err,
                     "its parameters, padded for %" PRIu64 " rank%s, take %" PRIu64
                     " elements, but the vector has %" PRIu64
                     "; check for a missing one or, if the model was trained on another number of "
                     "ranks, set \"" FSDP_WORLD_SIZE_KEY "\" to that at the top level",
                     ranks, ranks == 1 ? "" : "s", fsdp_round_up(end, ranks), length);
    return wrong(err,
                 "its parameters take %" PRIu64 " elements, but the vector has %" PRIu64
                 "; list each of the unit's parameters once, with its full shape",
                 end, length);
}

/* fsdp_unflatten() leaves a tie as a `marked` string, the name of its source. */
static fsdp_status resolve_ties(fsdp_node *dict, fsdp_error *err)
{
    for (size_t i = 0; i < dict->items.count; i++) {
        fsdp_node *tie = dict->items.values[i];
        const fsdp_node *source;

        if (tie->type != FSDP_NODE_STRING || !tie->marked)
            continue;
        source = fsdp_dict_find(dict, tie->text.data);
        if (!fsdp_node_tensor(source))
            return wrong(
                err,
                "'%s' is tied to '%s', which is no parameter's name; if that is meant as a "
                "shape, write it without quotes, as [11, 6]",
                key_at(dict, i), tie->text.data);
        *tie = *source;
    }
    return FSDP_OK;
}

/* The layout's name for child `index`, by its full name or its key, if it is a unit. Else NULL.
 * It is valid until the next call. */
static const char *unit_at(unflattener *u, const fsdp_node *node, size_t index, bool is_root)
{
    size_t before = fsdp_name_enter(&u->name, node, index, is_root);
    const char *name = fsdp_buf_string(&u->name), *key = key_at(node, index);
    const fsdp_node *child = node->items.values[index];

    u->name.size = before;
    if (!*key || !(is_vector(child) || child->type == FSDP_NODE_UNREADABLE))
        return NULL;
    if (!u->example && is_flat_vector(node, index))
        u->example = fsdp_arena_string(u->arena, name);
    return fsdp_dict_find(&u->file.units, name)  ? name
           : fsdp_dict_find(&u->file.units, key) ? key
                                                 : NULL;
}

static fsdp_status add_unit(fsdp_node *out, unflattener *u, const char *name,
                            const fsdp_node *vector, fsdp_error *err)
{
    fsdp_node *unit = fsdp_dict_find(&u->file.units, name);
    fsdp_tensor *flat = vector->tensor;
    fsdp_status st = vector->type == FSDP_NODE_UNREADABLE
                         ? fsdp_fail(err, vector->text.status, "%s", vector->text.data)
                         : check_length(u, unit, flat, err);

    for (size_t i = 0; st == FSDP_OK && i < flat->layout->count; i++) {
        fsdp_box box = fsdp_layout_box(flat->layout, i);

        st = fsdp_piece_locate((fsdp_piece *)flat->stored + i, u->source, flat->info.dtype, &box,
                               err);
    }
    if (st == FSDP_OK)
        st = fsdp_unflatten(out, u->arena, flat, unit, fsdp_max(u->file.align, 1), err);
    if (st != FSDP_OK)
        fsdp_error_prefix(err, "unit '%s'", name);
    unit->marked = true;
    return st;
}

/* With use_orig_params=True, each rank also saves its 1-D slices of a unit's parameters, under
 * their names. The whole parameters take their place. */
static fsdp_status add_other(fsdp_node *out, unflattener *u, const fsdp_node *members,
                             const fsdp_node *dict, size_t index, fsdp_error *err)
{
    fsdp_node *child = dict->items.values[index];

    if (!fsdp_dict_find(members, key_at(dict, index)))
        return fsdp_node_add(u->arena, out, dict->items.keys[index], child) ? FSDP_OK
                                                                            : fsdp_fail_memory(err);
    if (is_vector(child) || child->type == FSDP_NODE_PER_RANK)
        return FSDP_OK;
    return wrong(err, "the checkpoint has '%s' already; a unit lists no buffers",
                 key_at(dict, index));
}

static fsdp_status unflatten_dict(fsdp_node *dict, unflattener *u, bool is_root, fsdp_error *err)
{
    fsdp_node out = {.type = FSDP_NODE_DICT}, members = out;
    fsdp_status st = FSDP_OK;

    for (size_t i = 0; i < dict->items.count; i++) {
        fsdp_node *unit = fsdp_dict_find(&u->file.units, unit_at(u, dict, i, is_root));

        for (size_t k = 0; k < fsdp_node_count(unit); k++)
            if (!fsdp_dict_get(&members, unit->items.keys[k]) &&
                !fsdp_node_add(u->arena, &members, unit->items.keys[k], unit))
                return fsdp_fail_memory(err);
    }
    for (size_t i = 0; st == FSDP_OK && i < dict->items.count; i++) {
        const char *unit = unit_at(u, dict, i, is_root);

        st = unit ? add_unit(&out, u, unit, dict->items.values[i], err)
                  : add_other(&out, u, &members, dict, i, err);
    }
    *dict = out;
    return st == FSDP_OK ? resolve_ties(dict, err) : st;
}

static fsdp_status visit(fsdp_node *node, unflattener *u, bool is_root, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    if (fsdp_node_is_leaf(node) || node->type == FSDP_NODE_PER_RANK)
        return FSDP_OK;
    for (size_t i = 0; st == FSDP_OK && i < node->items.count; i++) {
        size_t before = fsdp_name_enter(&u->name, node, i, is_root);

        st = visit(node->items.values[i], u, false, err);
        u->name.size = before;
    }
    if (st == FSDP_OK && node->type == FSDP_NODE_DICT)
        st = unflatten_dict(node, u, is_root, err);
    return st == FSDP_OK ? fsdp_buf_check(&u->name, err) : st;
}

static fsdp_status check_all_used(const unflattener *u, fsdp_error *err)
{
    for (size_t i = 0; i < u->file.units.items.count; i++) {
        const char *unit = key_at(&u->file.units, i);

        if (u->file.units.items.values[i]->marked)
            continue;
        if (!u->example)
            return wrong(err, "unit '%s': %s has no flat vectors", unit, u->source->path);
        return wrong(err,
                     "unit '%s': %s has no vector of that name; inspect lists them, such as '%s'",
                     unit, u->source->path, u->example);
    }
    return FSDP_OK;
}

fsdp_status fsdp_apply_flat_layout(fsdp_source *source, const char *path, fsdp_error *err)
{
    unflattener u = {.source = source, .arena = &source->catalog.arena};
    fsdp_status st;

    if (!fsdp_has_storages(source))
        return wrong(err,
                     "%s is in the native format, to which no flat layout applies; if it has "
                     "flat vectors, merge it into a .pt file and give that",
                     source->path);
    st = fsdp_flat_layout_read(&u.file, u.arena, path, err);
    if (st != FSDP_OK)
        return st;
    st = visit(source->catalog.root, &u, true, err);
    if (st == FSDP_OK)
        st = check_all_used(&u, err);
    if (st != FSDP_OK)
        fsdp_error_prefix(err, "%s", path);
    if (u.file.seems_sorted)
        fsdp_source_note(source, FSDP_FOUND_REMARK, NULL,
                         "%s has its parameters in alphabetical order; if a tool sorted "
                         "them, " WHY_ORDER_MATTERS,
                         path);
    else if (u.file.early_bias)
        fsdp_source_note(
            source, FSDP_FOUND_REMARK, NULL,
            "%s has '%s' before its weight; if a tool reordered the parameters, " WHY_ORDER_MATTERS,
            path, u.file.early_bias);
    fsdp_buf_free(&u.name);
    return st;
}
