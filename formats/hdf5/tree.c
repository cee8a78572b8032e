#include "formats/hdf5/tree.h"

#include "core/crc.h"
#include "formats/hdf5/envelope.h"

#include <math.h>
#include <string.h>

/* Longer strings and bytes go into the heap. */
#define MAX_INLINE_SIZE 4096

static const char hex_digits[] = "0123456789abcdef";

static json_t *tagged(const char *tag, json_t *payload)
{
    return fsdp_json_set(json_object(), tag, payload);
}

static json_t *hex_payload(const fsdp_node *node)
{
    fsdp_buf hex = {0};
    json_t *json;

    for (size_t i = 0; i < node->text.size; i++) {
        unsigned char byte = (unsigned char)node->text.data[i];

        fsdp_buf_add(&hex, (char[]){hex_digits[byte >> 4], hex_digits[byte & 15]}, 2);
    }
    json = hex.failed ? NULL : json_string(fsdp_buf_string(&hex));
    fsdp_buf_free(&hex);
    return json;
}

static json_t *heap_payload(const fsdp_node *node, fsdp_buf *heap)
{
    json_t *json = fsdp_json_new_dims(3, (uint64_t[]){0, heap->size, node->text.size});

    fsdp_buf_add(heap, node->text.data, node->text.size);
    return fsdp_json_append(json,
                            fsdp_json_new_hex64(fsdp_crc64(0, node->text.data, node->text.size)));
}

/* `heap` is NULL within a key, so that the tree's shape never depends on a shard. */
static json_t *text_to_json(const fsdp_node *node, fsdp_buf *heap)
{
    const char *tag = node->type == FSDP_NODE_STRING ? "str" : "bytes";

    if (heap && node->text.size > MAX_INLINE_SIZE)
        return tagged(tag, heap_payload(node, heap));
    if (node->type == FSDP_NODE_STRING && fsdp_json_is_text(node->text.data, node->text.size))
        return json_stringn_nocheck(node->text.data, node->text.size);
    return tagged(tag, hex_payload(node));
}

static json_t *items_to_json(const fsdp_node *node, fsdp_buf *heap)
{
    json_t *items = json_array();

    for (size_t i = 0; i < node->items.count; i++) {
        json_t *item = fsdp_h5_tree_to_json(node->items.values[i], heap);

        if (node->items.keys)
            item = fsdp_json_append(
                fsdp_json_append(json_array(), fsdp_h5_tree_to_json(node->items.keys[i], NULL)),
                item);
        items = fsdp_json_append(items, item);
    }
    return items;
}

json_t *fsdp_h5_tree_to_json(const fsdp_node *node, fsdp_buf *heap)
{
    const char *class_name;

    switch (node->type) {
    case FSDP_NODE_NONE:
        return json_null();
    case FSDP_NODE_BOOL:
        return json_boolean(node->integer);
    case FSDP_NODE_INT:
        return node->big ? tagged("int", json_string(node->text.data))
                         : json_integer(node->integer);
    case FSDP_NODE_FLOAT:
        return isfinite(node->real) ? json_real(node->real)
                                    : tagged("float", fsdp_json_new_hex64((uint64_t)node->integer));
    case FSDP_NODE_STRING:
    case FSDP_NODE_BYTES:
        return text_to_json(node, heap);
    case FSDP_NODE_OBJECT:
        class_name = node->text.class_name;
        return fsdp_json_set(
            tagged("object", heap ? heap_payload(node, heap) : hex_payload(node)), "class",
            json_string(fsdp_json_is_text(class_name, strlen(class_name)) ? class_name : "?"));
    case FSDP_NODE_TENSOR:
        return tagged("tensor", json_integer((json_int_t)node->tensor->id));
    case FSDP_NODE_DICT:
        return tagged("dict", items_to_json(node, heap));
    case FSDP_NODE_LIST:
        return items_to_json(node, heap);
    case FSDP_NODE_TUPLE:
        return tagged("tuple", items_to_json(node, heap));
    case FSDP_NODE_PER_RANK:
        return tagged("per_rank", items_to_json(node, heap));
    case FSDP_NODE_UNREADABLE:
        break; /* never handed to a writer */
    }
    return NULL;
}

