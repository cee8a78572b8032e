/* A model and an optimizer as subtrees of a state. Each is built twice over the same memory: by
 * parameter, and with each flat unit as one tensor, for local state dicts. */
#include "model/listing.h"

#include <string.h>

#define FLAT_PARAM "_flat_param"
#define FLAT_LAYOUT "_flat_layout"

typedef struct {
    fsdp_view_of base;
    fsdp_listing listing;
    uint64_t moves;                          /* the model's, when the view was made */
    fsdp_node *slots, *local_slots, *groups; /* an optimizer's */
} view;

static fsdp_status check(const fsdp_view_of *base, fsdp_error *err)
{
    const view *v = (const view *)base;

    if (!v->slots && v->moves != v->listing.model->moves)
        return fsdp_fail(
            err, FSDP_ERR_ARGUMENT,
            "the model has been bound to other memory since this state was made; make a new state");
    return fsdp_check_all_idle(&v->listing, err);
}

static view *new_view(fsdp_node **node, fsdp_state *state, fsdp_module *root)
{
    view made = {.base = {.local = fsdp_make_dict(state), .check = check}}, *v;

    made.base.node = *node = fsdp_make_dict(state);
    if (!fsdp_state_is_sound(state) ||
        fsdp_list(&made.listing, &state->arena, root, &state->failure) != FSDP_OK)
        return NULL;
    made.moves = root->model->moves;
    made.base.next = state->views;
    v = fsdp_state_need(state, fsdp_arena_copy(&state->arena, &made, sizeof made));
    if (v)
        state->views = &v->base;
    return v;
}

/* "a.b", or either part alone if the other is empty. */
static const char *dotted(fsdp_state *state, const char *a, const char *b)
{
    fsdp_buf text = {0};
    const char *name;

    fsdp_buf_printf(&text, "%s%s%s", a, *a && *b ? "." : "", b);
    name = fsdp_state_need(state, text.failed ? NULL : fsdp_arena_string(&state->arena, text.data));
    fsdp_buf_free(&text);
    return name ? name : "";
}

static const char *flat_name(fsdp_state *state, const view *v, const fsdp_module *unit)
{
    const char *name = fsdp_listed_module(&v->listing, unit);

    return dotted(state, name ? name : unit->path, FLAT_PARAM);
}

/* The slice as a tensor, without the padding that only evens out the ranks. */
static fsdp_node *make_flat(fsdp_state *state, const fsdp_module *unit, fsdp_dtype dtype,
                            fsdp_device *device, void *slice)
{
    const fsdp_sharding *flat = &unit->sharding;
    fsdp_node *node = fsdp_make_sharded(state, dtype, 1, &flat->size);
    fsdp_region region = {.box = fsdp_box_make(1, NULL, &flat->size), .data = slice};

    if (!node)
        return NULL;
    fsdp_hold_on(state, node, device);
    node->tensor->info.placement = flat->is_replicated ? FSDP_REPLICATED : FSDP_SHARDED;
    fsdp_box_take_chunk(&region.box, 0, flat->chunk, flat->chunk_count);
    region.count = region.box.extent[0];
    fsdp_hold_region(state, node, &region);
    return node;
}

/* [(name, offset, shape), ...], so that a flat tensor loads only into the layout that it has. */
static fsdp_node *make_layout(fsdp_state *state, const view *v, const fsdp_module *unit)
{
    fsdp_node *layout = fsdp_make_list(state);

    for (const fsdp_param *param = unit->sharding.first; param; param = param->next_in_unit) {
        const char *name = fsdp_listed_param(&v->listing, param);
        fsdp_node *member = fsdp_append(state, layout, fsdp_make_tuple(state)), *shape;

        fsdp_append(state, member, fsdp_make_string(state, name, name ? strlen(name) : 0));
        fsdp_append(state, member, fsdp_make_int(state, (int64_t)param->flat_offset));
        shape = fsdp_append(state, member, fsdp_make_tuple(state));
        for (size_t d = 0; d < param->tensor->info.ndim; d++)
            fsdp_append(state, shape, fsdp_make_int(state, (int64_t)param->tensor->info.shape[d]));
    }
    if (layout)
        layout->fixed = true;
    return layout;
}

