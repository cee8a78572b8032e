#include "util/bytes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *fsdp_buf_extend(fsdp_buf *buf, size_t size)
{
    if (buf->failed || !fsdp_within(buf->size, size, SIZE_MAX / 4)) {
        buf->failed = true;
        return NULL;
    }
    /* One byte is always spare, for the NUL of fsdp_buf_string(). */
    if (buf->size + size >= buf->capacity) {
        size_t capacity = fsdp_max(buf->size + size + 1, buf->capacity + buf->capacity / 2 + 64);
        char *data = realloc(buf->data, capacity);

        if (!data) {
            buf->failed = true;
            return NULL;
        }
        buf->data = data;
        buf->capacity = capacity;
    }
    buf->size += size;
    return buf->data + buf->size - size;
}

void *fsdp_buf_reuse(fsdp_buf *buf, size_t size)
{
    buf->size = 0;
    return fsdp_buf_extend(buf, size);
}

void fsdp_buf_add(fsdp_buf *buf, const void *data, size_t size)
{
    void *room = fsdp_buf_extend(buf, size);

    if (room && size > 0)
        memcpy(room, data, size);
}

void fsdp_buf_text(fsdp_buf *buf, const char *text)
{
    fsdp_buf_add(buf, text, strlen(text));
}

void fsdp_buf_uint(fsdp_buf *buf, uint64_t value, size_t width)
{
    fsdp_buf_add(buf, &value, width);
}

void fsdp_buf_u64(fsdp_buf *buf, uint64_t value)
{
    fsdp_buf_uint(buf, value, sizeof value);
}

void fsdp_buf_sized(fsdp_buf *buf, const void *data, size_t size)
{
    fsdp_buf_u64(buf, size);
    fsdp_buf_add(buf, data, size);
}

void fsdp_buf_vprintf(fsdp_buf *buf, const char *format, va_list args)
{
    va_list again;
    char *room;
    int size;

    va_copy(again, args);
    size = vsnprintf(NULL, 0, format, args);
    room = fsdp_buf_extend(buf, size < 0 ? SIZE_MAX : (size_t)size);
    if (room)
        vsnprintf(room, (size_t)size + 1, format, again);
    va_end(again);
}

void fsdp_buf_printf(fsdp_buf *buf, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    fsdp_buf_vprintf(buf, format, args);
    va_end(args);
}

const char *fsdp_buf_string(fsdp_buf *buf)
{
    if (buf->failed || !buf->data)
        return "";
    buf->data[buf->size] = '\0';
    return buf->data;
}

void fsdp_buf_free(fsdp_buf *buf)
{
    free(buf->data);
    *buf = (fsdp_buf){0};
}

fsdp_cursor fsdp_cursor_over(const void *data, size_t size)
{
    return (fsdp_cursor){.at = data ? data : "", .left = data ? size : 0};
}

const char *fsdp_take(fsdp_cursor *cursor, uint64_t size)
{
    if (cursor->failed || size > cursor->left) {
        cursor->failed = true;
        return NULL;
    }
    cursor->at += size;
    cursor->left -= size;
    return cursor->at - size;
}

uint64_t fsdp_take_uint(fsdp_cursor *cursor, size_t width)
{
    const char *bytes = fsdp_take(cursor, width);
    uint64_t value = 0;

    if (bytes)
        memcpy(&value, bytes, width);
    return value;
}

uint64_t fsdp_take_u64(fsdp_cursor *cursor)
{
    return fsdp_take_uint(cursor, sizeof(uint64_t));
}

const char *fsdp_take_sized(size_t *size, fsdp_cursor *cursor)
{
    uint64_t claimed = fsdp_take_u64(cursor);
    const char *bytes = fsdp_take(cursor, claimed);

    *size = bytes ? claimed : 0;
    return bytes;
}

const char *fsdp_next_name(const fsdp_buf *names, const char *previous)
{
    size_t at = previous ? (size_t)(previous - names->data) + strlen(previous) + 1 : 0;

    return at < names->size ? names->data + at : NULL;
}

bool fsdp_ends_with(const char *text, const char *ending)
{
    size_t size = strlen(text), ending_size = strlen(ending);

    return size >= ending_size && strcmp(text + size - ending_size, ending) == 0;
}
