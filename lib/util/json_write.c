/* The JSON writer. It needs only bytes.c and utf8.c, so that the command can compile it in. */
#include "util/json.h"
#include "util/utf8.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
    for (size_t at = fsdp_json_plain_size(data, size), length; at < size; at += length) {
        uint32_t code;

        length = fsdp_utf8_decode(&code, data + at, size - at);
        if (length == 0 || code == 0 || fsdp_is_surrogate(code))
            return false;
    }
    return true;
}

/* Returns the size of the first character. */
static size_t add_character(fsdp_json_writer *w, const char *data, size_t size)
{
    static const char controls[] = "\b\f\n\r\t";
    const char *control = memchr(controls, *data, sizeof controls - 1);
    uint32_t code;
    size_t length = fsdp_utf8_decode(&code, data, size);

    if (length == 0)
        code = 0xdc00 + (unsigned char)*data;
    if (code == '"' || code == '\\')
        fsdp_buf_add(w->out, (char[]){'\\', *data}, 2);
    else if (w->is_pretty && !fsdp_is_printable(code))
        fsdp_buf_printf(w->out, "\\u%04" PRIx32, code);
    else if (control)
        fsdp_buf_add(w->out, (char[]){'\\', "bfnrt"[control - controls]}, 2);
    else if (code < ' ')
        fsdp_buf_printf(w->out, "\\u%04" PRIX32, code);
    else if (fsdp_is_surrogate(code))
        w->out->failed = true; /* never store what the reader would refuse */
    else
        fsdp_buf_add(w->out, data, length);
    return fsdp_max(length, 1);
}

static void add_string(fsdp_json_writer *w, const char *data, size_t size)
{
    size_t at = fsdp_json_plain_size(data, size);

    fsdp_buf_text(w->out, "\"");
    fsdp_buf_add(w->out, data, at);
    while (at < size)
        at += add_character(w, data + at, size - at);
    fsdp_buf_text(w->out, "\"");
}

static void break_line(fsdp_json_writer *w)
{
    fsdp_buf_text(w->out, "\n");
    if (w->flush)
        w->flush(w->out);
    for (int i = 0; i < w->depth; i++)
        fsdp_buf_text(w->out, "  ");
}

static void begin_item(fsdp_json_writer *w, const char *key)
{
    if (key)
        fsdp_json_put_key(w, key, strlen(key));
    if (w->has_items && !w->has_key)
        fsdp_buf_text(w->out, w->is_pretty && w->inline_depth > 0 ? ", " : ",");
    if (w->is_pretty && !w->has_key && w->depth > 0 && w->inline_depth == 0)
        break_line(w);
    w->has_items = true;
    w->has_key = false;
}

void fsdp_json_put_key(fsdp_json_writer *w, const char *key, size_t size)
{
    fsdp_json_put_text(w, NULL, key, size);
    fsdp_buf_text(w->out, w->is_pretty ? ": " : ":");
    w->has_key = true;
}

void fsdp_json_open(fsdp_json_writer *w, const char *key, char bracket)
{
    fsdp_json_put_raw(w, key, (char[]){bracket, '\0'});
    w->depth++;
    w->has_items = false;
}

void fsdp_json_open_inline(fsdp_json_writer *w, const char *key, char bracket)
{
    fsdp_json_open(w, key, bracket);
    if (w->inline_depth == 0)
        w->inline_depth = w->depth;
}

void fsdp_json_close(fsdp_json_writer *w, char bracket)
{
    w->depth--;
    if (w->is_pretty && w->has_items && w->inline_depth == 0)
        break_line(w);
    if (w->inline_depth > w->depth)
        w->inline_depth = 0;
    w->has_items = true;
    fsdp_buf_add(w->out, &bracket, 1);
    if (w->is_pretty && w->depth == 0)
        break_line(w);
}

void fsdp_json_put_raw(fsdp_json_writer *w, const char *key, const char *json)
{
    begin_item(w, key);
    fsdp_buf_text(w->out, json);
}

void fsdp_json_put_text(fsdp_json_writer *w, const char *key, const char *data, size_t size)
{
    begin_item(w, key);
    if (data)
        add_string(w, data, size);
    else
        fsdp_buf_text(w->out, "null");
}

void fsdp_json_put_string(fsdp_json_writer *w, const char *key, const char *text)
{
    fsdp_json_put_text(w, key, text, text ? strlen(text) : 0);
}

void fsdp_json_put_bool(fsdp_json_writer *w, const char *key, bool value)
{
    fsdp_json_put_raw(w, key, value ? "true" : "false");
}

void fsdp_json_put_int(fsdp_json_writer *w, const char *key, int64_t value)
{
    begin_item(w, key);
    fsdp_buf_printf(w->out, "%" PRId64, value);
}

void fsdp_json_put_size(fsdp_json_writer *w, const char *key, uint64_t value)
{
    char digits[24];

    snprintf(digits, sizeof digits, "%" PRIu64, value);
    fsdp_json_put_raw(w, key, digits);
}

void fsdp_json_put_dims(fsdp_json_writer *w, const char *key, size_t ndim, const uint64_t *dims)
{
    fsdp_json_open_inline(w, key, '[');
    for (size_t d = 0; d < ndim; d++)
        fsdp_json_put_size(w, NULL, dims[d]);
    fsdp_json_close(w, ']');
}

/* The text reads back as the same float, and never as an integer. What is stored has all 17 digits,
 * and an exponent without a plus sign or a leading zero. */
void fsdp_json_put_real(fsdp_json_writer *w, const char *key, double value)
{
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", NULL), before = uselocale(plain);
    char text[32] = "null", *exponent;

    for (int digits = w->is_pretty ? 15 : 17; isfinite(value) && digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtod(text, NULL) == value)
            break;
    }
    uselocale(before);
    if (plain)
        freelocale(plain);
    w->out->failed |= !plain;
    if (!w->is_pretty && (exponent = strchr(text, 'e')))
        sprintf(exponent, "e%ld", strtol(exponent + 1, NULL, 10));
    fsdp_json_put_raw(w, key, text);
    fsdp_buf_text(w->out, strpbrk(text, ".en") ? "" : ".0");
}

void fsdp_json_put_hex64(fsdp_json_writer *w, const char *key, uint64_t value)
{
    uint64_t big_endian = __builtin_bswap64(value);

    fsdp_json_put_hex(w, key, &big_endian, sizeof big_endian);
}

void fsdp_json_put_hex(fsdp_json_writer *w, const char *key, const void *data, size_t size)
{
    static const char digits[] = "0123456789abcdef";
    const unsigned char *bytes = data;

    fsdp_json_put_raw(w, key, "\"");
    for (size_t i = 0; i < size; i++)
        fsdp_buf_add(w->out, (char[]){digits[bytes[i] >> 4], digits[bytes[i] & 15]}, 2);
    fsdp_buf_text(w->out, "\"");
}
