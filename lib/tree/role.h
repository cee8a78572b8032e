/* Telling an entry's role, such as buffer or RNG state, from its name and form, where the trainer
 * has not said. */
#ifndef FSDP_TREE_ROLE_H
#define FSDP_TREE_ROLE_H

#include "tree/node.h"

/* The role of a leaf, or the strictest one in a subtree. `name` is its dotted name. */
fsdp_role fsdp_guess_role(const char *name, const fsdp_node *node);

/* NumPy's RNG states have several leaves, which belong together. Gives the role to the copies of
 * all. */
void fsdp_mark_numpy_rngs(fsdp_node *root);

/* Whether to pick one rank's copy would lose what training made. */
static inline bool fsdp_role_needs_all_copies(fsdp_role role)
{
    return role <= FSDP_ROLE_OPTIMIZER;
}

/* Whether one rank's copy is of no use to another. */
static inline bool fsdp_role_stays_with_rank(fsdp_role role)
{
    return role >= FSDP_ROLE_RNG;
}

#endif
