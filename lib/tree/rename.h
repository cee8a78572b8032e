/* Giving a tree's entries other names. Nesting and key types stay wherever the new names allow.
 *
 * An optimizer follows its model: the keys of its `state` and the names in its `param_groups`
 * change as the parameters' own do. Two names becoming one is FSDP_ERR_ARGUMENT.
 *
 * Both replace the root, change no node of the old tree, and leave the catalog to be indexed. */
#ifndef FSDP_TREE_RENAME_H
#define FSDP_TREE_RENAME_H

#include "tree/catalog.h"

/* Drops the wrappers' parts. */
fsdp_status fsdp_clean_names(fsdp_catalog *catalog, fsdp_error *err);

/* `rules` are "OLD=NEW", NULL-terminated. A name takes the first that fits it. */
fsdp_status fsdp_rename(fsdp_catalog *catalog, const char *const *rules, fsdp_error *err);

#endif
