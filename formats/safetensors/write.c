/* The safetensors sink. Every name of a tied tensor gets a copy, since the format has no ties. */
#include "formats/safetensors/safetensors.h"

#include <stdlib.h>
#include <string.h>

#define WIDEST_ELEMENT 8

typedef struct {
    fsdp_sink sink;
    fsdp_files *files;
    uint64_t *offsets; /* by entry, from the start of the data */
    uint64_t data_start;
} writer;

static fsdp_status write_window(fsdp_sink *sink, const fsdp_window *window, fsdp_error *err)
{
    writer *w = (writer *)sink;
    uint64_t offset = w->data_start + *(const uint64_t *)window->item->target +
                      window->first * fsdp_tensor_element_size(window->item->tensor);

    return fsdp_files_blame(
        w->files, 0, fsdp_files_write(w->files, 0, offset, window->size, window->data, err), err);
}

static fsdp_status finish(fsdp_buf *receipt, fsdp_sink *sink, const uint64_t *crcs, fsdp_error *err)
{
    fsdp_files *files = ((writer *)sink)->files;

    return fsdp_files_blame(files, 0, fsdp_files_finish(files, 0, err), err);
}

static void release(fsdp_sink *sink)
{
    writer *w = (writer *)sink;

    fsdp_files_free(w->files);
    free(w->sink.items);
    free(w->offsets);
    free(w);
}

/* The entry's tensor, if it is one that the file gets. */
static const fsdp_tensor *kept_tensor(const fsdp_entry *entry)
{
    return entry->leaf.ranks == 0 ? fsdp_entry_tensor(entry) : NULL;
}

static void report_omissions(const fsdp_target *target)
{
    const fsdp_catalog *catalog = target->catalog;

    for (size_t i = 0; i < catalog->entry_count; i++) {
        const fsdp_leaf *leaf = &catalog->entries[i].leaf;

        if (!kept_tensor(&catalog->entries[i]) && leaf->rank == 0)
            fsdp_report_add(target->report,
                            (fsdp_finding){.type = FSDP_FOUND_OMITTED, .name = leaf->name},
                            "safetensors cannot hold the %s '%s'",
                            leaf->ranks ? "per-rank entry" : "value", leaf->name);
    }
}

/* Wider elements first, which aligns every tensor without any padding. */
static void place_tensors(writer *w, const fsdp_catalog *catalog)
{
    uint64_t end = 0;

    for (size_t width = WIDEST_ELEMENT; width > 0; width /= 2) {
        for (size_t i = 0; i < catalog->entry_count; i++) {
            const fsdp_tensor *tensor = kept_tensor(&catalog->entries[i]);

            if (!tensor || fsdp_tensor_element_size(tensor) != width)
                continue;
            w->offsets[i] = end;
            end += tensor->info.bytes;
            w->sink.items[w->sink.item_count++] =
                (fsdp_item){.tensor = tensor, .run_count = 1, .target = &w->offsets[i]};
        }
    }
}

static fsdp_status add_member(json_t *header, const fsdp_entry *entry, uint64_t offset,
                              fsdp_error *err)
{
    const fsdp_tensor_info *info = &entry->node->tensor->info;
    const char *name = entry->leaf.name, *dtype = fsdp_st_dtype_name(info->dtype);
    json_t *member;

    if (!dtype)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "safetensors has no %s, which '%s' is; exclude it, or write hdf5",
                         fsdp_dtype_name(info->dtype), name);
    if (!fsdp_json_is_text(name, entry->leaf.name_size) || strcmp(name, FSDP_ST_METADATA) == 0)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "safetensors cannot have the name '%s'; exclude it, or write hdf5", name);
    if (json_object_get(header, name))
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "two tensors are named '%s', and safetensors has only names; write hdf5",
                         name);
    member = fsdp_json_set(json_object(), "dtype", json_string(dtype));
    member = fsdp_json_set(member, "shape", fsdp_json_new_dims(info->ndim, info->shape));
    member = fsdp_json_set(member, "data_offsets",
                           fsdp_json_new_dims(2, (uint64_t[]){offset, offset + info->bytes}));
    return json_object_set_new(header, name, member) == 0 ? FSDP_OK : fsdp_fail_memory(err);
}

/* Appends the header, padded to keep the data aligned. */
static fsdp_status print_header(fsdp_buf *out, const writer *w, const fsdp_catalog *catalog,
                                fsdp_error *err)
{
    json_t *metadata = fsdp_json_from_strings(catalog->metadata), *header;
    fsdp_status st;

    /* transformers refuses a file without it. */
    if (!json_object_get(metadata, "format"))
        metadata = fsdp_json_set(metadata, "format", json_string("pt"));
    if (catalog->has_step)
        metadata = fsdp_json_set(metadata, "step", json_sprintf("%" PRId64, catalog->step));
    header = fsdp_json_set(json_object(), FSDP_ST_METADATA, metadata);
    st = header ? FSDP_OK : fsdp_fail_memory(err);
    for (size_t i = 0; st == FSDP_OK && i < catalog->entry_count; i++)
        if (kept_tensor(&catalog->entries[i]))
            st = add_member(header, &catalog->entries[i], w->offsets[i], err);
    if (st == FSDP_OK)
        st = fsdp_json_print(out, header, err);
    json_decref(header);
    fsdp_buf_add(out, "        ", -out->size % WIDEST_ELEMENT);
    if (st == FSDP_OK && out->size > FSDP_ST_MAX_HEADER_SIZE)
        return fsdp_fail(
            err, FSDP_ERR_UNSUPPORTED,
            "the header would be over the %d bytes that safetensors allows; write hdf5",
            FSDP_ST_MAX_HEADER_SIZE);
    return st == FSDP_OK ? fsdp_buf_check(out, err) : st;
}

static fsdp_status start_file(writer *w, const char *path, const fsdp_buf *header, fsdp_error *err)
{
    uint64_t length = header->size;
    fsdp_status st = fsdp_files_new(&w->files, true, err);

    w->data_start = sizeof length + length;
    if (st == FSDP_OK)
        st = fsdp_files_add(w->files, NULL, path, err);
    if (st != FSDP_OK)
        return st;
    st = fsdp_files_create(w->files, 0, err);
    if (st == FSDP_OK)
        st = fsdp_files_write(w->files, 0, 0, sizeof length, &length, err);
    if (st == FSDP_OK)
        st = fsdp_files_write(w->files, 0, sizeof length, length, header->data, err);
    return fsdp_files_blame(w->files, 0, st, err);
}

static fsdp_status plan(writer *w, const fsdp_target *target, fsdp_error *err)
{
    fsdp_buf header = {0};
    fsdp_status st;

    w->offsets = calloc(target->catalog->entry_count + 1, sizeof *w->offsets);
    w->sink.items = calloc(target->catalog->entry_count + 1, sizeof *w->sink.items);
    if (!w->offsets || !w->sink.items)
        return fsdp_fail_memory(err);
    place_tensors(w, target->catalog);
    report_omissions(target);
    st = print_header(&header, w, target->catalog, err);
    if (st == FSDP_OK)
        st = start_file(w, target->path, &header, err);
    fsdp_buf_free(&header);
    return st;
}

fsdp_status fsdp_st_create(fsdp_sink **out, const fsdp_target *target, fsdp_error *err)
{
    static const fsdp_sink_ops ops = {.write = write_window, .finish = finish, .release = release};
    writer *w = calloc(1, sizeof *w);

    *out = (fsdp_sink *)w;
    if (!w)
        return fsdp_fail_memory(err);
    w->sink.ops = &ops;
    return plan(w, target, err);
}
