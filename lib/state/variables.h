/* Value nodes that are bound to the trainer's variables, alone or inside a list or tuple. */
#ifndef FSDP_STATE_VARIABLES_H
#define FSDP_STATE_VARIABLES_H

#include "tree/node.h"

/* Brings a leaf up to date with its variables. */
void fsdp_value_refresh(fsdp_node *leaf);

/* Whether the leaf can take the value: a variable takes only what it can hold, and a `fixed` node
 * only what it has already. */
bool fsdp_value_fits(const fsdp_node *leaf, const fsdp_node *value);

/* The value fits, and lives as long as the leaf. */
void fsdp_value_assign(fsdp_node *leaf, const fsdp_node *value);

#endif
