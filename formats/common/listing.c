#include "formats/common/listing.h"

#include "formats/common/foreign.h"
#include "formats/common/source/storages.h"
#include "util/crc.h"

#include <string.h>

#define TAIL_SIZE FSDP_KIB

/* The end of a zip has checksums of its contents; that of other files has data. */
fsdp_status fsdp_listing_stamp(uint64_t *out, fsdp_files *files, size_t file, fsdp_error *err)
{
    char tail[TAIL_SIZE];
    uint64_t file_size = 0;
    fsdp_status st = fsdp_files_size(&file_size, files, file, err);
    size_t size = fsdp_min(file_size, sizeof tail);

    *out = 0;
    if (st == FSDP_ERR_DAMAGED)
        return FSDP_OK;
    if (st == FSDP_OK)
        st = fsdp_files_read(files, file, file_size - size, size, tail, err);
    if (st != FSDP_OK)
        return fsdp_files_blame(files, file, st, err);
    *out = fsdp_crc64(file_size, tail, size);
    return size == file_size ? fsdp_refuse_pointer(fsdp_files_path(files, file), tail, size, err)
                             : FSDP_OK;
}

fsdp_status fsdp_listing_add(fsdp_buf *index, const char *path, const char *name, fsdp_error *err)
{
    fsdp_files *files = NULL;
    uint64_t stamp = 0;
    fsdp_status st = fsdp_files_new(&files, false, err);

    if (st == FSDP_OK)
        st = fsdp_files_add(files, *name ? path : NULL, *name ? name : path, err);
    if (st == FSDP_OK)
        st = fsdp_listing_stamp(&stamp, files, 0, err);
    fsdp_files_free(files);
    fsdp_buf_sized(index, name, strlen(name) + 1);
    fsdp_buf_u64(index, stamp);
    return st == FSDP_OK ? fsdp_buf_check(index, err) : st;
}

fsdp_status fsdp_listing_of_one(fsdp_buf *out, const fsdp_probe *probe, fsdp_error *err)
{
    return fsdp_listing_add(out, probe->path, "", err);
}

bool fsdp_listing_next(fsdp_listed_file *out, fsdp_cursor *index)
{
    size_t size = 0;

    out->name = fsdp_take_sized(&size, index);
    out->stamp = fsdp_take_u64(index);
    return !index->failed && size > 0 && out->name[size - 1] == '\0';
}

fsdp_status fsdp_listing_open(size_t *file, fsdp_source *source, const fsdp_listed_file *listed,
                              fsdp_error *err)
{
    fsdp_status st = fsdp_storages_add_file(file, source, listed->name, err);
    uint64_t stamp = 0;

    if (st == FSDP_OK)
        st = fsdp_listing_stamp(&stamp, source->files, *file, err);
    if (st == FSDP_OK && stamp != listed->stamp)
        return fsdp_fail(err, FSDP_ERR_REPLACED, "%s was replaced while being read; try again",
                         fsdp_files_path(source->files, *file));
    return st;
}

fsdp_status fsdp_listing_open_one(size_t *file, fsdp_source *source, const fsdp_buf *index,
                                  fsdp_error *err)
{
    fsdp_cursor in = fsdp_cursor_over(index->data, index->size);
    fsdp_listed_file listed;

    return fsdp_listing_next(&listed, &in) ? fsdp_listing_open(file, source, &listed, err)
                                           : fsdp_damaged(err, "the index is garbled");
}
