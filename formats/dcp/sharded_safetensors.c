#include "formats/dcp/sharded_safetensors.h"

#include "formats/common/join/join.h"
#include "formats/common/listing.h"
#include "formats/common/notes.h"
#include "formats/common/probe.h"
#include "formats/safetensors/header.h"

#include <stdlib.h>
#include <string.h>

fsdp_status fsdp_dcp_list_safetensors(fsdp_buf *out, const fsdp_probe *probe, fsdp_error *err)
{
    fsdp_buf list = {0};
    fsdp_status st = fsdp_probe_match(&list, probe, FSDP_DCP_SAFETENSORS_GLOB, err);

    for (size_t i = 0; st == FSDP_OK && i < list.size / sizeof(char *); i++)
        st = fsdp_listing_add(out, probe->path, ((const char **)list.data)[i], err);
    fsdp_buf_free(&list);
    return st;
}

static fsdp_status add_file(fsdp_join *join, const fsdp_listed_file *listed, fsdp_error *err)
{
    const char *number = listed->name + strcspn(listed->name, "0123456789");
    fsdp_st_file read = {0};
    fsdp_arena arena = {0};
    size_t file = 0;
    fsdp_status st = fsdp_listing_open(&file, join->source, listed, err);

    if (st == FSDP_OK)
        st = fsdp_st_read_file(&read, join->source, &arena, file, err);
    if (st == FSDP_OK && !fsdp_dict_find(read.metadata, FSDP_ST_SHARDING_INFO))
        st =
            fsdp_damaged(err, "%s has no " FSDP_ST_SHARDING_INFO " to say where its tensors belong",
                         fsdp_files_path(join->source->files, file));
    for (size_t i = 0; st == FSDP_OK && i < read.tensors->items.count; i++)
        if (read.tensors->items.values[i]->type == FSDP_NODE_TENSOR)
            read.tensors->items.values[i]->tensor->info.placement = FSDP_SHARDED;
    if (st == FSDP_OK) /* the files count from 1 */
        st = fsdp_join_add(join, NULL, strtoull(number, NULL, 10) - 1, read.tensors, err);
    fsdp_arena_free(&arena);
    return st;
}

fsdp_status fsdp_dcp_open_safetensors(fsdp_source *source, fsdp_cursor *listing, fsdp_error *err)
{
    fsdp_join join = {.source = source, .shapes_grow = true};
    fsdp_status st = FSDP_OK;
    fsdp_listed_file listed;

    while (st == FSDP_OK && fsdp_listing_next(&listed, listing))
        st = add_file(&join, &listed, err);
    if (st == FSDP_OK)
        st = fsdp_join_finish(&join, 0, true, err);
    source->unchecked = true;
    fsdp_source_note(
        source, FSDP_FOUND_UNCHECKED, NULL,
        "DCP's sharded safetensors record no full shapes and no world size: if the last "
        "rank's file was lost, tensors seem smaller than they were (files found: %zu)",
        fsdp_files_count(source->files));
    fsdp_join_free(&join);
    return st;
}
