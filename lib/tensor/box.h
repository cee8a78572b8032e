/* Boxes: an offset and an extent in each dimension of a tensor. Elements count in row-major
 * order. Nothing here overflows, given boxes inside a shape that fsdp_tensor_new() accepted. */
#ifndef FSDP_TENSOR_BOX_H
#define FSDP_TENSOR_BOX_H

#include "util/bytes.h"

#define FSDP_MAX_DIMS 16

/* The most boxes that a range of consecutive elements can need. */
#define FSDP_MAX_RANGE_BOXES (2 * FSDP_MAX_DIMS - 1)

typedef struct fsdp_box {
    size_t ndim;
    uint64_t offset[FSDP_MAX_DIMS];
    uint64_t extent[FSDP_MAX_DIMS];
} fsdp_box;

/* A NULL offset is the origin. */
fsdp_box fsdp_box_make(size_t ndim, const uint64_t *offset, const uint64_t *extent);

uint64_t fsdp_box_volume(const fsdp_box *box);
bool fsdp_box_equal(const fsdp_box *a, const fsdp_box *b);

/* Whether `box`, which may hold any numbers, lies within the shape. */
bool fsdp_box_fits(const fsdp_box *box, const uint64_t *shape);

/* False if the two share no element. */
bool fsdp_box_intersect(fsdp_box *out, const fsdp_box *a, const fsdp_box *b);

/* The position in `outer` of the first element of `inner`, and of the one after its last. */
uint64_t fsdp_box_begin(const fsdp_box *outer, const fsdp_box *inner);
uint64_t fsdp_box_end(const fsdp_box *outer, const fsdp_box *inner);

/* Whether the elements of `inner` are consecutive in `outer`. */
bool fsdp_box_is_band(const fsdp_box *outer, const fsdp_box *inner);

/* Row-major strides in bytes. */
void fsdp_box_strides(uint64_t *strides, const fsdp_box *box, size_t element_size);

/* Narrows dimension `dim` to chunk `index` of `count`, by FSDP's rule: chunks have ceil(n / count)
 * slices, so late ones may have fewer or none. */
void fsdp_box_take_chunk(fsdp_box *box, size_t dim, size_t index, size_t count);

/* The tensor coordinates of element `position` of the box. */
void fsdp_box_locate(uint64_t *index, const fsdp_box *box, uint64_t position);

/* Cuts `count` consecutive elements of `box`, from `first`, into boxes, in order. `out` has room
 * for FSDP_MAX_RANGE_BOXES. Returns how many. */
size_t fsdp_box_split_range(fsdp_box *out, const fsdp_box *box, uint64_t first, uint64_t count);

/* Text for messages, by value: use it within the expression that makes it. */
typedef struct fsdp_box_text {
    char text[FSDP_MAX_DIMS * 44 + 4];
} fsdp_box_text;

fsdp_box_text fsdp_show_box(const fsdp_box *box);                /* [0:3, 4:8] */
fsdp_box_text fsdp_show_dims(size_t ndim, const uint64_t *dims); /* [11, 6] */

#endif
