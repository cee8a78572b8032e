#include "formats/hdf5/tree.h"

#include "formats/hdf5/print.h"
#include "tree/holders.h"
#include "tree/json.h"
#include "util/crc.h"

#include <math.h>
#include <string.h>

/* Longer strings and bytes go into the heap. */
#define MAX_INLINE_SIZE 4096

typedef struct {
    fsdp_buf *out;
    fsdp_interner holders;
} printer;

static void print_node(printer *p, fsdp_buf *heap, const fsdp_node *node);

/* Opens an object with this one key. */
static fsdp_buf *tag(fsdp_buf *out, const char *key)
{
    fsdp_print_raw(out, "{");
    return fsdp_print_key(out, key);
}

/* `heap` is NULL within a key, so that the tree's shape never depends on a shard. */
static void print_payload(fsdp_buf *out, fsdp_buf *heap, const fsdp_node *node)
{
    if (!heap) {
        fsdp_print_hex(out, node->text.data, node->text.size);
        return;
    }
    fsdp_print_raw(out, "[0");
    fsdp_print_size(out, heap->size);
    fsdp_print_size(out, node->text.size);
    fsdp_print_hex64(out, fsdp_crc64(0, node->text.data, node->text.size));
    fsdp_buf_text(out, "]");
    fsdp_buf_add(heap, node->text.data, node->text.size);
}

static void print_items(printer *p, fsdp_buf *heap, const fsdp_node *node)
{
    fsdp_buf *out = p->out;

    fsdp_print_raw(out, "[");
    for (size_t i = 0; i < node->items.count; i++) {
        if (node->items.keys) {
            fsdp_print_raw(out, "[");
            print_node(p, NULL, node->items.keys[i]);
        }
        print_node(p, heap, node->items.values[i]);
        if (node->items.keys)
            fsdp_buf_text(out, "]");
    }
    fsdp_buf_text(out, "]");
}

static fsdp_buf *heap_if_long(fsdp_buf *heap, const fsdp_node *node)
{
    return node->text.size > MAX_INLINE_SIZE ? heap : NULL;
}

/* False if plain JSON cannot say it exactly. */
static bool print_plain(printer *p, fsdp_buf *heap, const fsdp_node *node)
{
    fsdp_buf *out = p->out;

    if (node->type == FSDP_NODE_NONE)
        fsdp_print_raw(out, "null");
    else if (node->type == FSDP_NODE_BOOL)
        fsdp_print_raw(out, node->integer ? "true" : "false");
    else if (node->type == FSDP_NODE_INT && !node->big)
        fsdp_print_integer(out, node->integer);
    else if (node->type == FSDP_NODE_FLOAT && isfinite(node->real))
        fsdp_print_real(out, node->real);
    else if (node->type == FSDP_NODE_STRING && !heap_if_long(heap, node) &&
             fsdp_json_is_text(node->text.data, node->text.size))
        fsdp_print_text(out, node->text.data, node->text.size);
    else if (node->type == FSDP_NODE_LIST)
        print_items(p, heap, node);
    else
        return false;
    return true;
}

/* In full the first time, and then by number. */
static void print_holders(printer *p, const fsdp_holders *holders)
{
    size_t known = p->holders.count, number = 0;

    p->out->failed |= fsdp_holders_intern(&number, &p->holders, holders, NULL) != FSDP_OK;
    if (number < known) {
        fsdp_print_size(p->out, number);
        return;
    }
    fsdp_print_raw(p->out, "[");
    fsdp_print_size(p->out, holders->world_size);
    for (const fsdp_rank_range *at = holders->ranges; at < holders->ranges + holders->count; at++)
        fsdp_print_dims(p->out, 3, (uint64_t[]){at->first, at->count, at->held});
    fsdp_buf_text(p->out, "]");
}

/* A per-rank node states its own. */
static const fsdp_holders *holders_of_item(const fsdp_node *dict, size_t index)
{
    const fsdp_node *item = dict->items.values[index];

    return item->type == FSDP_NODE_PER_RANK ? NULL : item->holders;
}

static void print_holders_of_items(printer *p, const fsdp_node *dict)
{
    bool has_any = false;

    for (size_t i = 0; i < dict->items.count; i++)
        has_any |= holders_of_item(dict, i) != NULL;
    if (!has_any)
        return;
    fsdp_print_raw(fsdp_print_key(p->out, "holders"), "[");
    for (size_t i = 0; i < dict->items.count; i++) {
        if (holders_of_item(dict, i))
            print_holders(p, holders_of_item(dict, i));
        else
            fsdp_print_raw(p->out, "null");
    }
    fsdp_buf_text(p->out, "]");
}

