#include "util/abi.h"

#include <string.h>

/* No public struct comes near this, so a larger `size` was never set. */
#define MAX_STRUCT_SIZE 4096

const char *fsdp_version(void)
{
    return FSDP_VERSION;
}

fsdp_status fsdp_import(void *ours, size_t our_size, const void *theirs, fsdp_error *err)
{
    const unsigned char *bytes = theirs;
    size_t size;

    memset(ours, 0, our_size);
    if (!theirs)
        return FSDP_OK;
    memcpy(&size, theirs, sizeof size);
    if (size < sizeof size || size > MAX_STRUCT_SIZE || size % sizeof size != 0)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                         "a struct's size field is %zu; set it to the sizeof the struct", size);
    for (size_t i = our_size; i < size; i++)
        if (bytes[i] != 0)
            return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                             "an option is set that fsdp-ckpt " FSDP_VERSION " does not know");
    memcpy(ours, theirs, size < our_size ? size : our_size);
    return FSDP_OK;
}

fsdp_status fsdp_import_options(void *ours, size_t our_size, const void *theirs, uint64_t known,
                                fsdp_error *err)
{
    fsdp_status st = fsdp_import(ours, our_size, theirs, err);
    uint64_t flags;

    memcpy(&flags, (const char *)ours + sizeof(size_t), sizeof flags);
    if (st == FSDP_OK && (flags & ~known))
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "flags 0x%" PRIx64 " are unknown to fsdp-ckpt " FSDP_VERSION,
                         flags & ~known);
    return st;
}
