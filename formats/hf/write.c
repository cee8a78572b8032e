#include "formats/hf/write.h"

#include "formats/hf/assets.h"
#include "formats/safetensors/write.h"

#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_FILE_SIZE UINT64_C(5000000000)

typedef struct {
    fsdp_st_writer st;
    fsdp_target target;
    fsdp_hf_output output;
} writer;

static fsdp_status copy_assets(writer *w, fsdp_error *err)
{
    fsdp_hf_assets assets = {0};
    fsdp_status st = fsdp_hf_find_assets(&assets, &w->target, err);

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&assets.names, name));) {
        size_t file = fsdp_files_count(w->st.files);

        st = fsdp_hf_add_part(&w->output, w->st.files, name, err);
        if (st == FSDP_OK)
            st = fsdp_hf_copy_asset(w->st.files, file, &assets, name, &w->target, err);
    }
    fsdp_hf_assets_free(&assets);
    return st;
}

static fsdp_status plan(writer *w, fsdp_error *err)
{
    uint64_t max_size = w->target.options->max_shard_size;
    fsdp_status st =
        fsdp_st_divide(&w->st, w->target.catalog, max_size ? max_size : DEFAULT_FILE_SIZE, err);

    for (size_t i = 0; st == FSDP_OK && i < w->st.file_count; i++) {
        char name[80];

        snprintf(name, sizeof name, "model-%05zu-of-%05zu.safetensors", i + 1, w->st.file_count);
        st = fsdp_hf_add_part(&w->output, w->st.files, name, err);
    }
    if (st == FSDP_OK)
        st = copy_assets(w, err);
    return st == FSDP_OK ? fsdp_st_start(&w->st, &w->target, err) : st;
}

static fsdp_status build_index(fsdp_buf *out, fsdp_sink *sink, const uint64_t *crcs,
                               const fsdp_buf *shard_infos, fsdp_error *err)
{
    writer *w = (writer *)sink;
    const fsdp_catalog *catalog = w->target.catalog;
    fsdp_json_writer json = {.out = out, .is_pretty = true};
    uint64_t total = 0;

    for (size_t i = 0; i < w->st.sink.item_count; i++)
        total += w->st.sink.items[i].tensor->info.bytes;
    fsdp_json_open(&json, NULL, '{');
    fsdp_json_open(&json, "metadata", '{');
    fsdp_json_put_size(&json, "total_size", total);
    fsdp_json_close(&json, '}');
    fsdp_json_open(&json, "weight_map", '{');
    for (size_t i = 0; i < catalog->entry_count; i++)
        if (fsdp_st_kept_tensor(&catalog->entries[i]))
            fsdp_json_put_string(&json, catalog->entries[i].leaf.name,
                                 fsdp_interned_text(&w->output.names, w->st.places[i].file));
    fsdp_json_close(&json, '}');
    fsdp_json_close(&json, '}');
    return out->failed ? fsdp_fail_memory(err)
                       : fsdp_hf_publish_parts(&w->output, w->st.files, err);
}

static void release(fsdp_sink *sink)
{
    writer *w = (writer *)sink;

    fsdp_hf_output_end(&w->output);
    fsdp_st_writer_clear(&w->st);
    free(w);
}

fsdp_status fsdp_hf_create(fsdp_sink **out, const fsdp_target *target, fsdp_error *err)
{
    static const fsdp_sink_ops ops = {.write = fsdp_st_write,
                                      .finish = fsdp_st_finish,
                                      .build_manifest = build_index,
                                      .release = release};
    writer *w = calloc(1, sizeof *w);

    *out = (fsdp_sink *)w;
    if (!w)
        return fsdp_fail_memory(err);
    w->st.sink.ops = &ops;
    w->target = *target;
    w->output = (fsdp_hf_output){.directory = target->path, .id = target->save_id};
    return plan(w, err);
}
