/* Filling a table of functions from a library that is loaded at run time. */
#ifndef FSDP_DEVICE_SYMBOLS_H
#define FSDP_DEVICE_SYMBOLS_H

#include "util/error.h"

typedef struct fsdp_symbol {
    const char *name;
    size_t offset; /* in the table */
} fsdp_symbol;

/* Loads the library for good: vendors' libraries leave threads running. With `only_loaded` it must
 * be in the process already, as a file of that name or linked into the program. What is missing is
 * FSDP_ERR_UNSUPPORTED. */
fsdp_status fsdp_load_symbols(void *table, const char *library, bool only_loaded,
                              const fsdp_symbol *symbols, size_t count, fsdp_error *err);

#endif
