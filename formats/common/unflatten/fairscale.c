/* The metadata has `param_metadata`, a list of units. Each has its `fsdp_path`, its `params` (by
 * the key of their shard: `names`, `shapes` and this rank's `padding`), and `shared_param_info`,
 * pairs of a source and an alias. All ranks' shards of a vector have one length. */
#include "formats/common/unflatten/fairscale.h"

#include "formats/common/source/pieces.h"
#include "formats/common/unflatten/members.h"

/* Each of a unit's names repeats its path. */
#define MAX_PATH_SIZE FSDP_KIB

typedef struct {
    fsdp_arena *arena;
    fsdp_job_facts *facts;
    const uint64_t *rank;
    fsdp_node *weights, *out;
    fsdp_node by_address; /* of a shard's tensor: its parameter, if it has just one */
    fsdp_node shard_keys;
    fsdp_buf name;
} unflattener;

static fsdp_status malformed(fsdp_error *err)
{
    return fsdp_damaged(err, "its fairscale metadata is malformed");
}

static size_t length(const fsdp_node *node)
{
    return node && fsdp_node_is_sequence(node) ? node->items.count : 0;
}

static const char *string(const fsdp_node *node)
{
    return node && node->type == FSDP_NODE_STRING ? node->text.data : NULL;
}

/* Valid until the next call. */
static const char *qualify(unflattener *u, const fsdp_node *unit, const char *name)
{
    const char *path = string(fsdp_dict_find(unit, "fsdp_path"));

    u->name.size = 0;
    fsdp_buf_printf(&u->name, "%s%s%s", path ? path : "", path && *path ? "." : "", name);
    return fsdp_buf_string(&u->name);
}

static fsdp_status put(unflattener *u, fsdp_node *dict, const char *name, fsdp_node *node,
                       fsdp_error *err)
{
    if (fsdp_dict_find(dict, name))
        return fsdp_damaged(err, "its fairscale metadata has '%s' twice", name);
    if (u->name.failed || !fsdp_dict_add(u->arena, dict, name, node))
        return fsdp_fail_memory(err);
    return FSDP_OK;
}

/* The whole vector of `total` elements, with the piece that this rank has of it. */
static fsdp_status place_shard(fsdp_tensor **out, unflattener *u, const fsdp_tensor *shard,
                               uint64_t total, uint64_t padding, fsdp_error *err)
{
    uint64_t size = shard->info.elements, begin = 0;
    fsdp_status st = fsdp_tensor_new(out, u->arena, shard->info.dtype, 1, &total, err);
    fsdp_box box = {.ndim = 1};

    if (st != FSDP_OK)
        return st;
    if (padding > size || (size == 0 && total > 0))
        return malformed(err);
    /* A unit that is not sharded, such as an expert, is whole on every rank. */
    if (u->rank && size - padding != total && __builtin_mul_overflow(*u->rank, size, &begin))
        return malformed(err);
    box.offset[0] = fsdp_min(begin, total);
    box.extent[0] = fsdp_min(size, total - box.offset[0]);
    if (u->rank && box.extent[0] != size - padding)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "it has %" PRIu64 " of a vector's %" PRIu64
                         " elements, where rank %" PRIu64 " should have %" PRIu64
                         "; the number in its name may not be its rank",
                         size - padding, total, *u->rank, box.extent[0]);
    if (size > 0)
        u->facts->least_world_size =
            fsdp_max(u->facts->least_world_size, fsdp_ceil_div(total, size));
    return fsdp_piece_give(*out, u->arena, &box, fsdp_piece_of(shard, 0), err);
}

/* Fills the dict from the members' full names to their shapes, and sums their lengths. */
static fsdp_status list_members(fsdp_node *members, uint64_t *total, unflattener *u,
                                const fsdp_node *unit, const fsdp_node *record, fsdp_error *err)
{
    const fsdp_node *names = fsdp_dict_find(record, "names"),
                    *shapes = fsdp_dict_find(record, "shapes");
    fsdp_status st = length(names) == length(shapes) ? FSDP_OK : malformed(err);

    for (size_t i = 0; st == FSDP_OK && i < length(names); i++) {
        const char *name = string(names->items.values[i]);
        fsdp_node *shape = shapes->items.values[i];

        st = name && !string(shape) ? put(u, members, qualify(u, unit, name), shape, err)
                                    : malformed(err);
    }
    return st == FSDP_OK ? fsdp_members_length(total, members, 1, err) : st;
}

static fsdp_node address_of(const fsdp_tensor *tensor)
{
    return (fsdp_node){.type = FSDP_NODE_INT, .integer = (int64_t)(uintptr_t)tensor};
}

