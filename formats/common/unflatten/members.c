#include "formats/common/unflatten/members.h"

#include "formats/common/source/pieces.h"
#include "tree/json.h"

/* Reads the shape of member `index`, and moves `*end` from the previous member's end to its own. */
static fsdp_status step_over(fsdp_box *shape, uint64_t *end, const fsdp_node *members, size_t index,
                             uint64_t align, fsdp_error *err)
{
    const char *name = members->items.keys[index]->text.data;
    bool overflows = false;
    uint64_t count = 1;

    if (!fsdp_node_dims(shape->extent, &shape->ndim, members->items.values[index]))
        return shape->ndim > FSDP_MAX_DIMS
                   ? fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                               "'%s' has %zu dimensions; the limit is %d", name, shape->ndim,
                               FSDP_MAX_DIMS)
                   : fsdp_fail(
                         err, FSDP_ERR_ARGUMENT,
                         "'%s' needs a shape of whole numbers with no quotes or point, such as "
                         "[11, 6], or the name of the parameter that it is tied to",
                         name);
    for (size_t d = 0; d < shape->ndim; d++)
        overflows |= __builtin_mul_overflow(count, shape->extent[d], &count);
    if (overflows || __builtin_add_overflow(fsdp_round_up(*end, align), count, end) ||
        *end > INT64_MAX)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "the shape of '%s' is too large", name);
    return FSDP_OK;
}

fsdp_status fsdp_members_length(uint64_t *out, const fsdp_node *members, uint64_t align,
                                fsdp_error *err)
{
    fsdp_status st = FSDP_OK;
    fsdp_box shape;

    *out = 0;
    for (size_t i = 0; st == FSDP_OK && i < members->items.count; i++)
        if (members->items.values[i]->type != FSDP_NODE_STRING)
            st = step_over(&shape, out, members, i, align, err);
    return st;
}

fsdp_status fsdp_unflatten(fsdp_node *dict, fsdp_arena *arena, const fsdp_tensor *flat,
                           const fsdp_node *members, uint64_t align, fsdp_error *err)
{
    uint64_t end = 0;

    for (size_t i = 0; i < members->items.count; i++) {
        const fsdp_node *name = members->items.keys[i];
        fsdp_tensor *member = NULL;
        fsdp_node *node;
        fsdp_box shape;

        if (fsdp_dict_get(dict, name))
            return fsdp_fail(
                err, FSDP_ERR_ARGUMENT,
                "there is another parameter named '%s'; give each parameter its full name",
                name->text.data);
        if (members->items.values[i]->type != FSDP_NODE_STRING) {
            fsdp_status st = step_over(&shape, &end, members, i, align, err);

            if (st == FSDP_OK)
                st = fsdp_tensor_new(&member, arena, flat->info.dtype, shape.ndim, shape.extent,
                                     err);
            if (st == FSDP_OK)
                st = fsdp_pieces_slice(member, arena, flat, end - member->info.elements, err);
            if (st != FSDP_OK)
                return st;
            member->info.placement = flat->info.placement;
        }
        node = member ? fsdp_node_new_tensor(arena, member)
                      : fsdp_node_copy(arena, members->items.values[i]);
        if (!fsdp_node_add(arena, dict, fsdp_node_copy(arena, name), node))
            return fsdp_fail_memory(err);
        node->marked = !member;
    }
    return FSDP_OK;
}
