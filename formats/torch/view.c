#include "formats/torch/view.h"

#include "core/crc.h"
#include "core/dtype.h"
#include "core/gather.h"

bool fsdp_view_is_row_major(const fsdp_view *view)
{
    fsdp_box whole = fsdp_box_make(view->ndim, NULL, view->shape);
    uint64_t dense[FSDP_MAX_DIMS];

    fsdp_box_strides(dense, &whole, fsdp_dtype_size(view->dtype));
    for (size_t d = 0; d < view->ndim; d++)
        if (view->shape[d] > 1 && view->strides[d] != dense[d])
            return false;
    return true;
}

bool fsdp_view_is_entry(const fsdp_view *view)
{
    fsdp_box whole = fsdp_box_make(view->ndim, NULL, view->shape);

    return fsdp_view_is_row_major(view) && !view->conjugated && !view->negated &&
           fsdp_box_volume(&whole) * fsdp_dtype_size(view->dtype) == view->entry.size;
}

static fsdp_status read_range(void *range, uint64_t offset, size_t size, void *data,
                              fsdp_error *err)
{
    return fsdp_range_read(range, offset, size, data, err);
}

static fsdp_status read_strided(char *data, const fsdp_view *view, fsdp_range *range,
                                uint64_t offset, size_t size, fsdp_buf *staging, fsdp_error *err)
{
    size_t element_size = fsdp_dtype_size(view->dtype);
    fsdp_box whole = fsdp_box_make(view->ndim, NULL, view->shape), parts[FSDP_MAX_RANGE_BOXES];
    size_t count = fsdp_box_split_range(parts, &whole, offset / element_size, size / element_size);
    fsdp_gather gather = {.ndim = view->ndim,
                          .element_size = element_size,
                          .read = read_range,
                          .context = range,
                          .staging = staging};
    fsdp_status st = FSDP_OK;

    for (size_t i = 0; st == FSDP_OK && i < count; i++) {
        uint64_t from = view->entry.offset + view->start;

        for (size_t d = 0; d < view->ndim; d++) {
            gather.extent[d] = parts[i].extent[d];
            gather.from_strides[d] = view->strides[d];
            from += parts[i].offset[d] * view->strides[d];
        }
        fsdp_box_strides(gather.to_strides, &parts[i], element_size);
        st = fsdp_gather_run(data, &gather, from, err);
        data += fsdp_box_volume(&parts[i]) * element_size;
    }
    return st;
}

/* The sign is the top bit of a float's last byte. */
static void apply_signs(unsigned char *data, size_t size, const fsdp_view *view)
{
    size_t part_size = fsdp_dtype_size(fsdp_dtype_part(view->dtype));

    for (size_t part = 0; part < size / part_size; part++)
        if (view->negated != (view->conjugated && part % 2 == 1))
            data[(part + 1) * part_size - 1] ^= 0x80;
}

fsdp_status fsdp_view_read(void *data, const fsdp_view *view, fsdp_range *range, uint64_t offset,
                           size_t size, fsdp_buf *staging, fsdp_error *err)
{
    fsdp_status st =
        fsdp_view_is_row_major(view)
            ? fsdp_range_read(range, view->entry.offset + view->start + offset, size, data, err)
            : read_strided(data, view, range, offset, size, staging, err);

    if (st == FSDP_OK && (view->conjugated || view->negated))
        apply_signs(data, size, view);
    return st;
}

fsdp_status fsdp_view_check(const fsdp_view *view, fsdp_range *range, fsdp_buf *staging,
                            fsdp_error *err)
{
    uint32_t crc = 0;

    for (uint64_t at = 0; view->entry.has_crc && at < view->entry.size; at += FSDP_STAGING_SIZE) {
        size_t size = fsdp_min(FSDP_STAGING_SIZE, view->entry.size - at);
        void *room = fsdp_buf_reuse(staging, size);
        fsdp_status st = room ? fsdp_range_read(range, view->entry.offset + at, size, room, err)
                              : fsdp_fail_memory(err);

        if (st != FSDP_OK)
            return st;
        crc = fsdp_crc32(crc, room, size);
    }
    return fsdp_zip_check(&view->entry, crc, err);
}
