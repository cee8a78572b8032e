#include "emit.h"

#include "text.h"

#include <math.h>
#include <stdlib.h>

static void print_lines(fsdp_buf *text)
{
    fwrite(must(text->failed ? NULL : text->data), 1, text->size, stdout);
    text->size = 0;
}

fsdp_json_writer *const json =
    &(fsdp_json_writer){.out = &(fsdp_buf){0}, .is_pretty = true, .flush = print_lines};

void emit_int_or_null(const char *key, bool known, int64_t value)
{
    if (known)
        fsdp_json_put_int(json, key, value);
    else
        fsdp_json_put_raw(json, key, "null");
}

void emit_fingerprint(const char *key, bool known, uint64_t value)
{
    if (known)
        fsdp_json_put_hex64(json, key, value);
    else
        fsdp_json_put_raw(json, key, "null");
}

static bool is_sequence(const fsdp_node *node)
{
    return fsdp_node_type_of(node) == FSDP_NODE_LIST || fsdp_node_type_of(node) == FSDP_NODE_TUPLE;
}

bool has_json_form(const fsdp_node *node)
{
    double real;

    if (fsdp_node_float(&real, node))
        return isfinite(real);
    for (size_t i = 0; i < fsdp_node_count(node); i++)
        if (!has_json_form(fsdp_node_child(node, i)))
            return false;
    return fsdp_node_type_of(node) <= FSDP_NODE_STRING || is_sequence(node);
}

void emit_node(const char *key, const fsdp_node *node)
{
    size_t size;
    const char *text = fsdp_node_bytes(&size, node);
    bool flag;

    if (text) {
        fsdp_json_put_text(json, key, text, size);
    } else if (is_sequence(node)) {
        fsdp_json_open_inline(json, key, '[');
        for (size_t i = 0; i < fsdp_node_count(node); i++)
            emit_node(NULL, fsdp_node_child(node, i));
        fsdp_json_close(json, ']');
    } else if (fsdp_node_bool(&flag, node)) {
        fsdp_json_put_bool(json, key, flag);
    } else if (fsdp_node_type_of(node) == FSDP_NODE_NONE) {
        fsdp_json_put_raw(json, key, "null");
    } else {
        char *number = must(fsdp_node_repr(node));

        fsdp_json_put_raw(json, key, number);
        free(number);
    }
}
