/* Numbers distinct byte strings 0, 1, 2... in order of first sight. Start from {0}. */
#ifndef FSDP_TREE_INTERN_H
#define FSDP_TREE_INTERN_H

#include "tree/node.h"

typedef struct fsdp_interner {
    fsdp_arena arena;
    fsdp_node *dict;
    size_t count;
} fsdp_interner;

/* The string is new if *number equals the count before the call. */
fsdp_status fsdp_intern(size_t *number, fsdp_interner *interner, const void *data, size_t size,
                        fsdp_error *err);
bool fsdp_interned(size_t *number, const fsdp_interner *interner, const void *data, size_t size);
const char *fsdp_interned_text(const fsdp_interner *interner, size_t number);
void fsdp_interner_free(fsdp_interner *interner);

#endif
