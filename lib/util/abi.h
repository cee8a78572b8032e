/* Taking in the growable structs of the public headers. */
#ifndef FSDP_UTIL_ABI_H
#define FSDP_UTIL_ABI_H

#include "util/error.h"

/* Copies the caller's struct, which may be NULL, older or newer, into ours. Fields that the
 * caller lacks become zero; fields that we lack must be zero. */
fsdp_status fsdp_import(void *ours, size_t our_size, const void *theirs, fsdp_error *err);

/* The same for a struct whose second field is `uint64_t flags`, of which we know `known`. */
fsdp_status fsdp_import_options(void *ours, size_t our_size, const void *theirs, uint64_t known,
                                fsdp_error *err);

#endif
