#include "formats/hf/write.h"

#include "formats/hf/assets.h"
#include "formats/safetensors/write.h"

#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_FILE_SIZE UINT64_C(5000000000)

typedef struct {
    fsdp_st_writer st;
    fsdp_target target;
    fsdp_hf_output staging;
} writer;

static fsdp_status copy_assets(writer *w, fsdp_error *err)
{
    fsdp_hf_assets assets = {0};
    fsdp_status st = fsdp_hf_find_assets(&assets, &w->target, err);

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&assets.names, name));) {
        size_t file = fsdp_files_count(w->st.files);

        st = fsdp_hf_stage(&w->staging, w->st.files, name, err);
        if (st == FSDP_OK)
            st = fsdp_hf_copy_asset(w->st.files, file, &assets, name, &w->target, err);
    }
    fsdp_hf_assets_free(&assets);
    return st;
}

static fsdp_status plan(writer *w, fsdp_error *err)
{
    uint64_t max_size = w->target.max_file_size ? w->target.max_file_size : DEFAULT_FILE_SIZE;
    fsdp_status st = fsdp_st_divide(&w->st, w->target.catalog, max_size, err);

    for (size_t i = 0; st == FSDP_OK && i < w->st.file_count; i++) {
        char name[80];

        snprintf(name, sizeof name, "model-%05zu-of-%05zu.safetensors", i + 1, w->st.file_count);
        st = fsdp_hf_stage(&w->staging, w->st.files, name, err);
    }
    if (st == FSDP_OK)
        st = copy_assets(w, err);
    return st == FSDP_OK ? fsdp_st_start(&w->st, &w->target, err) : st;
}

static fsdp_status print_index(fsdp_buf *out, const writer *w, fsdp_error *err)
{
    const fsdp_catalog *catalog = w->target.catalog;
    json_t *map = json_object(), *index;
    uint64_t total = 0;
    char *text;

    for (size_t i = 0; i < catalog->entry_count; i++) {
        const fsdp_tensor *tensor = fsdp_st_kept_tensor(&catalog->entries[i]);

        if (!tensor)
            continue;
        total += tensor->info.bytes;
        map =
            fsdp_json_set(map, catalog->entries[i].leaf.name,
                          json_string(fsdp_interned_text(&w->staging.names, w->st.places[i].file)));
    }
    index = json_pack("{s{sI}}", "metadata", "total_size", (json_int_t)total);
    index = fsdp_json_set(index, "weight_map", map);
    text = json_dumps(index, JSON_INDENT(2));
    json_decref(index);
    if (!text)
        return fsdp_fail_memory(err);
    fsdp_buf_printf(out, "%s\n", text);
    free(text);
    return fsdp_buf_check(out, err);
}

static fsdp_status seal(fsdp_buf *out, fsdp_sink *sink, const uint64_t *crcs,
                        const fsdp_buf *receipts, fsdp_error *err)
{
    writer *w = (writer *)sink;
    fsdp_status st = print_index(out, w, err);

    return st == FSDP_OK ? fsdp_hf_reveal(&w->staging, w->st.files, err) : st;
}

static void release(fsdp_sink *sink)
{
    writer *w = (writer *)sink;

    fsdp_hf_output_end(&w->staging);
    fsdp_st_writer_clear(&w->st);
    free(w);
}

fsdp_status fsdp_hf_create(fsdp_sink **out, const fsdp_target *target, fsdp_error *err)
{
    static const fsdp_sink_ops ops = {
        .write = fsdp_st_write, .finish = fsdp_st_finish, .seal = seal, .release = release};
    writer *w = calloc(1, sizeof *w);

    *out = (fsdp_sink *)w;
    if (!w)
        return fsdp_fail_memory(err);
    w->st.sink.ops = &ops;
    w->target = *target;
    w->staging = (fsdp_hf_output){.directory = target->path, .id = target->save_id};
    return plan(w, err);
}
