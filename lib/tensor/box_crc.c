#include "tensor/box_crc.h"

typedef struct {
    const fsdp_box *box;
    size_t run_dim; /* the box is contiguous from this dimension on */
    size_t run_size;
    uint64_t factors[FSDP_MAX_DIMS]; /* for one step along each dimension before it */
    const char *data;
} box_walk;

/* Horner's rule along `dim`. The result stands at the end of the last run taken. */
static uint64_t walk_box(box_walk *walk, size_t dim)
{
    uint64_t crc = 0;

    if (dim == walk->run_dim) {
        walk->data += walk->run_size;
        return fsdp_crc64(0, walk->data - walk->run_size, walk->run_size);
    }
    for (uint64_t i = 0; i < walk->box->extent[dim]; i++)
        crc = fsdp_crc64_multiply(crc, walk->factors[dim]) ^ walk_box(walk, dim + 1);
    return crc;
}

uint64_t fsdp_crc64_box(const fsdp_box *whole, const fsdp_box *box, size_t element_size,
                        const void *data)
{
    box_walk walk = {.box = box, .run_dim = box->ndim, .run_size = element_size, .data = data};
    uint64_t strides[FSDP_MAX_DIMS];

    if (fsdp_box_volume(box) == 0)
        return 0;
    while (walk.run_dim > 0) {
        walk.run_size *= box->extent[--walk.run_dim];
        if (box->extent[walk.run_dim] != whole->extent[walk.run_dim])
            break;
    }
    fsdp_box_strides(strides, whole, element_size);
    for (size_t dim = 0; dim < walk.run_dim; dim++)
        walk.factors[dim] = fsdp_crc64_factor(strides[dim]);
    return fsdp_crc64_shift(walk_box(&walk, 0),
                            (fsdp_box_volume(whole) - fsdp_box_end(whole, box)) * element_size);
}
