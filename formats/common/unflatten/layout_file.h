/* The JSON file in which a user gives the names and shapes inside FSDP1's flat vectors. */
#ifndef FSDP_FORMATS_COMMON_UNFLATTEN_LAYOUT_FILE_H
#define FSDP_FORMATS_COMMON_UNFLATTEN_LAYOUT_FILE_H

#include "tree/json.h"

#define FSDP_ALIGN_KEY "align"
#define FSDP_WORLD_SIZE_KEY "world_size"

typedef struct fsdp_flat_layout {
    fsdp_node units;     /* a dict from the names of vectors to their members: see members.h */
    uint64_t align;      /* or 0 */
    uint64_t world_size; /* that aligned vectors were padded for, or 0 */

    /* Signs that a tool has reordered the keys of objects, and so lost the parameters' order. */
    bool seems_sorted;
    const char *early_bias; /* the name of one that comes before its weight, or NULL */
} fsdp_flat_layout;

/* What is wrong with its contents is FSDP_ERR_ARGUMENT. Errors name the file. */
fsdp_status fsdp_flat_layout_read(fsdp_flat_layout *out, fsdp_arena *arena, const char *path,
                                  fsdp_error *err);

#endif