static void print_node(printer *p, fsdp_buf *heap, const fsdp_node *node)
{
    fsdp_buf *out = p->out;
    const char *class_name;

    if (print_plain(p, heap, node))
        return;
    switch (node->type) {
    case FSDP_NODE_INT:
        fsdp_print_string(tag(out, "int"), node->text.data);
        break;
    case FSDP_NODE_FLOAT:
        fsdp_print_hex64(tag(out, "float"), (uint64_t)node->integer);
        break;
    case FSDP_NODE_STRING:
        print_payload(tag(out, "str"), heap_if_long(heap, node), node);
        break;
    case FSDP_NODE_BYTES:
        print_payload(tag(out, "bytes"), heap_if_long(heap, node), node);
        break;
    case FSDP_NODE_OBJECT:
        class_name = node->text.class_name;
        print_payload(tag(out, "object"), heap, node);
        fsdp_print_string(fsdp_print_key(out, "class"),
                          fsdp_json_is_text(class_name, strlen(class_name)) ? class_name : "?");
        break;
    case FSDP_NODE_TENSOR:
        fsdp_print_size(tag(out, "tensor"), node->tensor->id);
        break;
    case FSDP_NODE_DICT:
        tag(out, "dict");
        print_items(p, heap, node);
        print_holders_of_items(p, node);
        break;
    case FSDP_NODE_TUPLE:
        tag(out, "tuple");
        print_items(p, heap, node);
        break;
    case FSDP_NODE_PER_RANK:
        tag(out, "per_rank");
        print_items(p, heap, node);
        if (node->holders) {
            fsdp_print_string(fsdp_print_key(out, "role"), fsdp_role_name(node->holders->role));
            fsdp_print_key(out, "holders");
            print_holders(p, node->holders);
        }
        break;
    default:
        out->failed = true; /* an unreadable node is never handed to a writer */
    }
    fsdp_buf_text(out, "}");
}

void fsdp_h5_tree_print(fsdp_buf *out, fsdp_buf *heap, const fsdp_node *node)
{
    printer p = {.out = out};

    print_node(&p, heap, node);
    fsdp_interner_free(&p.holders);
}

typedef struct {
    const fsdp_h5_tree_reader *from;
    uint64_t heap_left; /* no more is read than the heap holds, whatever the references say */
    int depth;
    bool in_per_rank;
    fsdp_buf bytes, word;
    fsdp_buf holders; /* of pointers: those so far */
} decoder;

static fsdp_status decode(fsdp_node **out, decoder *d, const fsdp_token *json, fsdp_error *err);

static fsdp_status malformed(const char *what, fsdp_error *err)
{
    return fsdp_damaged(err, "the tree has a malformed %s", what);
}

static fsdp_status decode_text(fsdp_node **out, decoder *d, fsdp_node_type type,
                               const fsdp_token *payload, const char *class_name, fsdp_error *err)
{
    fsdp_arena *arena = d->from->arena;
    fsdp_h5_heap_place place;
    fsdp_error cause;

    d->bytes.size = 0;
    if (fsdp_token_is(payload, FSDP_TOKEN_STRING)) {
        if (!fsdp_token_hex(&d->bytes, payload))
            return malformed("hex string", err);
    } else {
        if (!fsdp_token_size(&place.shard, fsdp_token_item(payload, 0)) ||
            !fsdp_token_size(&place.offset, fsdp_token_item(payload, 1)) ||
            !fsdp_token_size(&place.size, fsdp_token_item(payload, 2)) ||
            !fsdp_token_hex64(&place.crc, fsdp_token_item(payload, 3)) || place.size > d->heap_left)
            return malformed("reference to a stored value", err);
        d->heap_left -= place.size;
        if (d->from->read_heap(&d->bytes, d->from->context, &place, &cause) != FSDP_OK)
            return fsdp_node_unreadable(out, arena, &cause, err);
    }
    if (d->bytes.failed || d->word.failed)
        return fsdp_fail_memory(err);
    if (type == FSDP_NODE_OBJECT)
        return fsdp_node_made(
            out, fsdp_node_new_object(arena, class_name, d->bytes.data, d->bytes.size), err);
    return fsdp_node_made(out, fsdp_node_new_text(arena, type, d->bytes.data, d->bytes.size), err);
}

static fsdp_status decode_item(fsdp_node *container, decoder *d, const fsdp_token *item,
                               fsdp_error *err)
{
    fsdp_node *key = NULL, *value = NULL;
    fsdp_status st = FSDP_OK;

    if (container->type == FSDP_NODE_DICT) {
        st = decode(&key, d, fsdp_token_item(item, 0), err);
        if (st == FSDP_OK && (!fsdp_node_can_be_key(key) || fsdp_dict_get(container, key)))
            st = malformed("or repeated key", err);
        item = fsdp_token_item(item, 1);
    }
    if (st == FSDP_OK)
        st = decode(&value, d, item, err);
    if (st == FSDP_OK && !fsdp_node_add(d->from->arena, container, key, value))
        st = fsdp_fail_memory(err);
    return st;
}