static fsdp_status add_vector(unflattener *u, const fsdp_node *unit, const char *key,
                              const fsdp_node *record, fsdp_error *err)
{
    fsdp_node *shard = fsdp_dict_find(u->weights, qualify(u, unit, key)), address;
    size_t first = u->out->items.count;
    fsdp_node members = {.type = FSDP_NODE_DICT};
    int64_t padding = -1;
    uint64_t total = 0;
    fsdp_tensor *flat = NULL;
    bool is_own = false;
    fsdp_status st;

    if (shard && shard->type == FSDP_NODE_UNREADABLE)
        return FSDP_OK;
    if (!shard || shard->type != FSDP_NODE_TENSOR || shard->tensor->info.placement == FSDP_SHARDED)
        return fsdp_damaged(err, "its fairscale metadata lists the shard '%s', which it lacks",
                            fsdp_buf_string(&u->name));
    if (!fsdp_node_int(&padding, fsdp_dict_find(record, "padding")) || padding < 0)
        return malformed(err);
    fsdp_node_bool(&is_own, fsdp_dict_find(unit, "no_broadcast_optim_state"));
    st = put(u, &u->shard_keys, fsdp_buf_string(&u->name), shard, err);
    if (st == FSDP_OK)
        st = list_members(&members, &total, u, unit, record, err);
    if (st == FSDP_OK)
        st = place_shard(&flat, u, shard->tensor, total, (uint64_t)padding, err);
    if (st == FSDP_OK) {
        is_own &= shard->tensor->info.elements - (uint64_t)padding == total;
        flat->info.placement = is_own ? FSDP_PER_RANK : FSDP_SHARDED;
        st = fsdp_unflatten(u->out, u->arena, flat, &members, 1, err);
    }
    if (st == FSDP_ERR_ARGUMENT)
        return malformed(err);
    address = address_of(shard->tensor);
    if (st == FSDP_OK && u->out->items.count == first + 1 &&
        !fsdp_dict_get(&u->by_address, &address) &&
        !fsdp_node_add(u->arena, &u->by_address, fsdp_node_copy(u->arena, &address),
                       u->out->items.values[first]))
        return fsdp_fail_memory(err);
    return st;
}

static fsdp_status add_unit(unflattener *u, const fsdp_node *unit, fsdp_error *err)
{
    const fsdp_node *params = fsdp_dict_find(unit, "params");
    fsdp_status st = FSDP_OK;

    if (!params || params->type != FSDP_NODE_DICT)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "a unit of its fairscale metadata has no 'params', as in that library's "
                         "first releases; merge it with the release that wrote it");
    for (size_t i = 0; st == FSDP_OK && i < params->items.count; i++) {
        const char *key = string(params->items.keys[i]);

        st = key ? add_vector(u, unit, key, params->items.values[i], err) : malformed(err);
    }
    return st;
}

static fsdp_status add_aliases(unflattener *u, const fsdp_node *unit, fsdp_error *err)
{
    const fsdp_node *pairs = fsdp_dict_find(unit, "shared_param_info");
    fsdp_status st = FSDP_OK;

    for (size_t i = 0; st == FSDP_OK && i < length(pairs); i++) {
        const char *source = string(fsdp_node_child(pairs->items.values[i], 0));
        const char *alias = string(fsdp_node_child(pairs->items.values[i], 1));
        fsdp_node *node = source ? fsdp_dict_find(u->out, qualify(u, unit, source)) : NULL;
        fsdp_error cause;

        if (!source || !alias)
            return malformed(err);
        if (!node) {
            fsdp_error_set(&cause, FSDP_ERR_DAMAGED,
                           "it is an alias of '%s', which the fairscale shards lack",
                           fsdp_buf_string(&u->name));
            st = fsdp_node_unreadable(&node, u->arena, &cause, err);
        }
        if (st == FSDP_OK && !fsdp_dict_find(u->out, qualify(u, unit, alias)))
            st = put(u, u->out, fsdp_buf_string(&u->name), fsdp_node_copy(u->arena, node), err);
    }
    return st;
}

/* Buffers, and second names for parameters that were not flattened. A tensor that the metadata
 * does not know could be a shard, so it must not pass for a buffer. */
static fsdp_status add_the_rest(unflattener *u, const fsdp_node *buffer_names, fsdp_error *err)
{
    for (size_t i = 0; i < length(buffer_names); i++) {
        fsdp_node *buffer = fsdp_dict_find(u->weights, string(buffer_names->items.values[i]));

        if (buffer && buffer->type == FSDP_NODE_TENSOR)
            buffer->tensor->role = FSDP_ROLE_BUFFER;
    }
    for (size_t i = 0; i < u->weights->items.count; i++) {
        fsdp_node *key = u->weights->items.keys[i], *node = u->weights->items.values[i];
        bool is_unknown = node->type == FSDP_NODE_TENSOR && node->tensor->role != FSDP_ROLE_BUFFER;
        fsdp_node address = address_of(is_unknown ? node->tensor : NULL);
        const fsdp_node *parameter = fsdp_dict_get(&u->by_address, &address);

        if (fsdp_dict_get(&u->shard_keys, key) || fsdp_dict_get(u->out, key))
            continue;
        if (parameter)
            node = fsdp_node_copy(u->arena, parameter);
        if (!fsdp_node_add(u->arena, u->out, key, node))
            return fsdp_fail_memory(err);
    }
    return FSDP_OK;
}

