#include "tree/intern.h"

bool fsdp_interned(size_t *number, const fsdp_interner *interner, const void *data, size_t size)
{
    fsdp_node key = {.type = FSDP_NODE_BYTES, .text = {.data = data ? data : "", .size = size}};

    return interner->dict && fsdp_dict_position(number, interner->dict, &key);
}

fsdp_status fsdp_intern(size_t *number, fsdp_interner *interner, const void *data, size_t size,
                        fsdp_error *err)
{
    fsdp_node *key;

    if (fsdp_interned(number, interner, data, size))
        return FSDP_OK;
    if (!interner->dict)
        interner->dict = fsdp_node_new(&interner->arena, FSDP_NODE_DICT);
    key = fsdp_node_new_text(&interner->arena, FSDP_NODE_BYTES, data, size);
    if (!fsdp_node_add(&interner->arena, interner->dict, key, key))
        return fsdp_fail_memory(err);
    *number = interner->count++;
    return FSDP_OK;
}

void fsdp_interner_free(fsdp_interner *interner)
{
    fsdp_arena_free(&interner->arena);
    *interner = (fsdp_interner){0};
}

const char *fsdp_interned_text(const fsdp_interner *interner, size_t number)
{
    return interner->dict->items.keys[number]->text.data;
}
