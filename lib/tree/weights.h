/* Finding the model in a training checkpoint. */
#ifndef FSDP_TREE_WEIGHTS_H
#define FSDP_TREE_WEIGHTS_H

#include "tree/report.h"

/* Narrows the catalog to the model's weights under clean names, and indexes it. Unless the user has
 * chosen the root, takes the one obvious subtree and reports which, or fails if there are several.
 */
fsdp_status fsdp_take_weights(fsdp_catalog *catalog, fsdp_report *report, fsdp_error *err);

#endif
