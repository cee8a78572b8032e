/* The names of the three kinds of state dict: full, sharded and local. */
#include "util/error.h"

#include <string.h>
#include <strings.h>

const char *fsdp_kind_name(fsdp_kind kind)
{
    static const char *const names[] = {
        [FSDP_KIND_SHARDED] = "sharded", [FSDP_KIND_LOCAL] = "local", [FSDP_KIND_FULL] = "full"};

    return (unsigned)kind < FSDP_COUNT_OF(names) ? names[kind] : NULL;
}

fsdp_status fsdp_kind_parse(fsdp_kind *out, const char *text, fsdp_error *err)
{
    static const char python_prefix[] = "StateDictType.";
    const char *word = text ? text : "";

    if (strncmp(word, python_prefix, strlen(python_prefix)) == 0)
        word += strlen(python_prefix);
    for (fsdp_kind kind = FSDP_KIND_SHARDED; fsdp_kind_name(kind); kind++) {
        size_t size = strlen(fsdp_kind_name(kind));

        if (strncasecmp(word, fsdp_kind_name(kind), size) == 0 &&
            (!word[size] || strcasecmp(word + size, "_state_dict") == 0)) {
            *out = kind;
            return FSDP_OK;
        }
    }
    return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                     "'%s' is no kind of state dict; use full, sharded or local, in either case "
                     "and with or without _STATE_DICT",
                     text ? text : "");
}
