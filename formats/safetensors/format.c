/* One safetensors file. */
#include "formats/common/listing.h"
#include "formats/common/notes.h"
#include "formats/common/source/storages.h"
#include "formats/formats.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors/safetensors.h"

#include <string.h>

#define LENGTH_SIZE sizeof(uint64_t)

static bool recognise(const fsdp_probe *probe)
{
    const fsdp_buf *start = &probe->contents;
    fsdp_cursor in = fsdp_cursor_over(start->data, start->size);

    if (probe->is_directory || start->size <= LENGTH_SIZE)
        return false;
    return (start->data[LENGTH_SIZE] == '{' && fsdp_take_u64(&in) <= FSDP_ST_MAX_HEADER_SIZE) ||
           (start->data[LENGTH_SIZE - 2] == '\0' &&
            memmem(start->data, start->size, "\"data_offsets\"", 14));
}

/* The first rank's tensors start at the origin, and would pass for whole ones. So only the name
 * that DCP gives to a file of whole tensors vouches for them. */
static bool is_shard(const fsdp_st_file *read, const char *path)
{
    return read->has_offsets || (fsdp_dict_find(read->metadata, FSDP_ST_SHARDING_INFO) &&
                                 strncmp(fsdp_path_base(path), "model-", strlen("model-")) != 0);
}

static fsdp_status open_source(fsdp_source *source, const fsdp_buf *index, fsdp_error *err)
{
    fsdp_status st = fsdp_storages_init(source, err);
    fsdp_st_file read = {0};
    size_t file = 0;

    source->unchecked = true;
    source->catalog.kind = FSDP_KIND_FULL;
    if (st == FSDP_OK)
        st = fsdp_listing_open_one(&file, source, index, err);
    if (st == FSDP_OK)
        st = fsdp_st_read_file(&read, source, &source->catalog.arena, file, err);
    if (st == FSDP_OK && is_shard(&read, source->path))
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "%s is one shard from DCP's HuggingFaceStorageWriter; give its directory",
                         source->path);
    source->catalog.root = read.tensors;
    source->catalog.metadata = fsdp_st_plain_metadata(&read);
    fsdp_note_if_numbered(source);
    return st;
}

const fsdp_format fsdp_safetensors_format = {
    .name = "safetensors",
    .recognise = recognise,
    .read_index = fsdp_listing_of_one,
    .open = open_source,
    .create = fsdp_st_create,
    .endings = (const char *const[]){".safetensors", NULL},
};
