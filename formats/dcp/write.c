/* dcp.load flattens the trainer's dict and asks for items by name, so the tree is flattened here by
 * the same rules. The names of a tied tensor share its chunks. */
#include "formats/dcp/write.h"

#include "formats/common/archive/listed.h"
#include "formats/common/pickle/emit.h"
#include "formats/dcp/describe.h"
#include "tree/repr.h"

#include <stdlib.h>
#include <string.h>

#define METADATA ".metadata"
#define DATA_ENDING ".distcp"

typedef struct {
    fsdp_packer packer;
    fsdp_target target;
    fsdp_dcp_description description;
    fsdp_packed **chunks; /* by tensor id */
    fsdp_interner names;
    fsdp_buf name, path;
} writer;

static bool is_data_file(fsdp_save_id *id, const char *name)
{
    size_t digits = strncmp(name, "__", 2) == 0 ? strspn(name + 2, "0123456789") : 0;

    return digits > 0 && fsdp_save_id_parse(id, name + 2 + digits, "_0.", DATA_ENDING);
}

static fsdp_status read_marker_id(fsdp_save_id *id, const char *path, fsdp_error *err)
{
    fsdp_buf opening = {0}, start = {0};
    fsdp_status st;

    fsdp_dcp_print_opening(&opening);
    st = opening.failed
             ? fsdp_fail_memory(err)
             : fsdp_storage_read_part(&start, NULL, path, 0, opening.size + FSDP_SAVE_ID_SIZE, err);
    if (st == FSDP_OK &&
        (start.size <= opening.size || memcmp(start.data, opening.data, opening.size) != 0 ||
         !fsdp_save_id_parse(id, fsdp_buf_string(&start) + (start.failed ? 0 : opening.size), "",
                             "")))
        st = fsdp_damaged(err, "%s was written by another program", path);
    fsdp_buf_free(&opening);
    fsdp_buf_free(&start);
    return st;
}

const fsdp_scheme fsdp_dcp_scheme = {.marker = METADATA,
                                     .marker_prefix = METADATA ".",
                                     .is_data_file = is_data_file,
                                     .read_marker_id = read_marker_id};

/* Data files of torch's own may be a checkpoint even without .metadata: each rank may have one. */
fsdp_status fsdp_dcp_check_output(fsdp_report *report, const char *path, bool overwrite,
                                  fsdp_error *err)
{
    fsdp_buf names = {0};
    size_t foreign = 0;
    fsdp_save_id id;

    fsdp_storage_list(&names, path, NULL);
    for (const char *name = NULL; (name = fsdp_next_name(&names, name));)
        foreign += fsdp_ends_with(name, DATA_ENDING) && !is_data_file(&id, name);
    fsdp_buf_free(&names);
    if (foreign > 0 && !overwrite)
        return fsdp_fail(err, FSDP_ERR_EXISTS, "%s already exists", path);
    if (foreign > 0)
        fsdp_report_remark(report,
                           "%s still has %zu " DATA_ENDING " file%s that another program wrote; "
                           "the new checkpoint uses only those with a save id in their names",
                           path, foreign, foreign == 1 ? "" : "s");
    return FSDP_OK;
}

/* DCP enters dicts, and lists with a tensor or a dict in them; tuples never. */
static bool is_entered(const fsdp_node *node)
{
    if (node->type != FSDP_NODE_LIST && node->type != FSDP_NODE_PER_RANK)
        return node->type == FSDP_NODE_DICT;
    for (size_t i = 0; i < node->items.count; i++)
        if (node->items.values[i]->type == FSDP_NODE_TENSOR || is_entered(node->items.values[i]))
            return true;
    return false;
}

static fsdp_status pack_tensor(fsdp_dcp_item *item, writer *w, const fsdp_tensor *tensor,
                               fsdp_error *err)
{
    fsdp_packed **chunks = &w->chunks[tensor->id];
    bool is_packed = *chunks != NULL;

    item->tensor = tensor;
    item->layout = w->target.layouts[tensor->id];
    if (!is_packed)
        *chunks = fsdp_arena_alloc(&w->packer.arena, item->layout->count, sizeof **chunks);
    item->places = *chunks;
    if (!*chunks)
        return fsdp_fail_memory(err);
    return is_packed ? FSDP_OK : fsdp_pack_pieces(*chunks, &w->packer, tensor, item->layout, err);
}