typedef struct {
    const fsdp_h5_tree_reader *from;
    uint64_t heap_left; /* no more is read than the heap holds, whatever the references say */
    int depth;
    bool in_per_rank;
    fsdp_buf bytes;
} decoder;

static fsdp_status decode(fsdp_node **out, decoder *d, const json_t *json, fsdp_error *err);

static fsdp_status malformed(const char *what, fsdp_error *err)
{
    return fsdp_damaged(err, "the tree has a malformed %s", what);
}

static bool from_hex(fsdp_buf *out, const json_t *json)
{
    const char *text = json_string_value(json);
    size_t size = json_string_length(json);

    if (size % 2 != 0 || strspn(text, hex_digits) != size)
        return false;
    for (size_t i = 0; i < size; i += 2)
        fsdp_buf_uint(out,
                      (uint64_t)((strchr(hex_digits, text[i]) - hex_digits) * 16 +
                                 (strchr(hex_digits, text[i + 1]) - hex_digits)),
                      1);
    return true;
}

static fsdp_status decode_text(fsdp_node **out, decoder *d, fsdp_node_type type,
                               const json_t *payload, const char *class_name, fsdp_error *err)
{
    fsdp_arena *arena = d->from->arena;
    fsdp_h5_heap_place place;
    fsdp_error cause;

    d->bytes.size = 0;
    if (json_is_string(payload)) {
        if (!from_hex(&d->bytes, payload))
            return malformed("hex string", err);
    } else {
        if (!fsdp_json_size(&place.shard, json_array_get(payload, 0)) ||
            !fsdp_json_size(&place.offset, json_array_get(payload, 1)) ||
            !fsdp_json_size(&place.size, json_array_get(payload, 2)) ||
            !fsdp_json_hex64(&place.crc, json_array_get(payload, 3)) || place.size > d->heap_left)
            return malformed("reference to a stored value", err);
        d->heap_left -= place.size;
        if (d->from->read_heap(&d->bytes, d->from->context, &place, &cause) != FSDP_OK)
            return fsdp_node_unreadable(out, arena, &cause, err);
    }
    if (d->bytes.failed)
        return fsdp_fail_memory(err);
    if (type == FSDP_NODE_OBJECT)
        return fsdp_node_made(
            out, fsdp_node_new_object(arena, class_name, d->bytes.data, d->bytes.size), err);
    return fsdp_node_made(out, fsdp_node_new_text(arena, type, d->bytes.data, d->bytes.size), err);
}

static fsdp_status decode_item(fsdp_node *container, decoder *d, const json_t *item,
                               fsdp_error *err)
{
    fsdp_node *key = NULL, *value = NULL;
    fsdp_status st = FSDP_OK;

    if (container->type == FSDP_NODE_DICT) {
        st = decode(&key, d, json_array_get(item, 0), err);
        if (st == FSDP_OK && (!fsdp_node_can_be_key(key) || fsdp_dict_get(container, key)))
            st = malformed("or repeated key", err);
        item = json_array_get(item, 1);
    }
    if (st == FSDP_OK)
        st = decode(&value, d, item, err);
    if (st == FSDP_OK && !fsdp_node_add(d->from->arena, container, key, value))
        st = fsdp_fail_memory(err);
    return st;
}

static fsdp_status decode_items(fsdp_node **out, decoder *d, fsdp_node_type type,
                                const json_t *items, fsdp_error *err)
{
    bool was_in_per_rank = d->in_per_rank;
    fsdp_status st;

    if (!json_is_array(items) || (type == FSDP_NODE_PER_RANK && was_in_per_rank))
        return malformed("container", err);
    if (d->depth == FSDP_MAX_DEPTH)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "the tree is over %d levels deep",
                         FSDP_MAX_DEPTH);
    st = fsdp_node_made(out, fsdp_node_new(d->from->arena, type), err);
    d->depth++;
    d->in_per_rank |= type == FSDP_NODE_PER_RANK;
    for (size_t i = 0; st == FSDP_OK && i < json_array_size(items); i++)
        st = decode_item(*out, d, json_array_get(items, i), err);
    d->depth--;
    d->in_per_rank = was_in_per_rank;
    return st;
}

