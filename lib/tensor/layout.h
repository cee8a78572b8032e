/* A layout lists the pieces of a tensor: a box each, and the file that holds it. Tensors of one
 * shape may share a layout. */
#ifndef FSDP_TENSOR_LAYOUT_H
#define FSDP_TENSOR_LAYOUT_H

#include "tensor/box.h"
#include "util/arena.h"

/* The most shards, or ranks, in a checkpoint. */
#define FSDP_MAX_FILES ((size_t)1 << 20)

typedef struct fsdp_layout {
    size_t ndim;
    const uint64_t *shape;
    size_t count;
    const uint64_t *records;       /* per piece: file, offset[ndim], extent[ndim] */
    const struct fsdp_span *spans; /* the search index */
} fsdp_layout;

/* Adds a record to a list from which a layout will be made. */
void fsdp_layout_add(fsdp_buf *records, size_t file, const fsdp_box *box);

static inline size_t fsdp_layout_record_size(size_t ndim)
{
    return (1 + 2 * ndim) * sizeof(uint64_t);
}

/* Copies the shape and the records, which keep their order. A piece outside the shape is
 * FSDP_ERR_DAMAGED. */
fsdp_status fsdp_layout_new(const fsdp_layout **out, fsdp_arena *arena, size_t ndim,
                            const uint64_t *shape, const fsdp_buf *records, fsdp_error *err);

/* The layout of one piece that is the whole tensor. */
fsdp_status fsdp_layout_whole(const fsdp_layout **out, fsdp_arena *arena, size_t ndim,
                              const uint64_t *shape, size_t file, fsdp_error *err);

size_t fsdp_layout_file(const fsdp_layout *layout, size_t piece);
const uint64_t *fsdp_layout_offset(const fsdp_layout *layout, size_t piece);
const uint64_t *fsdp_layout_extent(const fsdp_layout *layout, size_t piece);
fsdp_box fsdp_layout_box(const fsdp_layout *layout, size_t piece);

/* Finds the pieces that may hold any of the tensor's elements [begin, end), in logarithmic time
 * plus the time to list them. */
typedef struct fsdp_search {
    const fsdp_layout *layout;
    size_t next;
    uint64_t begin, end;
} fsdp_search;

fsdp_search fsdp_layout_search(const fsdp_layout *layout, uint64_t begin, uint64_t end);
bool fsdp_search_next(size_t *piece, fsdp_search *search);

/* FSDP_ERR_DAMAGED, naming a gap or an overlap, unless the pieces tile the shape exactly.
 * FSDP_ERR_UNSUPPORTED if they are so irregular that finding out would take long. */
fsdp_status fsdp_layout_check_tiling(const fsdp_layout *layout, fsdp_error *err);

#endif
