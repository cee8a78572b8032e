/* What --json adds to the library's JSON writer, whose source is compiled into the command. */
#ifndef CLI_EMIT_H
#define CLI_EMIT_H

#include "cli.h"
#include "util/json.h"

/* The writer of the one document that a command prints. */
extern fsdp_json_writer *const json;

/* Both are null unless `known`. */
void emit_int_or_null(const char *key, bool known, int64_t value);
void emit_fingerprint(const char *key, bool known, uint64_t value);

/* None, bools, integers, finite floats, strings, and sequences of those. */
bool has_json_form(const fsdp_node *node);
void emit_node(const char *key, const fsdp_node *node);

#endif
