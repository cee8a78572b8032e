/* The tree as the manifest's JSON. Plain JSON serves where it is exact, and tagged objects where
 * it is not. Large values and pickles go into a shard's heap; our writer uses shard 0's. */
#ifndef FSDP_FORMATS_HDF5_TREE_H
#define FSDP_FORMATS_HDF5_TREE_H

#include "tree/json.h"

/* Tensors become their ids. */
void fsdp_h5_tree_print(fsdp_buf *out, fsdp_buf *heap, const fsdp_node *node);

typedef struct fsdp_h5_heap_place {
    uint64_t shard, offset, size, crc;
} fsdp_h5_heap_place;

typedef struct fsdp_h5_tree_reader {
    fsdp_arena *arena;
    fsdp_tensor *const *tensors;
    size_t tensor_count;
    uint64_t heap_size; /* of all shards together */

    /* Checks the place, and reads and checks its bytes. */
    fsdp_status (*read_heap)(fsdp_buf *out, void *context, const fsdp_h5_heap_place *place,
                             fsdp_error *err);
    void *context;
} fsdp_h5_tree_reader;

/* A leaf whose bytes in the heap are damaged becomes an unreadable node. */
fsdp_status fsdp_h5_tree_from_json(fsdp_node **out, const fsdp_h5_tree_reader *reader,
                                   const fsdp_json *json, fsdp_error *err);

#endif
