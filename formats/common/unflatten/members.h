/* Unflattening: cutting a flat vector into the parameters that lie end to end in it, its members.
 *
 * `members` is a dict from their names to their shapes, in the vector's order. A string in place of
 * a shape takes no room. Each member starts at a multiple of `align` elements, which is at least 1.
 * What is wrong with that dict is FSDP_ERR_ARGUMENT, unless it is only over a limit. */
#ifndef FSDP_FORMATS_COMMON_UNFLATTEN_MEMBERS_H
#define FSDP_FORMATS_COMMON_UNFLATTEN_MEMBERS_H

#include "tree/node.h"

/* Where the last member ends, in elements. */
fsdp_status fsdp_members_length(uint64_t *out, const fsdp_node *members, uint64_t align,
                                fsdp_error *err);

/* Adds each member to `dict`, as a tensor with the placement of `flat` and its part of that one's
 * pieces, which need not cover it. A string is added as it is, but `marked`. The caller has checked
 * the vector's length. */
fsdp_status fsdp_unflatten(fsdp_node *dict, fsdp_arena *arena, const fsdp_tensor *flat,
                           const fsdp_node *members, uint64_t align, fsdp_error *err);

#endif
