/* What formats with JSON metadata add to Jansson. */
#ifndef FSDP_TREE_JSON_H
#define FSDP_TREE_JSON_H

#include "tree/node.h"

#include <jansson.h>

/* Bad JSON, or a repeated key, is FSDP_ERR_DAMAGED. */
fsdp_status fsdp_json_parse(json_t **out, const char *text, size_t size, fsdp_error *err);

/* Appends `json`, compactly. NULL stands for a failed allocation. */
fsdp_status fsdp_json_print(fsdp_buf *out, const json_t *json, fsdp_error *err);

/* False unless it is an integer from 0 up; or an array of at most FSDP_MAX_DIMS of those. */
bool fsdp_json_size(uint64_t *out, const json_t *json);
bool fsdp_json_dims(uint64_t *out, size_t *ndim, const json_t *json);

json_t *fsdp_json_new_dims(size_t ndim, const uint64_t *dims);

/* Sets a member, taking `value` over. On failure frees both and returns NULL, as it does if either
 * is NULL, so that a loop needs no checks. */
json_t *fsdp_json_set(json_t *object, const char *key, json_t *value);

/* How many of the first bytes are printable ASCII that a JSON string has without an escape. */
size_t fsdp_json_plain_size(const char *data, size_t size);

/* Whether Jansson takes these bytes as a key: valid UTF-8 without NUL. */
bool fsdp_json_is_text(const char *data, size_t size);

/* Between an object of strings and a dict of them. */
fsdp_status fsdp_json_to_strings(fsdp_node **out, fsdp_arena *arena, json_t *object,
                                 fsdp_error *err);
json_t *fsdp_json_from_strings(const fsdp_node *dict);

#endif
