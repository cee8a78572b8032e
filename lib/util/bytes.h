/* Building and taking apart byte strings. Both types remember a failure, so a run of calls needs
 * one check at its end. Numbers are little-endian. */
#ifndef FSDP_UTIL_BYTES_H
#define FSDP_UTIL_BYTES_H

#include "util/error.h"

#include <stdarg.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
               "fsdp-ckpt needs a 64-bit little-endian machine");

#define FSDP_KIB ((size_t)1 << 10)
#define FSDP_MIB ((size_t)1 << 20)
#define FSDP_GIB ((size_t)1 << 30)

static inline uint64_t fsdp_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t fsdp_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t fsdp_ceil_div(uint64_t a, uint64_t b)
{
    return a / b + (a % b != 0);
}

static inline uint64_t fsdp_round_up(uint64_t value, uint64_t step)
{
    return fsdp_ceil_div(value, step) * step;
}

/* -1, 0 or 1, for qsort(). */
static inline int fsdp_order(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

/* Whether [offset, offset + size) lies within [0, limit), without overflow. */
static inline bool fsdp_within(uint64_t offset, uint64_t size, uint64_t limit)
{
    return offset <= limit && size <= limit - offset;
}

/* A growing buffer, which also serves as a growing array. Start from {0}. */
typedef struct fsdp_buf {
    char *data;
    size_t size;
    size_t capacity;
    bool failed;
} fsdp_buf;

/* Adds `size` uninitialised bytes and returns them; NULL if memory runs out. */
void *fsdp_buf_extend(fsdp_buf *buf, size_t size);

/* Empties the buffer and extends it: scratch space. */
void *fsdp_buf_reuse(fsdp_buf *buf, size_t size);

void fsdp_buf_add(fsdp_buf *buf, const void *data, size_t size);
void fsdp_buf_text(fsdp_buf *buf, const char *text);
void fsdp_buf_uint(fsdp_buf *buf, uint64_t value, size_t width);
void fsdp_buf_u64(fsdp_buf *buf, uint64_t value);
void fsdp_buf_sized(fsdp_buf *buf, const void *data, size_t size); /* the size, then the bytes */
FSDP_PRINTF(2, 3) void fsdp_buf_printf(fsdp_buf *buf, const char *format, ...);
FSDP_PRINTF(2, 0) void fsdp_buf_vprintf(fsdp_buf *buf, const char *format, va_list args);

/* The contents as a C string, until the next change; "" after a failure. */
const char *fsdp_buf_string(fsdp_buf *buf);

static inline fsdp_status fsdp_buf_check(const fsdp_buf *buf, fsdp_error *err)
{
    return buf->failed ? fsdp_fail_memory(err) : FSDP_OK;
}

void fsdp_buf_free(fsdp_buf *buf);

/* Steps through a buffer of strings, each with its NUL, from a NULL `previous`. NULL at the end. */
const char *fsdp_next_name(const fsdp_buf *names, const char *previous);

bool fsdp_ends_with(const char *text, const char *ending);

/* A bounded reader. Past the end it fails, and gives NULL or 0. */
typedef struct fsdp_cursor {
    const char *at;
    size_t left;
    bool failed;
} fsdp_cursor;

fsdp_cursor fsdp_cursor_over(const void *data, size_t size);
const char *fsdp_take(fsdp_cursor *cursor, uint64_t size);
uint64_t fsdp_take_uint(fsdp_cursor *cursor, size_t width);
uint64_t fsdp_take_u64(fsdp_cursor *cursor);
const char *fsdp_take_sized(size_t *size, fsdp_cursor *cursor);

#endif
