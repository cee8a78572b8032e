#include "core/names.h"

#include <string.h>

static bool is_wrapper(const char *part, size_t size)
{
    static const char *const wrappers[] = {"_fsdp_wrapped_module", "_fpw_module",
                                           "_checkpoint_wrapped_module", "_orig_mod"};

    for (size_t i = 0; i < FSDP_COUNT_OF(wrappers); i++)
        if (strlen(wrappers[i]) == size && memcmp(wrappers[i], part, size) == 0)
            return true;
    return false;
}

void fsdp_append_clean_name(fsdp_buf *out, const char *name)
{
    while (*name) {
        size_t size = strcspn(name, ".");

        if (!is_wrapper(name, size)) {
            fsdp_buf_text(out, out->size > 0 ? "." : "");
            fsdp_buf_add(out, name, size);
        }
        name += size + (name[size] == '.');
    }
}
