/* Listing the parameters and units under a module, and checking that none is in a forward or
 * backward pass, or summoned. */
#ifndef FSDP_MODEL_LISTING_H
#define FSDP_MODEL_LISTING_H

#include "model/model.h"

/* A name of a parameter, or of a module. */
typedef struct fsdp_listed {
    const char *name;
    fsdp_param *param;
    fsdp_module *module;
    bool is_alias; /* it was listed under an earlier name too */
} fsdp_listed;

typedef struct fsdp_listing {
    const fsdp_model *model;
    size_t count;
    const fsdp_listed *items; /* the root first, and then in the order of the description */
    size_t param_count, module_count;
    const char **param_names, **module_names; /* first names, by id */
} fsdp_listing;

/* Fails as the model's description did, if it did. */
fsdp_status fsdp_list(fsdp_listing *out, fsdp_arena *arena, fsdp_module *root, fsdp_error *err);

/* NULL for what is not under the root. */
const char *fsdp_listed_param(const fsdp_listing *listing, const fsdp_param *param);
const char *fsdp_listed_module(const fsdp_listing *listing, const fsdp_module *module);

/* FSDP_ERR_BUSY, naming the unit and its state, unless the parameter is idle and not summoned. */
fsdp_status fsdp_check_idle(const fsdp_listing *listing, const fsdp_param *param, fsdp_error *err);
fsdp_status fsdp_check_module_idle(const fsdp_listing *listing, const fsdp_module *module,
                                   fsdp_error *err);
fsdp_status fsdp_check_all_idle(const fsdp_listing *listing, fsdp_error *err);

#endif
