#include "tensor/box.h"

#include <stdio.h>

fsdp_box fsdp_box_make(size_t ndim, const uint64_t *offset, const uint64_t *extent)
{
    fsdp_box box = {.ndim = ndim};

    for (size_t d = 0; d < ndim; d++) {
        box.offset[d] = offset ? offset[d] : 0;
        box.extent[d] = extent[d];
    }
    return box;
}

uint64_t fsdp_box_volume(const fsdp_box *box)
{
    uint64_t volume = 1;

    for (size_t d = 0; d < box->ndim; d++)
        volume *= box->extent[d];
    return volume;
}

bool fsdp_box_equal(const fsdp_box *a, const fsdp_box *b)
{
    if (a->ndim != b->ndim)
        return false;
    for (size_t d = 0; d < a->ndim; d++)
        if (a->offset[d] != b->offset[d] || a->extent[d] != b->extent[d])
            return false;
    return true;
}

bool fsdp_box_fits(const fsdp_box *box, const uint64_t *shape)
{
    for (size_t d = 0; d < box->ndim; d++)
        if (!fsdp_within(box->offset[d], box->extent[d], shape[d]))
            return false;
    return true;
}

bool fsdp_box_intersect(fsdp_box *out, const fsdp_box *a, const fsdp_box *b)
{
    out->ndim = a->ndim;
    for (size_t d = 0; d < a->ndim; d++) {
        uint64_t begin = fsdp_max(a->offset[d], b->offset[d]);
        uint64_t end = fsdp_min(a->offset[d] + a->extent[d], b->offset[d] + b->extent[d]);

        if (end <= begin)
            return false;
        out->offset[d] = begin;
        out->extent[d] = end - begin;
    }
    return true;
}

uint64_t fsdp_box_begin(const fsdp_box *outer, const fsdp_box *inner)
{
    uint64_t position = 0;

    for (size_t d = 0; d < outer->ndim; d++)
        position = position * outer->extent[d] + (inner->offset[d] - outer->offset[d]);
    return position;
}

uint64_t fsdp_box_end(const fsdp_box *outer, const fsdp_box *inner)
{
    uint64_t last = 0;

    if (fsdp_box_volume(inner) == 0)
        return fsdp_box_begin(outer, inner);
    for (size_t d = 0; d < outer->ndim; d++)
        last =
            last * outer->extent[d] + (inner->offset[d] - outer->offset[d]) + inner->extent[d] - 1;
    return last + 1;
}

bool fsdp_box_is_band(const fsdp_box *outer, const fsdp_box *inner)
{
    return fsdp_box_end(outer, inner) - fsdp_box_begin(outer, inner) == fsdp_box_volume(inner);
}

void fsdp_box_strides(uint64_t *strides, const fsdp_box *box, size_t element_size)
{
    uint64_t stride = element_size;

    for (size_t d = box->ndim; d-- > 0;) {
        strides[d] = stride;
        stride *= box->extent[d];
    }
}

void fsdp_box_take_chunk(fsdp_box *box, size_t dim, size_t index, size_t count)
{
    uint64_t each = fsdp_ceil_div(box->extent[dim], count),
             begin = fsdp_min(index * each, box->extent[dim]);

    box->offset[dim] += begin;
    box->extent[dim] = fsdp_min(each, box->extent[dim] - begin);
}

void fsdp_box_locate(uint64_t *index, const fsdp_box *box, uint64_t position)
{
    for (size_t d = box->ndim; d-- > 0;) {
        index[d] = box->offset[d] + position % box->extent[d];
        position /= box->extent[d];
    }
}

size_t fsdp_box_split_range(fsdp_box *out, const fsdp_box *box, uint64_t first, uint64_t count)
{
    uint64_t strides[FSDP_MAX_DIMS];
    size_t made = 0;

    if (box->ndim == 0) {
        *out = *box;
        return count;
    }
    fsdp_box_strides(strides, box, 1);
    while (count > 0) {
        fsdp_box *part = &out[made++];
        size_t d = 0;

        /* Take as many as we can of the largest slices that start here and fit. */
        *part = *box;
        fsdp_box_locate(part->offset, box, first);
        while (d + 1 < box->ndim && (first % strides[d] != 0 || count < strides[d]))
            part->extent[d++] = 1;
        part->extent[d] =
            fsdp_min(count / strides[d], box->offset[d] + box->extent[d] - part->offset[d]);
        first += part->extent[d] * strides[d];
        count -= part->extent[d] * strides[d];
    }
    return made;
}

static fsdp_box_text show(size_t ndim, const uint64_t *values, const uint64_t *extent)
{
    fsdp_box_text out = {"["};
    char *at = out.text + 1;

    for (size_t d = 0; d < ndim; d++) {
        at += sprintf(at, "%s%" PRIu64, d > 0 ? ", " : "", values[d]);
        if (extent)
            at += sprintf(at, ":%" PRIu64, values[d] + extent[d]);
    }
    *at = ']';
    return out;
}

fsdp_box_text fsdp_show_box(const fsdp_box *box)
{
    return show(box->ndim, box->offset, box->extent);
}

fsdp_box_text fsdp_show_dims(size_t ndim, const uint64_t *dims)
{
    return show(ndim, dims, NULL);
}
