#include "formats/common/pickle/emit.h"

#include <string.h>

void fsdp_emit_op(fsdp_buf *out, unsigned opcode)
{
    fsdp_buf_uint(out, opcode, 1);
}

void fsdp_emit_op_with(fsdp_buf *out, unsigned opcode, uint64_t argument, size_t width)
{
    fsdp_emit_op(out, opcode);
    fsdp_buf_uint(out, argument, width);
}

void fsdp_emit_int(fsdp_buf *out, int64_t value)
{
    if (value >= 0 && value <= UINT8_MAX) {
        fsdp_emit_op_with(out, OP_BININT1, (uint64_t)value, 1);
    } else if (value >= INT32_MIN && value <= INT32_MAX) {
        fsdp_emit_op_with(out, OP_BININT, (uint64_t)value, 4);
    } else {
        fsdp_emit_op_with(out, OP_LONG1, sizeof value, 1);
        fsdp_buf_u64(out, (uint64_t)value);
    }
}

void fsdp_emit_text(fsdp_buf *out, const char *data, size_t size)
{
    fsdp_emit_op_with(out, OP_BINUNICODE, size, 4);
    fsdp_buf_add(out, data, size);
}

void fsdp_emit_string(fsdp_buf *out, const char *text)
{
    fsdp_emit_text(out, text, strlen(text));
}

void fsdp_emit_global(fsdp_buf *out, const char *module, const char *name)
{
    fsdp_buf_printf(out, "%c%s\n%s\n", OP_GLOBAL, module, name);
}

void fsdp_emit_dims(fsdp_buf *out, size_t ndim, const uint64_t *dims)
{
    fsdp_emit_op(out, OP_MARK);
    for (size_t d = 0; d < ndim; d++)
        fsdp_emit_int(out, (int64_t)dims[d]);
    fsdp_emit_op(out, OP_TUPLE);
}
