/* Showing a directory's checkpoints, for list and prune. */
#ifndef CLI_LIST_H
#define CLI_LIST_H

#include "emit.h"

#include <fsdp/retention.h>

/* Prints the members "latest" and "checkpoints". With `pruned`, each says if it was removed. */
void emit_history(const fsdp_history *history, bool pruned);

#endif