/* Whatever of the slice belongs to no member, or in a slot to a frozen one. */
static void add_paddings(fsdp_state *state, const fsdp_module *unit, fsdp_dtype dtype, char *slice,
                         bool is_slot)
{
    uint64_t count = fsdp_unit_slice_size(unit), first = unit->sharding.chunk * count, at = first;
    size_t size = fsdp_dtype_size(dtype);

    for (const fsdp_param *next = unit->sharding.first; slice && at < first + count;
         next = next->next_in_unit) {
        uint64_t end = next ? fsdp_min(next->flat_offset, first + count) : first + count;

        if (next && next->is_frozen && is_slot)
            continue;
        if (at < end)
            fsdp_state_add_padding(
                state, (fsdp_allocation){is_slot ? state->device : unit->sharding.device,
                                         slice + (at - first) * size, (end - at) * size});
        if (!next)
            break;
        at = fsdp_max(at, next->flat_offset + next->tensor->info.elements);
    }
}

/* For the manifest of a local save. */
static void record_unit(fsdp_node *node, const fsdp_param *param, const char *name)
{
    if (!node)
        return;
    node->tensor->info.unit = name;
    node->tensor->info.unit_size =
        fsdp_unit_slice_size(param->unit) * param->unit->sharding.chunk_count;
    node->tensor->info.unit_offset = param->flat_offset;
}

static void add_unit(fsdp_state *state, const view *v, const fsdp_module *unit)
{
    const fsdp_sharding *flat = &unit->sharding;

    if (!flat->is_flat || !flat->first)
        return;
    fsdp_put(state, v->base.local, flat_name(state, v, unit),
             make_flat(state, unit, flat->first->tensor->info.dtype, flat->device, flat->data));
    fsdp_put(state, v->base.local,
             dotted(state, fsdp_listed_module(&v->listing, unit), FLAT_LAYOUT),
             make_layout(state, v, unit));
    add_paddings(state, unit, flat->first->tensor->info.dtype, flat->data, false);
}

static void add_param(fsdp_state *state, const view *v, fsdp_node *dict, const fsdp_listed *item)
{
    const fsdp_param *param = item->param;
    const char *first_name = fsdp_listed_param(&v->listing, param);
    fsdp_node *node =
        item->is_alias ? fsdp_dict_find(dict, first_name) : fsdp_make_param(state, param, false);

    if (fsdp_dict_find(dict, item->name))
        fsdp_error_set(&state->failure, FSDP_ERR_ARGUMENT,
                       "two things in the model are named '%s', wrappers' names aside", item->name);
    if (fsdp_param_is_flat(param))
        record_unit(node, param, flat_name(state, v, param->unit));
    fsdp_put(state, dict, item->name, node);
    if (!fsdp_param_is_flat(param) || !fsdp_listed_module(&v->listing, param->unit))
        fsdp_put(state, v->base.local, item->name, node);
}

fsdp_node *fsdp_make_model(fsdp_state *state, fsdp_module *root)
{
    fsdp_node *dict;
    view *v = new_view(&dict, state, root);

    for (size_t i = 0; v && fsdp_state_is_sound(state) && i < v->listing.count; i++) {
        const fsdp_listed *item = &v->listing.items[i];

        if (item->param)
            add_param(state, v, dict, item);
        else if (!item->is_alias)
            add_unit(state, v, item->module);
        v->base.own_count = dict->items.count;
    }
    return fsdp_state_is_sound(state) ? dict : NULL;
}

/* Puts a node into the local tree that is in the other one already. */
static void put_shared(fsdp_state *state, fsdp_node *dict, const char *key, fsdp_node *node)
{
    if (node)
        node->marked = false;
    fsdp_put(state, dict, key, node);
}

fsdp_node *fsdp_make_optimizer(fsdp_state *state, fsdp_module *root)
{
    fsdp_node *dict;
    view *v = new_view(&dict, state, root);

    if (!v)
        return NULL;
    v->slots = fsdp_put(state, dict, "state", fsdp_make_dict(state));
    v->local_slots = fsdp_put(state, v->base.local, "state", fsdp_make_dict(state));
    v->groups = fsdp_make_list(state);
    v->base.own_count = 1;
    return fsdp_state_is_sound(state) ? dict : NULL;
}

/* NULL if the call should do nothing. */
static view *optimizer_of(fsdp_state *state, const fsdp_node *node, const char *function)
{
    if (!fsdp_state_is_sound(state))
        return NULL;
    for (fsdp_view_of *base = state->views; base; base = base->next)
        if (base->node == node && ((view *)base)->slots)
            return (view *)base;
    fsdp_error_set(&state->failure, FSDP_ERR_ARGUMENT,
                   "%s: the node is not from fsdp_make_optimizer", function);
    return NULL;
}

