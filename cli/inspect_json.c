#include "emit.h"
#include "inspect.h"
#include "text.h"

#include <stdlib.h>
#include <string.h>

static void print_stats(emitter *json, const fsdp_stats *stats)
{
    emit_open(json, "stats", '{', JSON_INLINE);
    emit_double(json, "min", stats->min);
    emit_double(json, "max", stats->max);
    emit_double(json, "mean", stats->mean);
    emit_double(json, "l2", stats->l2);
    emit_uint(json, "nan", stats->nan_count);
    emit_uint(json, "inf", stats->inf_count);
    emit_close(json, '}');
}

static void print_pieces(emitter *json, const fsdp_node *node)
{
    size_t ndim = fsdp_node_tensor(node)->ndim, file;
    const uint64_t *offset, *extent;

    emit_open(json, "pieces", '[', JSON_INLINE);
    for (size_t i = 0; fsdp_node_piece(&file, &offset, &extent, node, i); i++) {
        emit_open(json, NULL, '{', JSON_INLINE);
        emit_uint(json, "file", file);
        emit_dims(json, "offset", ndim, offset);
        emit_dims(json, "shape", ndim, extent);
        emit_close(json, '}');
    }
    emit_close(json, ']');
}

static void print_tensor(emitter *json, const char *key, const fsdp_leaf *leaf,
                         const arguments *args)
{
    static const char *const placements[] = {"sharded", "replicated", "per_rank", NULL};
    const fsdp_tensor_info *tensor = fsdp_node_tensor(leaf->node);

    emit_open(json, key, '{', JSON_INLINE);
    emit_string(json, "dtype", fsdp_dtype_name(tensor->dtype));
    emit_dims(json, "shape", tensor->ndim, tensor->shape);
    emit_fingerprint(json, "crc64", tensor->has_crc64, tensor->crc64);
    emit_string(json, "placement", placements[tensor->placement]);
    if (is_alias(leaf))
        emit_string(json, "tied_to", tensor->name);
    if (tensor->unit) {
        emit_open(json, "flat", '{', JSON_INLINE);
        emit_string(json, "unit", tensor->unit);
        emit_uint(json, "size", tensor->unit_size);
        emit_uint(json, "offset", tensor->unit_offset);
        emit_close(json, '}');
    }
    if (args->stats)
        print_stats(json, fsdp_node_stats(leaf->node));
    if (args->shards)
        print_pieces(json, leaf->node);
    emit_close(json, '}');
}

typedef enum {
    TENSORS,
    VALUES,
    OTHER_VALUES
} section;

static section section_of(const fsdp_leaf *leaf)
{
    return fsdp_node_tensor(leaf->node) ? TENSORS
           : has_json_form(leaf->node)  ? VALUES
                                        : OTHER_VALUES;
}

static void print_leaf(emitter *json, const char *key, const fsdp_leaf *leaf, const arguments *args)
{
    char *text;

    switch (section_of(leaf)) {
    case TENSORS:
        print_tensor(json, key, leaf, args);
        break;
    case VALUES:
        emit_node(json, key, leaf->node);
        break;
    case OTHER_VALUES:
        text = must(fsdp_node_repr(leaf->node));
        emit_string(json, key, text);
        free(text);
        break;
    }
}

/* A JSON object cannot have one key twice, so a later leaf of the same name gets "~<its number>".
 */
static void print_name(emitter *json, const fsdp_checkpoint *checkpoint, size_t index)
{
    const fsdp_leaf *leaf = fsdp_checkpoint_leaf(checkpoint, index);
    char *numbered;

    if (strlen(leaf->name) < leaf->name_size ||
        fsdp_checkpoint_find(checkpoint, leaf->name) == leaf) {
        emit_key(json, leaf->name, leaf->name_size);
        return;
    }
    numbered = formatted("%s~%zu", leaf->name, index);
    emit_key(json, numbered, strlen(numbered));
    free(numbered);
}

static void print_section(emitter *json, const char *key, section wanted,
                          const fsdp_checkpoint *checkpoint, const arguments *args)
{
    const fsdp_leaf *leaf;

    emit_open(json, key, '{', JSON_LINES);
    for (size_t i = 0; (leaf = fsdp_checkpoint_leaf(checkpoint, i)); i++) {
        if (leaf->ranks > 0 || section_of(leaf) != wanted)
            continue;
        print_name(json, checkpoint, i);
        print_leaf(json, NULL, leaf, args);
    }
    emit_close(json, '}');
}

static void print_per_rank(emitter *json, const fsdp_checkpoint *checkpoint, const arguments *args)
{
    static const char *const keys[] = {
        [TENSORS] = "tensor", [VALUES] = "value", [OTHER_VALUES] = "other_value"};
    const fsdp_leaf *leaf;

    emit_open(json, "per_rank", '[', JSON_LINES);
    for (size_t i = 0; (leaf = fsdp_checkpoint_leaf(checkpoint, i)); i++) {
        if (leaf->ranks == 0)
            continue;
        emit_open(json, NULL, '{', JSON_INLINE);
        emit_string(json, "name", leaf->name);
        emit_uint(json, "rank", leaf->rank);
        emit_uint(json, "world_size", leaf->ranks);
        emit_string(json, "role", fsdp_role_name(leaf->role));
        print_leaf(json, keys[section_of(leaf)], leaf, args);
        emit_close(json, '}');
    }
    emit_close(json, ']');
}

void inspect_as_json(const fsdp_checkpoint *checkpoint, const arguments *args)
{
    const fsdp_checkpoint_info *info = fsdp_checkpoint_describe(checkpoint);
    emitter json = {0};

    emit_open(&json, NULL, '{', JSON_LINES);
    emit_string(&json, "format", info->format);
    emit_string(&json, "kind", fsdp_kind_name(info->kind));
    emit_int_or_null(&json, "world_size", info->world_size > 0, (int64_t)info->world_size);
    emit_fingerprint(&json, "fingerprint", info->has_fingerprint, info->fingerprint);
    emit_int_or_null(&json, "step", info->has_step, info->step);
    emit_string(&json, "save_id", info->save_id);
    emit_int_or_null(&json, "commit_time_ns", info->commit_time_ns != 0, info->commit_time_ns);
    emit_open(&json, "files", '[', JSON_LINES);
    for (size_t i = 0; i < info->file_count; i++)
        emit_string(&json, NULL, fsdp_checkpoint_file(checkpoint, i));
    emit_close(&json, ']');
    emit_open(&json, "metadata", '{', JSON_LINES);
    for (size_t i = 0; i < fsdp_node_count(info->metadata); i++)
        emit_node(&json, fsdp_node_bytes(NULL, fsdp_node_key(info->metadata, i)),
                  fsdp_node_child(info->metadata, i));
    emit_close(&json, '}');
    print_section(&json, "tensors", TENSORS, checkpoint, args);
    print_section(&json, "values", VALUES, checkpoint, args);
    print_section(&json, "other_values", OTHER_VALUES, checkpoint, args);
    print_per_rank(&json, checkpoint, args);
    emit_close(&json, '}');
}