static fsdp_status unflatten(unflattener *u, const fsdp_node *metadata, fsdp_error *err)
{
    const fsdp_node *units = fsdp_dict_find(metadata, "param_metadata");
    fsdp_status st = fsdp_pieces_tie(u->weights, err);

    u->facts->has_shards = true;
    u->out = fsdp_node_new(u->arena, FSDP_NODE_DICT);
    u->by_address = u->shard_keys = (fsdp_node){.type = FSDP_NODE_DICT};
    if (!u->out)
        return fsdp_fail_memory(err);
    for (size_t i = 0; st == FSDP_OK && i < length(units); i++)
        st = add_unit(u, units->items.values[i], err);
    for (size_t i = 0; st == FSDP_OK && i < length(units); i++)
        st = add_aliases(u, units->items.values[i], err);
    return st == FSDP_OK ? add_the_rest(u, fsdp_dict_find(metadata, "buffer_names"), err) : st;
}

/* The child that has the metadata's first shard or, failing that, the usual name. */
static fsdp_node *find_weights(unflattener *u, const fsdp_node *dict, const fsdp_node *units)
{
    const char *key = NULL;
    fsdp_node *usual = fsdp_dict_find(dict, "weights");

    for (size_t i = 0; !key && i < length(units); i++) {
        key = string(fsdp_node_key(fsdp_dict_find(units->items.values[i], "params"), 0));
        key = key ? qualify(u, units->items.values[i], key) : NULL;
    }
    for (size_t i = 0; i < dict->items.count; i++)
        if (fsdp_dict_find(dict->items.values[i], key))
            return dict->items.values[i];
    return usual && usual->type == FSDP_NODE_DICT ? usual : NULL;
}

static fsdp_status check_paths(const fsdp_node *units, fsdp_error *err)
{
    for (size_t i = 0; i < length(units); i++) {
        const fsdp_node *path = fsdp_dict_find(units->items.values[i], "fsdp_path");

        if (string(path) && path->text.size > MAX_PATH_SIZE)
            return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                             "the path of a fairscale unit has %zu bytes; the limit is %zu",
                             path->text.size, MAX_PATH_SIZE);
    }
    return FSDP_OK;
}

static fsdp_status replace_pair(fsdp_node **dict, unflattener *u, const fsdp_node *metadata,
                                fsdp_error *err)
{
    fsdp_node *rest = fsdp_node_new(u->arena, FSDP_NODE_DICT);
    fsdp_status st = rest ? unflatten(u, metadata, err) : fsdp_fail_memory(err);

    for (size_t i = 0; st == FSDP_OK && i < (*dict)->items.count; i++) {
        fsdp_node *child = (*dict)->items.values[i];

        if (child != metadata && !fsdp_node_add(u->arena, rest, (*dict)->items.keys[i],
                                                child == u->weights ? u->out : child))
            st = fsdp_fail_memory(err);
    }
    if (st == FSDP_OK)
        *dict = (*dict)->items.count == 2 ? u->out : rest;
    return st;
}

static fsdp_status search(fsdp_node **node, unflattener *u, fsdp_error *err)
{
    size_t count = *node && (*node)->type == FSDP_NODE_DICT ? (*node)->items.count : 0;
    fsdp_status st = FSDP_OK;

    for (size_t i = 0; i < count; i++) {
        const fsdp_node *child = (*node)->items.values[i];
        const fsdp_node *units = fsdp_dict_find(child, "param_metadata");

        if (!fsdp_dict_find(fsdp_node_child(units, 0), "fsdp_path"))
            continue;
        st = check_paths(units, err);
        u->weights = st == FSDP_OK ? find_weights(u, *node, units) : NULL;
        if (u->weights && u->weights != child)
            return replace_pair(node, u, child, err);
        break;
    }
    for (size_t i = 0; st == FSDP_OK && i < count; i++)
        st = search(&(*node)->items.values[i], u, err);
    return st;
}

fsdp_status fsdp_fairscale_unflatten(fsdp_node **tree, fsdp_arena *arena, fsdp_job_facts *facts,
                                     const uint64_t *rank, fsdp_error *err)
{
    unflattener u = {.arena = arena, .facts = facts, .rank = rank};
    fsdp_status st = search(tree, &u, err);

    if (st == FSDP_OK)
        st = fsdp_buf_check(&u.name, err);
    fsdp_buf_free(&u.name);
    return st;
}
