#include "tree/json.h"

#include <string.h>

fsdp_status fsdp_json_parse(json_t **out, const char *text, size_t size, fsdp_error *err)
{
    json_error_t why;

    *out = json_loadb(text, size, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &why);
    if (*out)
        return FSDP_OK;
    if (json_error_code(&why) == json_error_out_of_memory)
        return fsdp_fail_memory(err);
    return fsdp_damaged(err, "bad JSON at byte %d: %s", why.position, why.text);
}

static int print_part(const char *text, size_t size, void *out)
{
    fsdp_buf_add(out, text, size);
    return 0;
}

fsdp_status fsdp_json_print(fsdp_buf *out, const json_t *json, fsdp_error *err)
{
    if (!json || json_dump_callback(json, print_part, out, JSON_COMPACT | JSON_ENCODE_ANY) != 0)
        return fsdp_fail_memory(err);
    return fsdp_buf_check(out, err);
}

bool fsdp_json_size(uint64_t *out, const json_t *json)
{
    *out = (uint64_t)json_integer_value(json);
    return json_is_integer(json) && json_integer_value(json) >= 0;
}

bool fsdp_json_dims(uint64_t *out, size_t *ndim, const json_t *json)
{
    *ndim = json_array_size(json);
    if (!json_is_array(json) || *ndim > FSDP_MAX_DIMS)
        return false;
    for (size_t d = 0; d < *ndim; d++)
        if (!fsdp_json_size(&out[d], json_array_get(json, d)))
            return false;
    return true;
}

json_t *fsdp_json_new_dims(size_t ndim, const uint64_t *dims)
{
    json_t *array = json_array();

    for (size_t d = 0; d < ndim; d++) {
        if (json_array_append_new(array, json_integer((json_int_t)dims[d])) != 0) {
            json_decref(array);
            return NULL;
        }
    }
    return array;
}

json_t *fsdp_json_set(json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

static bool is_plain(unsigned char c)
{
    return (c >= ' ') & (c <= '~') & (c != '"') & (c != '\\');
}

size_t fsdp_json_plain_size(const char *data, size_t size)
{
    enum {
        STRIDE = 32 /* a loop of fixed length becomes a few vector instructions */
    };
    size_t plain = 0;

    for (; size - plain >= STRIDE; plain += STRIDE) {
        unsigned char others = 0;

        for (size_t i = 0; i < STRIDE; i++)
            others |= !is_plain((unsigned char)data[plain + i]);
        if (others)
            break;
    }
    while (plain < size && is_plain((unsigned char)data[plain]))
        plain++;
    return plain;
}

bool fsdp_json_is_text(const char *data, size_t size)
{
    json_t *text;

    if (fsdp_json_plain_size(data, size) == size)
        return true;
    text = memchr(data, '\0', size) ? NULL : json_stringn(data, size);
    json_decref(text);
    return text != NULL;
}

fsdp_status fsdp_json_to_strings(fsdp_node **out, fsdp_arena *arena, json_t *object,
                                 fsdp_error *err)
{
    if (!json_is_object(object))
        return fsdp_damaged(err, "the metadata is not an object");
    *out = fsdp_node_new(arena, FSDP_NODE_DICT);
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const char *key = json_object_iter_key(at);
        const json_t *value = json_object_iter_value(at);

        if (!json_is_string(value))
            return fsdp_damaged(err, "metadata '%s' is not a string", key);
        if (!fsdp_node_add(arena, *out,
                           fsdp_node_new_text(arena, FSDP_NODE_STRING, key, strlen(key)),
                           fsdp_node_new_text(arena, FSDP_NODE_STRING, json_string_value(value),
                                              json_string_length(value))))
            return fsdp_fail_memory(err);
    }
    return *out ? FSDP_OK : fsdp_fail_memory(err);
}

json_t *fsdp_json_from_strings(const fsdp_node *dict)
{
    json_t *object = json_object();

    for (size_t i = 0; i < fsdp_node_count(dict); i++) {
        const fsdp_node *value = dict->items.values[i];

        object = fsdp_json_set(object, dict->items.keys[i]->text.data,
                               json_stringn(value->text.data, value->text.size));
    }
    return object;
}
