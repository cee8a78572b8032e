/* Memory for metadata: many small allocations, freed together. Start from {0}. */
#ifndef FSDP_UTIL_ARENA_H
#define FSDP_UTIL_ARENA_H

#include <stddef.h>

typedef struct fsdp_arena {
    struct fsdp_arena_block *blocks;
    char *next;
    size_t left;
    size_t total;
} fsdp_arena;

/* Zeroed room for `count` items, aligned to 8. NULL if memory runs out or the size overflows. */
void *fsdp_arena_alloc(fsdp_arena *arena, size_t count, size_t size);

/* A copy with a NUL after it. */
void *fsdp_arena_copy(fsdp_arena *arena, const void *data, size_t size);
char *fsdp_arena_string(fsdp_arena *arena, const char *text);

void fsdp_arena_free(fsdp_arena *arena);

#endif
