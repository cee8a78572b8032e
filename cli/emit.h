/* Printing one JSON document on stdout, as it goes. Jansson would need it all in memory, and cannot
 * print integers beyond 64 bits.
 *
 * Each function prints one item of the open container. `key` names it, and is NULL in an array, at
 * the top, or after emit_key(). */
#ifndef CLI_EMIT_H
#define CLI_EMIT_H

#include "cli.h"

/* Start from {0}. */
typedef struct {
    int depth;
    int inline_from; /* the depth from which items share a line, or 0 */
    bool is_first, has_key;
} emitter;

enum spacing {
    JSON_LINES,
    JSON_INLINE
};

/* `bracket` is one of "{[", and then of "}]". */
void emit_open(emitter *json, const char *key, char bracket, enum spacing spacing);
void emit_close(emitter *json, char bracket);

void emit_key(emitter *json, const char *key, size_t size);

PRINTF_LIKE(3, 4) void emit_raw(emitter *json, const char *key, const char *format, ...);
void emit_string(emitter *json, const char *key, const char *text); /* NULL is null */
void emit_bool(emitter *json, const char *key, bool value);
void emit_uint(emitter *json, const char *key, uint64_t value);
void emit_int_or_null(emitter *json, const char *key, bool known, int64_t value);
void emit_double(emitter *json, const char *key, double value); /* null unless finite */
void emit_dims(emitter *json, const char *key, size_t ndim, const uint64_t *dims);
void emit_fingerprint(emitter *json, const char *key, bool known, uint64_t value);

/* None, bools, integers, finite floats, strings, and sequences of those. */
bool has_json_form(const fsdp_node *node);
void emit_node(emitter *json, const char *key, const fsdp_node *node);

#endif
