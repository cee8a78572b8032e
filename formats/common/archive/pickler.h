/* A tree as torch.save would pickle it. Opaque objects aside, it needs only what
 * torch.load(weights_only=True) accepts. */
#ifndef FSDP_FORMATS_COMMON_ARCHIVE_PICKLER_H
#define FSDP_FORMATS_COMMON_ARCHIVE_PICKLER_H

#include "tree/intern.h"

/* Start from {0}. */
typedef struct fsdp_pickler {
    fsdp_buf out;
    fsdp_buf tensors;         /* whose bytes are the storages "0", "1"...: a tied one once */
    const char *opaque_class; /* of the first thing that weights_only may refuse, or NULL */

    fsdp_interner storages;
    unsigned protocol; /* of the last opaque object */
} fsdp_pickler;

/* Both start afresh. A per-rank entry becomes a list. */
fsdp_status fsdp_pickle_tree(fsdp_pickler *p, const fsdp_node *node, fsdp_error *err);

/* A tensor that is all of storage "0", which is not added to `tensors`. */
fsdp_status fsdp_pickle_box(fsdp_pickler *p, fsdp_dtype dtype, const fsdp_box *box,
                            fsdp_error *err);

void fsdp_pickler_free(fsdp_pickler *p);

#endif