static fsdp_status decode_tensor(fsdp_node **out, decoder *d, const json_t *json, fsdp_error *err)
{
    uint64_t id;

    if (!fsdp_json_size(&id, json) || id >= d->from->tensor_count ||
        (d->from->tensors[id]->info.placement == FSDP_PER_RANK) != d->in_per_rank)
        return malformed("reference to a tensor", err);
    return fsdp_node_made(out, fsdp_node_new_tensor(d->from->arena, d->from->tensors[id]), err);
}

static fsdp_status decode_tagged(fsdp_node **out, decoder *d, const json_t *json, fsdp_error *err)
{
    const char *digits = json_string_value(json_object_get(json, "int"));
    const char *class_name = json_string_value(json_object_get(json, "class"));
    const json_t *payload;
    uint64_t bits;

    if ((payload = json_object_get(json, "tensor")))
        return decode_tensor(out, d, payload, err);
    if ((payload = json_object_get(json, "dict")))
        return decode_items(out, d, FSDP_NODE_DICT, payload, err);
    if ((payload = json_object_get(json, "tuple")))
        return decode_items(out, d, FSDP_NODE_TUPLE, payload, err);
    if ((payload = json_object_get(json, "per_rank")))
        return decode_items(out, d, FSDP_NODE_PER_RANK, payload, err);
    if ((payload = json_object_get(json, "str")))
        return decode_text(out, d, FSDP_NODE_STRING, payload, NULL, err);
    if ((payload = json_object_get(json, "bytes")))
        return decode_text(out, d, FSDP_NODE_BYTES, payload, NULL, err);
    if ((payload = json_object_get(json, "object")) && class_name)
        return decode_text(out, d, FSDP_NODE_OBJECT, payload, class_name, err);
    if (digits && fsdp_is_decimal(digits))
        return fsdp_node_made(out, fsdp_node_new_decimal(d->from->arena, digits), err);
    if (fsdp_json_hex64(&bits, json_object_get(json, "float")))
        return fsdp_node_made(
            out, fsdp_node_new_int(d->from->arena, FSDP_NODE_FLOAT, (int64_t)bits), err);
    return malformed("node", err);
}

static fsdp_status decode(fsdp_node **out, decoder *d, const json_t *json, fsdp_error *err)
{
    fsdp_arena *arena = d->from->arena;

    if (json_is_null(json))
        return fsdp_node_made(out, fsdp_node_new(arena, FSDP_NODE_NONE), err);
    if (json_is_boolean(json))
        return fsdp_node_made(out, fsdp_node_new_int(arena, FSDP_NODE_BOOL, json_is_true(json)),
                              err);
    if (json_is_integer(json))
        return fsdp_node_made(
            out, fsdp_node_new_int(arena, FSDP_NODE_INT, json_integer_value(json)), err);
    if (json_is_real(json))
        return fsdp_node_made(out, fsdp_node_new_float(arena, json_real_value(json)), err);
    if (json_is_string(json))
        return fsdp_node_made(out,
                              fsdp_node_new_text(arena, FSDP_NODE_STRING, json_string_value(json),
                                                 json_string_length(json)),
                              err);
    if (json_is_array(json))
        return decode_items(out, d, FSDP_NODE_LIST, json, err);
    return decode_tagged(out, d, json, err);
}

fsdp_status fsdp_h5_tree_from_json(fsdp_node **out, const fsdp_h5_tree_reader *reader,
                                   const json_t *json, fsdp_error *err)
{
    decoder d = {.from = reader, .heap_left = reader->heap_size};
    fsdp_status st = decode(out, &d, json, err);

    fsdp_buf_free(&d.bytes);
    if (st == FSDP_OK && (*out)->type != FSDP_NODE_DICT && !fsdp_node_is_sequence(*out))
        return malformed("root", err);
    return st;
}
