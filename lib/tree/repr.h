/* Nodes as text, the way Python would write them. */
#ifndef FSDP_TREE_REPR_H
#define FSDP_TREE_REPR_H

#include "tree/node.h"

void fsdp_repr(fsdp_buf *out, const fsdp_node *node);

/* The same, cut short for a message. */
void fsdp_repr_brief(fsdp_buf *out, const fsdp_node *node);

/* What child `index` of a dict or sequence adds to a name: str() of its key or position. */
void fsdp_name_part(fsdp_buf *out, const fsdp_node *container, size_t index);

/* Turns the container's name into that child's. Returns the size to go back to afterwards. */
size_t fsdp_name_enter(fsdp_buf *name, const fsdp_node *container, size_t index, bool is_root);

#endif
