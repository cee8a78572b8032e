#include "tree/names.h"

#include <ctype.h>
#include <fsdp/checkpoint.h>
#include <string.h>

#define NAMES_IN_A_MESSAGE 5

static const char *const wrappers[] = {"_fsdp_wrapped_module", "_fpw_module",
                                       "_checkpoint_wrapped_module", "_orig_mod",
                                       "_forward_module"};

const char *fsdp_wrapper_name(size_t index)
{
    return index < FSDP_COUNT_OF(wrappers) ? wrappers[index] : NULL;
}

static bool is_wrapper(const char *part, size_t size)
{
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

void fsdp_append_unwrapped(fsdp_buf *out, const char *name, size_t size)
{
    const char *end = name + size;

    for (const char *dot; (dot = memchr(name, '.', (size_t)(end - name))); name = dot + 1)
        if (!is_wrapper(name, (size_t)(dot - name)))
            fsdp_buf_add(out, name, (size_t)(dot + 1 - name));
    fsdp_buf_add(out, name, (size_t)(end - name));
}

bool fsdp_append_renamed(fsdp_buf *out, const char *name, size_t size, const char *rule)
{
    size_t at = strcspn(rule, "=");
    const char *replacement = rule + at + 1;
    bool ends_part = at == 0 || rule[at - 1] == '.';

    if (size < at || memcmp(name, rule, at) != 0)
        return false;
    if (!ends_part && at < size && name[at] == '.') {
        ends_part = true;
        at++;
    } else if (!ends_part && at < size && isalnum((unsigned char)rule[at - 1])) {
        return false;
    }
    fsdp_buf_text(out, replacement);
    if (ends_part && *replacement && replacement[strlen(replacement) - 1] != '.')
        fsdp_buf_text(out, ".");
    fsdp_buf_add(out, name + at, size - at);
    return true;
}

void fsdp_name_list_add(fsdp_name_list *list, const char *name)
{
    if (list->count++ < NAMES_IN_A_MESSAGE)
        fsdp_buf_printf(&list->text, "%s'%.120s'", list->count > 1 ? ", " : "", name);
}

const char *fsdp_name_list_text(fsdp_name_list *list)
{
    if (list->count > NAMES_IN_A_MESSAGE)
        fsdp_buf_printf(&list->text, " and %zu more", list->count - NAMES_IN_A_MESSAGE);
    return fsdp_buf_string(&list->text);
}
