/* The error of a load whose names do not match, with the selection that would make them. */
#ifndef FSDP_STATE_LOAD_ADVICE_H
#define FSDP_STATE_LOAD_ADVICE_H

#include "tree/catalog.h"

#define FSDP_ENTRY_LOADED 1

typedef struct fsdp_mismatch {
    const fsdp_catalog *stored;
    const char *what;                   /* `stored` is */
    const fsdp_open_options *selection; /* NULL if the call takes none */
    const char *used;                   /* by stored entry: that bit, if a rank loads it */
    fsdp_buf missing, unexpected;       /* names, each with its NUL */
} fsdp_mismatch;

/* FSDP_ERR_MISMATCH, unless both lists are empty. */
fsdp_status fsdp_explain_mismatch(const fsdp_mismatch *mismatch, fsdp_error *err);

#endif