static fsdp_status decode_items(fsdp_node **out, decoder *d, fsdp_node_type type,
                                const fsdp_token *items, fsdp_error *err)
{
    bool was_in_per_rank = d->in_per_rank;
    fsdp_status st;

    if (items->type != FSDP_TOKEN_ARRAY || (type == FSDP_NODE_PER_RANK && was_in_per_rank))
        return malformed("container", err);
    if (d->depth == FSDP_MAX_DEPTH)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "the tree is over %d levels deep",
                         FSDP_MAX_DEPTH);
    st = fsdp_node_made(out, fsdp_node_new(d->from->arena, type), err);
    d->depth++;
    d->in_per_rank |= type == FSDP_NODE_PER_RANK;
    for (const fsdp_token *at = items + 1; st == FSDP_OK && at < fsdp_token_next(items);
         at = fsdp_token_next(at))
        st = decode_item(*out, d, at, err);
    d->depth--;
    d->in_per_rank = was_in_per_rank;
    return st;
}

static fsdp_status decode_ranges(fsdp_holders **out, decoder *d, const fsdp_token *json,
                                 fsdp_error *err)
{
    const fsdp_token *at = fsdp_token_item(json, 0);
    uint64_t world_size, next = 0, range[FSDP_MAX_DIMS];
    size_t count;

    if (!fsdp_token_size(&world_size, at) || world_size > FSDP_MAX_FILES)
        return malformed("list of holders", err);
    while ((at = fsdp_token_next(at)) < fsdp_token_next(json)) {
        if (!fsdp_token_dims(range, &count, at) || count != 3 || range[0] < next || range[1] == 0 ||
            !fsdp_within(range[0], range[1], world_size) || range[2] == FSDP_HELD_ABSENT)
            return malformed("list of holders", err);
        next = range[0] + range[1];
        if (!fsdp_holders_add(out, d->from->arena, (fsdp_rank_range){range[0], range[1], range[2]}))
            return fsdp_fail_memory(err);
    }
    if (!*out)
        return malformed("list of holders", err);
    (*out)->world_size = world_size;
    fsdp_buf_add(&d->holders, out, sizeof(fsdp_holders *));
    return fsdp_buf_check(&d->holders, err);
}

static fsdp_status decode_holders(fsdp_holders **out, decoder *d, const fsdp_token *json,
                                  fsdp_error *err)
{
    uint64_t number;

    if (fsdp_token_is(json, FSDP_TOKEN_ARRAY))
        return decode_ranges(out, d, json, err);
    if (!fsdp_token_size(&number, json) || number >= d->holders.size / sizeof(fsdp_holders *))
        return malformed("reference to holders", err);
    *out = ((fsdp_holders **)d->holders.data)[number];
    return FSDP_OK;
}

static fsdp_status decode_dict(fsdp_node **out, decoder *d, const fsdp_token *json,
                               const fsdp_token *items, fsdp_error *err)
{
    const fsdp_token *all = fsdp_token_member(json, "holders"), *at = fsdp_token_item(all, 0);
    fsdp_status st = decode_items(out, d, FSDP_NODE_DICT, items, err);

    if (st == FSDP_OK && all && (!at || fsdp_token_count(all) != (*out)->items.count))
        return malformed("list of holders", err);
    for (size_t i = 0; st == FSDP_OK && all && i < (*out)->items.count;
         i++, at = fsdp_token_next(at))
        if (!fsdp_token_is(at, FSDP_TOKEN_NULL))
            st = (*out)->items.values[i]->type == FSDP_NODE_PER_RANK
                     ? malformed("list of holders", err)
                     : decode_holders(&(*out)->items.values[i]->holders, d, at, err);
    return st;
}

static fsdp_status decode_per_rank(fsdp_node **out, decoder *d, const fsdp_token *json,
                                   const fsdp_token *items, fsdp_error *err)
{
    const fsdp_token *word = fsdp_token_member(json, "role");
    fsdp_status st = decode_items(out, d, FSDP_NODE_PER_RANK, items, err);
    fsdp_role role = FSDP_ROLE_UNKNOWN;
    fsdp_holders *shared = NULL;

    if (st != FSDP_OK || !word)
        return st;
    while (!fsdp_token_says(word, fsdp_role_name(role)))
        if (++role == FSDP_ROLE_PER_RANK)
            return malformed("role", err);
    st = decode_holders(&shared, d, fsdp_token_member(json, "holders"), err);
    if (st != FSDP_OK)
        return st;
    if (!shared || shared->world_size != (*out)->items.count)
        return malformed("list of holders", err);
    (*out)->holders = fsdp_arena_copy(d->from->arena, shared, sizeof *shared);
    if (!(*out)->holders)
        return fsdp_fail_memory(err);
    (*out)->holders->role = role;
    return FSDP_OK;
}

