/* Making DCP's .metadata: a pickle of torch's own classes, as torch 2.4 and later read it. */
#ifndef FSDP_FORMATS_DCP_DESCRIBE_H
#define FSDP_FORMATS_DCP_DESCRIBE_H

#include "formats/common/archive/pack.h"

/* The items of its three dicts, so far. Start from {0}. */
typedef struct fsdp_dcp_description {
    fsdp_buf entries, paths, storage;
    fsdp_buf listed; /* see formats/common/archive/listed.h */
} fsdp_dcp_description;

typedef struct fsdp_dcp_item {
    const fsdp_buf *name;
    const fsdp_buf *path;      /* its keys, pickled one after the other */
    const fsdp_tensor *tensor; /* NULL for a value */
    const fsdp_layout *layout;
    const fsdp_packed *places; /* one for each piece, or for the value */
} fsdp_dcp_item;

void fsdp_dcp_describe(fsdp_dcp_description *description, const fsdp_dcp_item *item,
                       const fsdp_files *files);
fsdp_status fsdp_dcp_print(fsdp_buf *out, const fsdp_dcp_description *description,
                           const fsdp_save_id *id, fsdp_error *err);
void fsdp_dcp_description_free(fsdp_dcp_description *description);

/* What fsdp_dcp_print() puts before the save id, and no other program does. */
void fsdp_dcp_print_opening(fsdp_buf *out);

#endif
