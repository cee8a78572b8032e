#include "tree/quantized.h"

#include "tensor/dtype.h"

#include <stdlib.h>
#include <string.h>

static const char *last_part(const char *name)
{
    const char *dot = strrchr(name, '.');

    return dot ? dot + 1 : name;
}

bool fsdp_is_step_counter(const fsdp_entry *entry)
{
    static const char *const endings[] = {"step", "steps", "count", "counter", "n_averaged"};
    const fsdp_tensor *tensor = fsdp_entry_tensor(entry);

    for (size_t i = 0; tensor && tensor->info.elements == 1 && i < FSDP_COUNT_OF(endings); i++)
        if (fsdp_ends_with(entry->leaf.name, endings[i]))
            return true;
    return false;
}

/* By the words of FP8 checkpoints, GPTQ, AWQ, bitsandbytes and torchao. */
static bool is_named_as_scale(const char *name)
{
    static const char *const words[] = {"scale", "absmax", "amax", "quant", "qmap",
                                        "zero",  "offset", "scb",  "nf4"};

    for (size_t i = 0; i < FSDP_COUNT_OF(words); i++)
        if (strcasestr(last_part(name), words[i]))
            return true;
    return false;
}

static bool can_hold_codes(const fsdp_tensor *tensor)
{
    fsdp_dtype dtype = tensor ? tensor->info.dtype : FSDP_DTYPE_INVALID;

    return dtype == FSDP_INT32 || dtype == FSDP_UINT32 ||
           (dtype != FSDP_BOOL && fsdp_dtype_size(dtype) == 1);
}

/* The first place in `by_name` at or after the name's first `size` bytes and then `suffix`. */
static size_t seek(const fsdp_catalog *catalog, fsdp_buf *key, const char *name, size_t size,
                   const char *suffix)
{
    key->size = 0;
    fsdp_buf_add(key, name, size);
    fsdp_buf_text(key, suffix);
    fsdp_buf_string(key);
    return key->failed ? 0
                       : fsdp_catalog_seek(catalog,
                                           &(fsdp_leaf){.name = key->data, .name_size = key->size});
}

/* `codes` counts, for each place in `by_name`, the tensors before it that can hold codes. */
static bool is_quantized(const fsdp_catalog *catalog, const size_t *codes, fsdp_buf *key,
                         const fsdp_entry *entry)
{
    const char *name = entry->leaf.name;
    size_t size = strlen(name), parent = (size_t)(last_part(name) - name);

    if (can_hold_codes(fsdp_entry_tensor(entry)))
        return true;
    /* bitsandbytes packs into any dtype, and has its state under the weight's name. */
    if (seek(catalog, key, name, size, ".quant_state") !=
        seek(catalog, key, name, size, ".quant_state/"))
        return true;
    /* The Python package stores a tensor subclass as its inner tensors, beside its shape. */
    for (const char *dot = name; (dot = strchr(dot, '.')); dot++)
        if (seek(catalog, key, name, (size_t)(dot - name), ".__shape__") !=
            seek(catalog, key, name, (size_t)(dot - name), ".__shape__/"))
            return true;
    if (!is_named_as_scale(name))
        return false;
    if (parent == 0)
        return codes[catalog->entry_count] > 0;
    /* From the parent's own name to the last under it: "/" follows "." in ASCII. */
    return codes[seek(catalog, key, name, parent - 1, "")] !=
           codes[seek(catalog, key, name, parent - 1, "/")];
}

fsdp_status fsdp_find_quantized(bool *found, const fsdp_catalog *catalog, fsdp_error *err)
{
    size_t *codes = calloc(catalog->entry_count + 1, sizeof *codes);
    fsdp_buf key = {0};
    fsdp_status st;

    if (!codes)
        return fsdp_fail_memory(err);
    for (size_t i = 0; i < catalog->entry_count; i++)
        codes[i + 1] = codes[i] + can_hold_codes(fsdp_entry_tensor(catalog->by_name[i]));
    for (size_t i = 0; i < catalog->entry_count; i++) {
        const fsdp_tensor *tensor = fsdp_entry_tensor(&catalog->entries[i]);

        if (tensor && fsdp_dtype_is_float(tensor->info.dtype))
            found[tensor->id] |= is_quantized(catalog, codes, &key, &catalog->entries[i]);
    }
    st = fsdp_buf_check(&key, err);
    fsdp_buf_free(&key);
    free(codes);
    return st;
}