static fsdp_status add_item(writer *w, const fsdp_node *node, fsdp_error *err)
{
    fsdp_packed place;
    fsdp_dcp_item item = {.name = &w->name, .path = &w->path, .places = &place};
    size_t known = w->names.count, number = 0;
    fsdp_status st = w->name.failed || w->path.failed
                         ? fsdp_fail_memory(err)
                         : fsdp_intern(&number, &w->names, w->name.data, w->name.size, err);

    if (st == FSDP_OK && number < known)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "two entries are named '%s', and DCP has only names; exclude them, or "
                         "write hdf5",
                         fsdp_buf_string(&w->name));
    if (st == FSDP_OK)
        st = node->type == FSDP_NODE_TENSOR ? pack_tensor(&item, w, node->tensor, err)
                                            : fsdp_pack_tree(&place, &w->packer, 0, node, err);
    if (st == FSDP_OK)
        fsdp_dcp_describe(&w->description, &item, w->packer.files);
    else
        fsdp_error_prefix(err, "'%s'", fsdp_buf_string(&w->name));
    return st;
}

static fsdp_status flatten(writer *w, const fsdp_node *container, bool is_root, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    if (container->items.count == 0 && !is_root) {
        const char *name = fsdp_buf_string(&w->name);

        fsdp_report_add(w->target.report, (fsdp_finding){.type = FSDP_FOUND_OMITTED, .name = name},
                        "DCP cannot hold the empty dict '%s'", name);
    }
    for (size_t i = 0; st == FSDP_OK && i < container->items.count; i++) {
        const fsdp_node *child = container->items.values[i];
        size_t name_size = w->name.size, path_size = w->path.size, key = name_size + !is_root;

        fsdp_buf_text(&w->name, is_root ? "" : ".");
        fsdp_name_part(&w->name, container, i);
        fsdp_buf_string(&w->name);
        if (w->name.failed)
            return fsdp_fail_memory(err);
        if (container->items.keys || is_root)
            fsdp_emit_text(&w->path, w->name.data + key, w->name.size - key);
        else
            fsdp_emit_int(&w->path, (int64_t)i);
        st = is_entered(child) ? flatten(w, child, false, err) : add_item(w, child, err);
        w->name.size = name_size;
        w->path.size = path_size;
    }
    return st;
}

static fsdp_status plan(writer *w, fsdp_error *err)
{
    const fsdp_target *target = &w->target;
    fsdp_status st = fsdp_packer_init(&w->packer, target->world_size, err);

    w->packer.first_file = target->first_shard;
    w->packer.file_count = target->shard_count;
    w->chunks =
        fsdp_arena_alloc(&w->packer.arena, target->catalog->tensor_count, sizeof(fsdp_packed *));
    if (st == FSDP_OK && !w->chunks)
        st = fsdp_fail_memory(err);
    for (size_t i = 0; st == FSDP_OK && i < target->world_size; i++) {
        fsdp_buf_printf(&w->name, "__%zu_0.%s" DATA_ENDING, i, target->save_id.text);
        st = fsdp_files_add(w->packer.files, target->path, fsdp_buf_string(&w->name), err);
        w->name.size = 0;
    }
    if (st == FSDP_OK)
        st = fsdp_buf_check(&w->name, err);
    if (st == FSDP_OK)
        st = flatten(w, target->catalog->root, true, err);
    fsdp_listed_emit(&w->description.listed, target->catalog->root);
    fsdp_report_listed_ranks(target->report, target->catalog);
    fsdp_report_lost_metadata(target->report, target->catalog, "DCP");
    return st == FSDP_OK ? fsdp_packer_start(&w->packer, err) : st;
}

static fsdp_status build_manifest(fsdp_buf *out, fsdp_sink *sink, const uint64_t *crcs,
                                  const fsdp_buf *shard_infos, fsdp_error *err)
{
    const writer *w = (const writer *)sink;

    return fsdp_dcp_print(out, &w->description, &w->target.save_id, err);
}

static void release(fsdp_sink *sink)
{
    writer *w = (writer *)sink;

    fsdp_packer_clear(&w->packer);
    fsdp_dcp_description_free(&w->description);
    fsdp_interner_free(&w->names);
    fsdp_buf_free(&w->name);
    fsdp_buf_free(&w->path);
    free(w);
}

fsdp_status fsdp_dcp_create(fsdp_sink **out, const fsdp_target *target, fsdp_error *err)
{
    static const fsdp_sink_ops ops = {.describe = fsdp_packer_describe,
                                      .write = fsdp_packer_write,
                                      .finish = fsdp_packer_finish,
                                      .build_manifest = build_manifest,
                                      .release = release};
    writer *w = calloc(1, sizeof *w);

    *out = (fsdp_sink *)w;
    if (!w)
        return fsdp_fail_memory(err);
    w->packer.sink.ops = &ops;
    w->target = *target;
    return plan(w, err);
}
