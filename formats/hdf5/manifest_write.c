#include "formats/hdf5/manifest.h"

#include "tree/copies.h"

#include <string.h>

/* A list that tensors refer to by number, each entry stored once. */
typedef struct {
    fsdp_json_writer items;
    fsdp_buf text, key;
    fsdp_interner known;
} shared_list;

/* Prints the number of the entry that has the list's `key`. True if that is yet to be added. */
static bool refer(fsdp_json_writer *w, const char *key, shared_list *list)
{
    size_t known = list->known.count, number = 0;

    w->out->failed |= list->key.failed || fsdp_intern(&number, &list->known, list->key.data,
                                                      list->key.size, NULL) != FSDP_OK;
    list->key.size = 0;
    fsdp_json_put_size(w, key, number);
    return list->known.count > known;
}

static void print_and_free(fsdp_json_writer *w, const char *key, shared_list *list)
{
    fsdp_json_open(w, key, '[');
    fsdp_json_put_raw(w, NULL, fsdp_buf_string(&list->text));
    fsdp_json_close(w, ']');
    w->out->failed |= list->text.failed;
    fsdp_buf_free(&list->text);
    fsdp_buf_free(&list->key);
    fsdp_interner_free(&list->known);
}

static void refer_to_layout(fsdp_json_writer *w, shared_list *layouts, const fsdp_layout *layout)
{
    fsdp_json_writer *items = &layouts->items;

    fsdp_buf_u64(&layouts->key, layout->ndim);
    fsdp_buf_add(&layouts->key, layout->records,
                 layout->count * fsdp_layout_record_size(layout->ndim));
    if (!refer(w, "layout", layouts))
        return;
    fsdp_json_open(items, NULL, '[');
    for (size_t i = 0; i < layout->count; i++) {
        fsdp_json_open(items, NULL, '[');
        fsdp_json_put_size(items, NULL, fsdp_layout_file(layout, i));
        fsdp_json_put_dims(items, NULL, layout->ndim, fsdp_layout_offset(layout, i));
        fsdp_json_put_dims(items, NULL, layout->ndim, fsdp_layout_extent(layout, i));
        fsdp_json_close(items, ']');
    }
    fsdp_json_close(items, ']');
}

static void refer_to_unit(fsdp_json_writer *w, shared_list *units, const fsdp_tensor_info *info)
{
    fsdp_buf_u64(&units->key, info->unit_size);
    fsdp_buf_text(&units->key, info->unit);
    fsdp_json_open(w, "flat", '[');
    if (refer(w, NULL, units)) {
        fsdp_json_open(&units->items, NULL, '{');
        fsdp_json_put_string(&units->items, "name", info->unit);
        fsdp_json_put_size(&units->items, "size", info->unit_size);
        fsdp_json_close(&units->items, '}');
    }
    fsdp_json_put_size(w, NULL, info->unit_offset);
    fsdp_json_close(w, ']');
}

static void print_tensors(fsdp_json_writer *w, const fsdp_target *target,
                          const fsdp_h5_tensor *tensors, const uint64_t *crcs)
{
    shared_list layouts = {.items.out = &layouts.text}, units = {.items.out = &units.text};

    fsdp_json_open(w, "tensors", '[');
    for (size_t i = 0; i < target->catalog->tensor_count; i++) {
        const fsdp_tensor_info *info = &tensors[i].tensor->info;

        fsdp_json_open(w, NULL, '{');
        fsdp_json_put_string(w, "dataset", tensors[i].dataset);
        fsdp_json_put_string(w, "dtype", fsdp_dtype_name(info->dtype));
        fsdp_json_put_dims(w, "shape", info->ndim, info->shape);
        fsdp_json_put_hex64(w, "crc64", crcs[i]);
        fsdp_json_put_string(w, "placement", fsdp_h5_placements[info->placement]);
        refer_to_layout(w, &layouts, tensors[i].layout);
        if (target->kind == FSDP_KIND_LOCAL && info->unit)
            refer_to_unit(w, &units, info);
        fsdp_json_close(w, '}');
    }
    fsdp_json_close(w, ']');
    print_and_free(w, "units", &units);
    print_and_free(w, "layouts", &layouts);
}

static void print_shards(fsdp_json_writer *w, const fsdp_target *target,
                         const fsdp_h5_record *records)
{
    fsdp_json_open(w, "shards", '[');
    for (size_t i = 0; i < target->world_size; i++) {
        fsdp_json_open(w, NULL, '{');
        fsdp_h5_record_print(w, &records[i]);
        fsdp_json_put_string(w, "name",
                             fsdp_h5_shard_name(i, target->world_size, &target->save_id).text);
        fsdp_json_close(w, '}');
    }
    fsdp_json_close(w, ']');
}

static void print_metadata(fsdp_json_writer *w, const fsdp_node *dict)
{
    fsdp_json_open(w, "metadata", '{');
    for (size_t i = 0; i < dict->items.count; i++)
        fsdp_json_put_text(w, dict->items.keys[i]->text.data, dict->items.values[i]->text.data,
                           dict->items.values[i]->text.size);
    fsdp_json_close(w, '}');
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
    fsdp_json_writer *w = &(fsdp_json_writer){.out = out};
    uint64_t fingerprint;
    fsdp_status st;

    fsdp_catalog_fingerprint(&fingerprint, catalog, crcs);
    fsdp_envelope_begin(w, &target->save_id, version_for(catalog),
                        target->compression == FSDP_COMPRESS_ZSTD);
    fsdp_json_put_string(w, "kind", fsdp_kind_name(target->kind));
    fsdp_json_put_size(w, "world_size", target->world_size);
    if (catalog->has_step)
        fsdp_json_put_int(w, "step", catalog->step);
    else
        fsdp_json_put_raw(w, "step", "null");
    fsdp_json_put_int(w, "commit_time_ns", fsdp_driver_for(target->path)->now(target->path));
    if (target->is_trainers)
        fsdp_json_put_string(w, "origin", "trainer");
    fsdp_json_put_hex64(w, "fingerprint", fingerprint);
    if (catalog->metadata)
        print_metadata(w, catalog->metadata);
    if (records)
        print_shards(w, target, records);
    print_tensors(w, target, tensors, crcs);
    fsdp_json_put_key(w, "tree", strlen("tree"));
    fsdp_buf_add(out, tree->data, tree->size);
    st = fsdp_envelope_end(out, 0, err);
    return st == FSDP_OK ? fsdp_h5_check_size(out->size, "manifest", err) : st;
}
