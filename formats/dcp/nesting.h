/* Putting DCP's flattened items back into a tree, by the paths in its `planner_data`. */
#ifndef FSDP_FORMATS_DCP_NESTING_H
#define FSDP_FORMATS_DCP_NESTING_H

#include "formats/common/pickle/match.h"
#include "tree/node.h"

/* How many keys lead to the item: its path's, if that spells its name, else 1, the name itself. */
size_t fsdp_dcp_depth(const fsdp_py *name, const fsdp_py *path);

/* Containers that this makes are dicts, and are `marked`. */
fsdp_status fsdp_dcp_nest(fsdp_node *root, fsdp_arena *arena, const fsdp_py *name,
                          const fsdp_py *path, fsdp_node *item, fsdp_error *err);

/* Turns those of them whose keys are 0, 1, 2... into lists. DCP drops empty dicts, so a list can
 * have holes; that one stays a dict, which keeps the names. */
fsdp_status fsdp_dcp_restore_lists(fsdp_node *node, fsdp_arena *arena, fsdp_error *err);

#endif
