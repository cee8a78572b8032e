#include "emit.h"

#include "text.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* A byte that is not UTF-8 becomes a lone surrogate, as in Python's file names. */
static void print_string(const char *text, size_t size)
{
    putchar('"');
    for (size_t i = 0, length; i < size; i += length) {
        uint32_t code;

        length = decode_utf8(&code, text + i, size - i);
        if (length == 0) {
            code = 0xdc00 + (unsigned char)text[i];
            length = 1;
        }
        if (code == '"' || code == '\\')
            printf("\\%c", text[i]);
        else if (!is_printable(code))
            printf("\\u%04" PRIx32, code);
        else
            fwrite(text + i, 1, length, stdout);
    }
    putchar('"');
}

static bool is_inline(const emitter *json)
{
    return json->inline_from > 0 && json->depth >= json->inline_from;
}

static void separate(emitter *json)
{
    if (json->depth > 0 && !json->has_key) {
        if (!json->is_first)
            fputs(is_inline(json) ? ", " : ",", stdout);
        if (!is_inline(json))
            printf("\n%*s", 2 * json->depth, "");
    }
    json->is_first = json->has_key = false;
}

void emit_key(emitter *json, const char *key, size_t size)
{
    separate(json);
    print_string(key, size);
    fputs(": ", stdout);
    json->has_key = true;
}

static void begin_item(emitter *json, const char *key)
{
    if (key)
        emit_key(json, key, strlen(key));
    separate(json);
}

void emit_open(emitter *json, const char *key, char bracket, enum spacing spacing)
{
    begin_item(json, key);
    putchar(bracket);
    json->depth++;
    json->is_first = true;
    if (spacing == JSON_INLINE && json->inline_from == 0)
        json->inline_from = json->depth;
}

void emit_close(emitter *json, char bracket)
{
    if (!json->is_first && !is_inline(json))
        printf("\n%*s", 2 * (json->depth - 1), "");
    if (json->inline_from == json->depth)
        json->inline_from = 0;
    json->is_first = false;
    putchar(bracket);
    if (--json->depth == 0)
        putchar('\n');
}

void emit_raw(emitter *json, const char *key, const char *format, ...)
{
    va_list args;

    begin_item(json, key);
    va_start(args, format);
    vprintf(format, args);
    va_end(args);
}

void emit_string(emitter *json, const char *key, const char *text)
{
    begin_item(json, key);
    if (text)
        print_string(text, strlen(text));
    else
        fputs("null", stdout);
}

void emit_bool(emitter *json, const char *key, bool value)
{
    emit_raw(json, key, "%s", value ? "true" : "false");
}

void emit_uint(emitter *json, const char *key, uint64_t value)
{
    emit_raw(json, key, "%" PRIu64, value);
}

void emit_int_or_null(emitter *json, const char *key, bool known, int64_t value)
{
    if (known)
        emit_raw(json, key, "%" PRId64, value);
    else
        emit_raw(json, key, "null");
}

void emit_double(emitter *json, const char *key, double value)
{
    char text[32] = "null";

    for (int digits = 15; isfinite(value) && digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtod(text, NULL) == value)
            break;
    }
    emit_raw(json, key, "%s%s", text, strpbrk(text, ".en") ? "" : ".0");
}

void emit_dims(emitter *json, const char *key, size_t ndim, const uint64_t *dims)
{
    emit_open(json, key, '[', JSON_INLINE);
    for (size_t d = 0; d < ndim; d++)
        emit_uint(json, NULL, dims[d]);
    emit_close(json, ']');
}

void emit_fingerprint(emitter *json, const char *key, bool known, uint64_t value)
{
    if (known)
        emit_raw(json, key, "\"%016" PRIx64 "\"", value);
    else
        emit_raw(json, key, "null");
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

void emit_node(emitter *json, const char *key, const fsdp_node *node)
{
    size_t size;
    const char *text = fsdp_node_bytes(&size, node);
    bool flag;

    if (text) {
        begin_item(json, key);
        print_string(text, size);
    } else if (is_sequence(node)) {
        emit_open(json, key, '[', JSON_INLINE);
        for (size_t i = 0; i < fsdp_node_count(node); i++)
            emit_node(json, NULL, fsdp_node_child(node, i));
        emit_close(json, ']');
    } else if (fsdp_node_bool(&flag, node)) {
        emit_bool(json, key, flag);
    } else if (fsdp_node_type_of(node) == FSDP_NODE_NONE) {
        emit_raw(json, key, "null");
    } else {
        char *number = must(fsdp_node_repr(node));

        emit_raw(json, key, "%s", number);
        free(number);
    }
}
