#include "formats/hdf5/print.h"

#include "tree/json.h"

#include <stdio.h>
#include <string.h>

static void separate(fsdp_buf *out)
{
    if (out->size > 0 && !strchr("[{:", out->data[out->size - 1]))
        fsdp_buf_text(out, ",");
}

void fsdp_print_raw(fsdp_buf *out, const char *json)
{
    separate(out);
    fsdp_buf_text(out, json);
}

fsdp_buf *fsdp_print_key(fsdp_buf *out, const char *key)
{
    fsdp_print_string(out, key);
    fsdp_buf_text(out, ":");
    return out;
}

/* Escapes and floats are left to Jansson, which is also proof against the locale. */
static void delegate(fsdp_buf *out, json_t *scalar)
{
    separate(out);
    out->failed |= fsdp_json_print(out, scalar, NULL) != FSDP_OK;
    json_decref(scalar);
}

void fsdp_print_string(fsdp_buf *out, const char *text)
{
    fsdp_print_text(out, text, strlen(text));
}

void fsdp_print_text(fsdp_buf *out, const char *data, size_t size)
{
    if (fsdp_json_plain_size(data, size) < size) {
        delegate(out, json_stringn(data, size));
        return;
    }
    fsdp_print_raw(out, "\"");
    fsdp_buf_add(out, data, size);
    fsdp_buf_text(out, "\"");
}

void fsdp_print_integer(fsdp_buf *out, int64_t value)
{
    char digits[24];

    snprintf(digits, sizeof digits, "%" PRId64, value);
    fsdp_print_raw(out, digits);
}

void fsdp_print_size(fsdp_buf *out, uint64_t value)
{
    fsdp_print_integer(out, (int64_t)value);
}

void fsdp_print_dims(fsdp_buf *out, size_t ndim, const uint64_t *dims)
{
    fsdp_print_raw(out, "[");
    for (size_t d = 0; d < ndim; d++)
        fsdp_print_size(out, dims[d]);
    fsdp_buf_text(out, "]");
}

void fsdp_print_real(fsdp_buf *out, double finite)
{
    delegate(out, json_real(finite));
}

void fsdp_print_hex64(fsdp_buf *out, uint64_t value)
{
    uint64_t big_endian = __builtin_bswap64(value);

    fsdp_print_hex(out, &big_endian, sizeof big_endian);
}

void fsdp_print_hex(fsdp_buf *out, const void *data, size_t size)
{
    static const char digits[] = "0123456789abcdef";
    const unsigned char *bytes = data;

    fsdp_print_raw(out, "\"");
    for (size_t i = 0; i < size; i++)
        fsdp_buf_add(out, (char[]){digits[bytes[i] >> 4], digits[bytes[i] & 15]}, 2);
    fsdp_buf_text(out, "\"");
}
