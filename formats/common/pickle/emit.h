/* Appending a pickle's opcodes, those of protocol 2. */
#ifndef FSDP_FORMATS_COMMON_PICKLE_EMIT_H
#define FSDP_FORMATS_COMMON_PICKLE_EMIT_H

#include "formats/common/pickle/opcodes.h"
#include "util/bytes.h"

void fsdp_emit_op(fsdp_buf *out, unsigned opcode);
void fsdp_emit_op_with(fsdp_buf *out, unsigned opcode, uint64_t argument, size_t width);
void fsdp_emit_int(fsdp_buf *out, int64_t value);
void fsdp_emit_text(fsdp_buf *out, const char *data, size_t size);
void fsdp_emit_string(fsdp_buf *out, const char *text);
void fsdp_emit_global(fsdp_buf *out, const char *module, const char *name);
void fsdp_emit_dims(fsdp_buf *out, size_t ndim, const uint64_t *dims); /* a tuple */

#endif
