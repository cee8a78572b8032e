#include "formats/hdf5/manifest.h"

#include "formats/hdf5/print.h"
#include "tree/copies.h"

/* A list that tensors refer to by number, each entry stored once. */
typedef struct {
    fsdp_buf items, key;
    fsdp_interner known;
} shared_list;

/* Prints the number of the entry that has the list's `key`. True if that is yet to be added. */
static bool refer(fsdp_buf *out, shared_list *list)
{
    size_t known = list->known.count, number = 0;

    out->failed |= list->key.failed || fsdp_intern(&number, &list->known, list->key.data,
                                                   list->key.size, NULL) != FSDP_OK;
    list->key.size = 0;
    fsdp_print_size(out, number);
    return list->known.count > known;
}

static void print_and_free(fsdp_buf *out, shared_list *list)
{
    fsdp_print_raw(out, "[");
    fsdp_buf_add(out, list->items.data, list->items.size);
    fsdp_buf_text(out, "]");
    out->failed |= list->items.failed;
    fsdp_buf_free(&list->items);
    fsdp_buf_free(&list->key);
    fsdp_interner_free(&list->known);
}

static void refer_to_layout(fsdp_buf *out, shared_list *layouts, const fsdp_layout *layout)
{
    fsdp_buf *items = &layouts->items;

    fsdp_buf_u64(&layouts->key, layout->ndim);
    fsdp_buf_add(&layouts->key, layout->records,
                 layout->count * fsdp_layout_record_size(layout->ndim));
    if (!refer(out, layouts))
        return;
    fsdp_print_raw(items, "[");
    for (size_t i = 0; i < layout->count; i++) {
        fsdp_print_raw(items, "[");
        fsdp_print_size(items, fsdp_layout_file(layout, i));
        fsdp_print_dims(items, layout->ndim, fsdp_layout_offset(layout, i));
        fsdp_print_dims(items, layout->ndim, fsdp_layout_extent(layout, i));
        fsdp_buf_text(items, "]");
    }
    fsdp_buf_text(items, "]");
}

static void refer_to_unit(fsdp_buf *out, shared_list *units, const fsdp_tensor_info *info)
{
    fsdp_buf_u64(&units->key, info->unit_size);
    fsdp_buf_text(&units->key, info->unit);
    fsdp_print_raw(out, "[");
    if (refer(out, units)) {
        fsdp_print_raw(&units->items, "{");
        fsdp_print_string(fsdp_print_key(&units->items, "name"), info->unit);
        fsdp_print_size(fsdp_print_key(&units->items, "size"), info->unit_size);
        fsdp_buf_text(&units->items, "}");
    }
    fsdp_print_size(out, info->unit_offset);
    fsdp_buf_text(out, "]");
}

static void print_tensors(fsdp_buf *out, const fsdp_target *target, const fsdp_h5_tensor *tensors,
                          const uint64_t *crcs)
{
    shared_list layouts = {0}, units = {0};

    fsdp_print_raw(fsdp_print_key(out, "tensors"), "[");
    for (size_t i = 0; i < target->catalog->tensor_count; i++) {
        const fsdp_tensor_info *info = &tensors[i].tensor->info;

        fsdp_print_raw(out, "{");
        fsdp_print_string(fsdp_print_key(out, "dataset"), tensors[i].dataset);
        fsdp_print_string(fsdp_print_key(out, "dtype"), fsdp_dtype_name(info->dtype));
        fsdp_print_dims(fsdp_print_key(out, "shape"), info->ndim, info->shape);
        fsdp_print_hex64(fsdp_print_key(out, "crc64"), crcs[i]);
        fsdp_print_string(fsdp_print_key(out, "placement"), fsdp_h5_placements[info->placement]);
        refer_to_layout(fsdp_print_key(out, "layout"), &layouts, tensors[i].layout);
        if (target->kind == FSDP_KIND_LOCAL && info->unit)
            refer_to_unit(fsdp_print_key(out, "flat"), &units, info);
        fsdp_buf_text(out, "}");
    }
    fsdp_buf_text(out, "]");
    print_and_free(fsdp_print_key(out, "units"), &units);
    print_and_free(fsdp_print_key(out, "layouts"), &layouts);
}

static void print_shards(fsdp_buf *out, const fsdp_target *target, const fsdp_h5_record *records)
{
    fsdp_print_raw(out, "[");
    for (size_t i = 0; i < target->world_size; i++) {
        fsdp_print_raw(out, "{");
        fsdp_h5_record_print(out, &records[i]);
        fsdp_print_string(fsdp_print_key(out, "name"),
                          fsdp_h5_shard_name(i, target->world_size, &target->save_id).text);
        fsdp_buf_text(out, "}");
    }
    fsdp_buf_text(out, "]");
}

static void print_metadata(fsdp_buf *out, const fsdp_node *dict)
{
    fsdp_print_raw(out, "{");
    for (size_t i = 0; i < dict->items.count; i++) {
        fsdp_print_string(out, dict->items.keys[i]->text.data);
        fsdp_buf_text(out, ":");
        fsdp_print_text(out, dict->items.values[i]->text.data, dict->items.values[i]->text.size);
    }
    fsdp_buf_text(out, "}");
}

/* A reader of version 1 would pass over copies that differ, at another world size. */
static size_t version_for(const fsdp_catalog *catalog)
{
    for (size_t i = 0; i < catalog->entry_count; i++)
        if (fsdp_has_copies(catalog->entries[i].per_rank))
            return FSDP_H5_VERSION;
    return FSDP_H5_FIRST_VERSION;
}

fsdp_status fsdp_h5_manifest_print(fsdp_buf *out, const fsdp_target *target,
                                   const fsdp_h5_tensor *tensors, const uint64_t *crcs,
                                   const fsdp_buf *tree, const fsdp_h5_record *records,
                                   fsdp_error *err)
{
    const fsdp_catalog *catalog = target->catalog;
    uint64_t fingerprint;
    fsdp_status st;

    fsdp_catalog_fingerprint(&fingerprint, catalog, crcs);
    fsdp_envelope_begin(out, &target->save_id, version_for(catalog),
                        target->compression == FSDP_COMPRESS_ZSTD);
    fsdp_print_string(fsdp_print_key(out, "kind"), fsdp_kind_name(target->kind));
    fsdp_print_size(fsdp_print_key(out, "world_size"), target->world_size);
    if (catalog->has_step)
        fsdp_print_integer(fsdp_print_key(out, "step"), catalog->step);
    else
        fsdp_print_raw(fsdp_print_key(out, "step"), "null");
    fsdp_print_integer(fsdp_print_key(out, "commit_time_ns"), fsdp_os_time_at(target->path));
    if (target->is_trainers)
        fsdp_print_string(fsdp_print_key(out, "origin"), "trainer");
    fsdp_print_hex64(fsdp_print_key(out, "fingerprint"), fingerprint);
    if (catalog->metadata)
        print_metadata(fsdp_print_key(out, "metadata"), catalog->metadata);
    if (records)
        print_shards(fsdp_print_key(out, "shards"), target, records);
    print_tensors(out, target, tensors, crcs);
    fsdp_buf_add(fsdp_print_key(out, "tree"), tree->data, tree->size);
    st = fsdp_envelope_end(out, 0, err);
    return st == FSDP_OK ? fsdp_h5_check_size(out->size, "manifest", err) : st;
}
