#include "tensor/tensor.h"

#include <stdio.h>

/* Far beyond any disk, and far enough below 2^64 that offsets can be added without a check. */
#define MAX_TENSOR_BYTES (UINT64_C(1) << 56)

fsdp_status fsdp_tensor_new(fsdp_tensor **out, fsdp_arena *arena, fsdp_dtype dtype, size_t ndim,
                            const uint64_t *shape, fsdp_error *err)
{
    uint64_t elements = 1, bound = fsdp_dtype_size(dtype);
    fsdp_tensor *tensor;

    if (bound == 0)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "its dtype is unknown");
    if (ndim > 0 && !shape)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "its shape is NULL");
    if (ndim > FSDP_MAX_DIMS)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "it has %zu dimensions; the limit is %d", ndim,
                         FSDP_MAX_DIMS);
    for (size_t d = 0; d < ndim; d++) {
        if (__builtin_mul_overflow(bound, fsdp_max(shape[d], 1), &bound) ||
            bound > MAX_TENSOR_BYTES)
            return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "shape %s is over the limit of 2^56 bytes",
                             fsdp_show_dims(ndim, shape).text);
        elements *= shape[d];
    }
    tensor = fsdp_arena_alloc(arena, 1, sizeof *tensor);
    if (!tensor)
        return fsdp_fail_memory(err);
    tensor->info = (fsdp_tensor_info){.dtype = dtype,
                                      .placement = FSDP_UNRECORDED,
                                      .ndim = ndim,
                                      .shape = fsdp_arena_copy(arena, shape, ndim * sizeof *shape),
                                      .elements = elements,
                                      .bytes = elements * fsdp_dtype_size(dtype),
                                      .name = ""};
    *out = tensor;
    return tensor->info.shape ? FSDP_OK : fsdp_fail_memory(err);
}

fsdp_box fsdp_tensor_box(const fsdp_tensor *tensor)
{
    return fsdp_box_make(tensor->info.ndim, NULL, tensor->info.shape);
}

size_t fsdp_tensor_element_size(const fsdp_tensor *tensor)
{
    return fsdp_dtype_size(tensor->info.dtype);
}

uint64_t fsdp_tensor_piece_bytes(const fsdp_tensor *tensor, const fsdp_layout *layout, size_t piece)
{
    const uint64_t *extent = fsdp_layout_extent(layout, piece);
    uint64_t bytes = fsdp_tensor_element_size(tensor);

    for (size_t d = 0; d < layout->ndim; d++)
        bytes *= extent[d];
    return bytes;
}

bool fsdp_tensor_same_shape(const fsdp_tensor *a, const fsdp_tensor *b)
{
    fsdp_box box_a = fsdp_tensor_box(a), box_b = fsdp_tensor_box(b);

    return fsdp_box_equal(&box_a, &box_b);
}

fsdp_box_text fsdp_show_tensor(const fsdp_tensor *tensor)
{
    fsdp_box_text out;

    snprintf(out.text, sizeof out.text, "%s %.400s", fsdp_dtype_name(tensor->info.dtype),
             fsdp_show_dims(tensor->info.ndim, tensor->info.shape).text);
    return out;
}