static const char *name_in(fsdp_state *state, const view *v, const fsdp_param *param,
                           const char *function)
{
    const char *name = v ? fsdp_listed_param(&v->listing, param) : NULL;

    if (v && !name && fsdp_state_is_sound(state))
        fsdp_error_set(&state->failure, FSDP_ERR_ARGUMENT,
                       "%s: the parameter '%s' is not under the optimizer's root", function,
                       param ? param->path : "(NULL)");
    return name;
}

/* State that is absent, as for a parameter that never had a gradient, leaves no trace. */
static fsdp_node *entry_for(fsdp_state *state, fsdp_node *slots, const char *name)
{
    fsdp_node *entry = fsdp_dict_find(slots, name);

    return entry ? entry : fsdp_put(state, slots, name, fsdp_make_dict(state));
}

void fsdp_add_param_state(fsdp_state *state, fsdp_node *optimizer, fsdp_param *param,
                          const char *key, fsdp_node *node)
{
    const view *v = optimizer_of(state, optimizer, __func__);
    const char *name = name_in(state, v, param, __func__);

    if (name && fsdp_node_tensor(node))
        fsdp_mark_role(state, node, FSDP_ROLE_OPTIMIZER);
    if (name)
        put_shared(state, entry_for(state, v->local_slots, name), key,
                   fsdp_put(state, entry_for(state, v->slots, name), key, node));
}

void fsdp_add_slot(fsdp_state *state, fsdp_node *optimizer, fsdp_param *param, const char *slot,
                   fsdp_dtype dtype, void *data)
{
    if (name_in(state, optimizer_of(state, optimizer, __func__), param, __func__))
        fsdp_add_param_state(state, optimizer, param, slot,
                             fsdp_make_like(state, param, dtype, state->device, data));
}

void fsdp_add_flat_slot(fsdp_state *state, fsdp_node *optimizer, fsdp_module *unit,
                        const char *slot, fsdp_dtype dtype, void *data)
{
    const view *v = optimizer_of(state, optimizer, __func__);
    const char *flat, *recorded;

    if (!v)
        return;
    if (!slot || !fsdp_listed_module(&v->listing, unit) || !unit->sharding.is_flat) {
        fsdp_error_set(&state->failure, FSDP_ERR_ARGUMENT,
                       "%s needs a slot's name, and a flat unit under the optimizer's root",
                       __func__);
        return;
    }
    flat = flat_name(state, v, unit);
    recorded = dotted(state, flat, slot);
    for (const fsdp_param *param = unit->sharding.first; param; param = param->next_in_unit) {
        const char *name = param->is_frozen ? NULL : name_in(state, v, param, __func__);
        fsdp_node *node;

        if (!name)
            continue;
        node = fsdp_make_like(state, param, dtype, state->device,
                              fsdp_param_in_slice(param, data, dtype));
        fsdp_mark_role(state, node, FSDP_ROLE_OPTIMIZER);
        record_unit(fsdp_put(state, entry_for(state, v->slots, name), slot, node), param, recorded);
    }
    fsdp_put(state, entry_for(state, v->local_slots, flat), slot,
             make_flat(state, unit, dtype, state->device, data));
    if (!fsdp_dict_find(entry_for(state, v->local_slots, flat), FLAT_LAYOUT))
        fsdp_put(state, entry_for(state, v->local_slots, flat), FLAT_LAYOUT,
                 make_layout(state, v, unit));
    add_paddings(state, unit, dtype, data, true);
}

static void append_name(fsdp_state *state, fsdp_node *list, const char *name)
{
    if (name)
        fsdp_append(state, list, fsdp_make_string(state, name, strlen(name)));
}

fsdp_node *fsdp_add_param_group(fsdp_state *state, fsdp_node *optimizer, fsdp_param *const *params,
                                size_t count)
{
    const view *v = optimizer_of(state, optimizer, __func__);
    fsdp_node *group = fsdp_make_dict(state),
              *names = fsdp_put(state, group, "params", fsdp_make_list(state));

    if (!v || !names)
        return NULL;
    names->fixed = true;
    for (size_t i = 0; params && i < count; i++)
        append_name(state, names, name_in(state, v, params[i], __func__));
    for (const fsdp_listed *item = v->listing.items;
         !params && item < v->listing.items + v->listing.count; item++)
        if (item->param && !item->is_alias && !item->param->is_frozen)
            append_name(state, names, item->name);
    /* An empty list would be a value that a load must find. */
    if (v->groups->items.count == 0)
        put_shared(state, v->base.local, "param_groups",
                   fsdp_put(state, optimizer, "param_groups", v->groups));
    return fsdp_append(state, v->groups, group);
}
