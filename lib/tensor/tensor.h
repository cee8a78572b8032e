/* A tensor: its description, and where its pieces are. */
#ifndef FSDP_TENSOR_TENSOR_H
#define FSDP_TENSOR_TENSOR_H

#include "tensor/layout.h"

#include <fsdp/jobs.h>

typedef struct fsdp_tensor {
    fsdp_tensor_info info;
    const fsdp_layout *layout;
    fsdp_role role;    /* where the trainer or the format says */
    size_t id;         /* its place in the catalog's list */
    bool sequential;   /* its source wants each piece read from front to back, by one thread */
    bool has_replicas; /* in a plan: several ranks hold some piece of it */
    void *stored;      /* whatever else the source needs to find its bytes */
    const fsdp_stats *stats;
} fsdp_tensor;

/* Copies the shape. A dtype, dimension count or size that we cannot hold is FSDP_ERR_UNSUPPORTED.
 */
fsdp_status fsdp_tensor_new(fsdp_tensor **out, fsdp_arena *arena, fsdp_dtype dtype, size_t ndim,
                            const uint64_t *shape, fsdp_error *err);

fsdp_box fsdp_tensor_box(const fsdp_tensor *tensor);
size_t fsdp_tensor_element_size(const fsdp_tensor *tensor);
uint64_t fsdp_tensor_piece_bytes(const fsdp_tensor *tensor, const fsdp_layout *layout,
                                 size_t piece);
bool fsdp_tensor_same_shape(const fsdp_tensor *a, const fsdp_tensor *b);

/* "float32 [11, 6]" */
fsdp_box_text fsdp_show_tensor(const fsdp_tensor *tensor);

#endif
