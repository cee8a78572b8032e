/* Recognising an optimizer's state dict in a tree, and the model that it belongs to. */
#ifndef FSDP_TREE_OPTIMIZER_H
#define FSDP_TREE_OPTIMIZER_H

#include "tree/catalog.h"

/* Whether it is a dict as torch.optim makes them. */
bool fsdp_node_is_optimizer(const fsdp_node *node);

/* Whether an indexed catalog has an optimizer's state, in any form: a run can resume from it. */
bool fsdp_catalog_has_optimizer(const fsdp_catalog *catalog);

/* Finds what the catalog's names have before the optimizer's names for its parameters, such as
 * "model.", and returns its size: 0 if there is no such model. No NUL follows the prefix. */
size_t fsdp_find_model(const char **prefix, const fsdp_catalog *catalog,
                       const fsdp_node *optimizer);

#endif
