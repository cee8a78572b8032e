#include "util/arena.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MIN_BLOCK ((size_t)4096)
#define MAX_BLOCK ((size_t)1 << 20)

struct fsdp_arena_block {
    struct fsdp_arena_block *previous;
    char data[];
};

static char *add_block(fsdp_arena *arena, size_t size)
{
    struct fsdp_arena_block *block = calloc(1, sizeof *block + size);

    if (!block)
        return NULL;
    block->previous = arena->blocks;
    arena->blocks = block;
    arena->total += size;
    return block->data;
}

void *fsdp_arena_alloc(fsdp_arena *arena, size_t count, size_t size)
{
    size_t bytes;

    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2)
        return NULL;
    bytes = bytes == 0 ? 8 : (bytes + 7) / 8 * 8;
    if (bytes > arena->left) {
        size_t block = arena->total < MAX_BLOCK ? arena->total + MIN_BLOCK : MAX_BLOCK;

        if (bytes > block / 4)
            return add_block(arena, bytes);
        arena->next = add_block(arena, block);
        arena->left = arena->next ? block : 0;
        if (!arena->next)
            return NULL;
    }
    arena->next += bytes;
    arena->left -= bytes;
    return arena->next - bytes;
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