static fsdp_status decode_tensor(fsdp_node **out, decoder *d, const fsdp_token *json,
                                 fsdp_error *err)
{
    uint64_t id;

    if (!fsdp_token_size(&id, json) || id >= d->from->tensor_count ||
        (d->from->tensors[id]->info.placement == FSDP_PER_RANK) != d->in_per_rank)
        return malformed("reference to a tensor", err);
    return fsdp_node_made(out, fsdp_node_new_tensor(d->from->arena, d->from->tensors[id]), err);
}

static fsdp_status decode_tagged(fsdp_node **out, decoder *d, const fsdp_token *json,
                                 fsdp_error *err)
{
    const char *word;
    const fsdp_token *payload;
    uint64_t bits;

    if ((payload = fsdp_token_member(json, "tensor")))
        return decode_tensor(out, d, payload, err);
    if ((payload = fsdp_token_member(json, "dict")))
        return decode_dict(out, d, json, payload, err);
    if ((payload = fsdp_token_member(json, "tuple")))
        return decode_items(out, d, FSDP_NODE_TUPLE, payload, err);
    if ((payload = fsdp_token_member(json, "per_rank")))
        return decode_per_rank(out, d, json, payload, err);
    if ((payload = fsdp_token_member(json, "str")))
        return decode_text(out, d, FSDP_NODE_STRING, payload, NULL, err);
    if ((payload = fsdp_token_member(json, "bytes")))
        return decode_text(out, d, FSDP_NODE_BYTES, payload, NULL, err);
    if ((payload = fsdp_token_member(json, "object")) &&
        (word = fsdp_token_string(&d->word, fsdp_token_member(json, "class"))))
        return decode_text(out, d, FSDP_NODE_OBJECT, payload, word, err);
    if ((word = fsdp_token_string(&d->word, fsdp_token_member(json, "int"))) &&
        fsdp_is_decimal(word))
        return fsdp_node_made(out, fsdp_node_new_decimal(d->from->arena, word), err);
    if (fsdp_token_hex64(&bits, fsdp_token_member(json, "float")))
        return fsdp_node_made(
            out, fsdp_node_new_int(d->from->arena, FSDP_NODE_FLOAT, (int64_t)bits), err);
    return d->word.failed ? fsdp_fail_memory(err) : malformed("node", err);
}

static fsdp_status decode(fsdp_node **out, decoder *d, const fsdp_token *json, fsdp_error *err)
{
    fsdp_arena *arena = d->from->arena;

    if (!json)
        return malformed("node", err);
    switch (json->type) {
    case FSDP_TOKEN_NULL:
        return fsdp_node_made(out, fsdp_node_new(arena, FSDP_NODE_NONE), err);
    case FSDP_TOKEN_BOOL:
        return fsdp_node_made(out, fsdp_node_new_int(arena, FSDP_NODE_BOOL, json->integer), err);
    case FSDP_TOKEN_INTEGER:
        return fsdp_node_made(out, fsdp_node_new_int(arena, FSDP_NODE_INT, json->integer), err);
    case FSDP_TOKEN_REAL:
        return fsdp_node_made(out, fsdp_node_new_float(arena, json->real), err);
    case FSDP_TOKEN_STRING:
        return fsdp_node_made(
            out, fsdp_node_new_text(arena, FSDP_NODE_STRING, json->text, json->size), err);
    case FSDP_TOKEN_ARRAY:
        return decode_items(out, d, FSDP_NODE_LIST, json, err);
    default:
        return decode_tagged(out, d, json, err);
    }
}

fsdp_status fsdp_h5_tree_from_json(fsdp_node **out, const fsdp_h5_tree_reader *reader,
                                   const fsdp_token *json, fsdp_error *err)
{
    decoder d = {.from = reader, .heap_left = reader->heap_size};
    fsdp_status st = decode(out, &d, json, err);

    fsdp_buf_free(&d.bytes);
    fsdp_buf_free(&d.word);
    fsdp_buf_free(&d.holders);
    if (st == FSDP_OK && (*out)->type != FSDP_NODE_DICT && !fsdp_node_is_sequence(*out))
        return malformed("root", err);
    return st;
}
