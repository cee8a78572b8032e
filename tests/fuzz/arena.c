/* Stands in for the library's arena, whose blocks would hide an overflow from the sanitizer. Here
 * each allocation is one of malloc's. */
#include "util/arena.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct fsdp_arena_block {
    struct fsdp_arena_block *previous;
    char data[];
};

void *fsdp_arena_alloc(fsdp_arena *arena, size_t count, size_t size)
{
    struct fsdp_arena_block *block;
    size_t bytes;

    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2)
        return NULL;
    block = calloc(1, sizeof *block + bytes);
    if (!block)
        return NULL;
    block->previous = arena->blocks;
    arena->blocks = block;
    return block->data;
}

void *fsdp_arena_copy(fsdp_arena *arena, const void *data, size_t size)
{
    char *copy = fsdp_arena_alloc(arena, size + 1, 1);

    if (copy && size > 0)
        memcpy(copy, data, size);
    return copy;
}

char *fsdp_arena_string(fsdp_arena *arena, const char *text)
{
    return fsdp_arena_copy(arena, text, strlen(text));
}

void fsdp_arena_free(fsdp_arena *arena)
{
    while (arena->blocks) {
        struct fsdp_arena_block *block = arena->blocks;

        arena->blocks = block->previous;
        free(block);
    }
    *arena = (fsdp_arena){0};
}
