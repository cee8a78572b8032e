/* The layouts that a merge or a reshard writes. */
#ifndef FSDP_COPY_TARGET_LAYOUT_H
#define FSDP_COPY_TARGET_LAYOUT_H

#include "tree/catalog.h"

/* Gives a layout for each tensor, by id, with its pieces in the order of their shards. */
fsdp_status fsdp_target_layouts(const fsdp_layout ***out, fsdp_arena *arena,
                                const fsdp_catalog *catalog, size_t world_size, fsdp_error *err);

#endif
