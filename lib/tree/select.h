/* Narrowing a catalog to a subtree, and to the names that match globs; then changing names. */
#ifndef FSDP_TREE_SELECT_H
#define FSDP_TREE_SELECT_H

#include "tree/catalog.h"

/* Whether the options leave anything out. */
bool fsdp_selects(const fsdp_open_options *options);

/* Replaces the catalog's tree with the selection, and indexes it. */
fsdp_status fsdp_select(fsdp_catalog *catalog, const fsdp_open_options *options, fsdp_error *err);

#endif
