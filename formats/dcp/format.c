/* PyTorch's distributed checkpoint (DCP): a pickled `.metadata`, and data files in which each
 * chunk of a tensor, and each other item, is a torch.save archive of its own. Classes are matched
 * by name alone, since they have moved from module to module. */
#include "formats/dcp/nesting.h"
#include "formats/dcp/storage.h"
#include "formats/formats.h"
#include "formats/torch/pieces.h"
#include "formats/torch/tree.h"

#include <string.h>

#define METADATA ".metadata"

typedef struct {
    fsdp_source *source;
    fsdp_arena *arena;
    fsdp_dcp_storage storage;
    fsdp_buf records, pieces; /* of the tensor in hand */
    fsdp_extent archive;      /* of the value in hand */
} reader;

static bool has_name(const fsdp_glance *glance, const char *ending, bool whole)
{
    for (const char *name = NULL; (name = fsdp_next_name(&glance->contents, name));)
        if (whole ? strcmp(name, ending) == 0 : fsdp_ends_with(name, ending))
            return true;
    return false;
}

static bool recognise(const fsdp_glance *glance)
{
    fsdp_buf path = {0}, start = {0};
    bool is_dcp = glance->is_directory && has_name(glance, ".distcp", false);

    if (glance->is_directory && !is_dcp && has_name(glance, METADATA, true))
        is_dcp = fsdp_os_read_part(&start, NULL, fsdp_path_join(&path, glance->path, METADATA), 0,
                                   FSDP_GLANCE_SIZE, NULL) == FSDP_OK &&
                 memmem(start.data, start.size, "torch.distributed", strlen("torch.distributed"));
    fsdp_buf_free(&path);
    fsdp_buf_free(&start);
    return is_dcp;
}

static fsdp_status read_index(fsdp_buf *out, const fsdp_glance *glance, fsdp_error *err)
{
    fsdp_buf path = {0};
    fsdp_status st;

    fsdp_path_join(&path, glance->path, METADATA);
    st = path.failed ? fsdp_fail_memory(err)
                     : fsdp_os_read_file(out, path.data, FSDP_MAX_INDEX_SIZE, err);
    if (st == FSDP_ERR_NOT_FOUND && has_name(glance, "__0" METADATA, true))
        st = fsdp_fail(
            err, FSDP_ERR_UNSUPPORTED,
            "%s is a DCP checkpoint with metadata per rank (use_collectives=False), which "
            "this release cannot read",
            glance->path);
    else if (st == FSDP_ERR_NOT_FOUND)
        st = fsdp_damaged(
            err,
            "%s is missing, and DCP's data files mean nothing without it; the save never "
            "finished, or a copy left hidden files behind",
            path.data);
    fsdp_buf_free(&path);
    return st;
}

static fsdp_status add_chunk(reader *r, fsdp_tensor *tensor, const fsdp_py *name,
                             const fsdp_py *chunk, fsdp_error *err)
{
    fsdp_torch_piece piece = {0};
    size_t offset_count;
    fsdp_status st;
    fsdp_box box;

    if (!fsdp_py_dims(box.offset, &offset_count, fsdp_py_attribute(chunk, "offsets")) ||
        !fsdp_py_dims(box.extent, &box.ndim, fsdp_py_attribute(chunk, "sizes")) ||
        offset_count != box.ndim || box.ndim != tensor->info.ndim)
        return fsdp_damaged(err, "a chunk's record is malformed");
    for (size_t d = 0; d < box.ndim; d++)
        if (box.extent[d] == 0)
            return FSDP_OK;
    st = fsdp_dcp_storage_find(&piece.archive, &r->storage, name, &box, err);
    if (st == FSDP_OK && !piece.archive.is_zstd &&
        piece.archive.size == fsdp_box_volume(&box) * fsdp_tensor_element_size(tensor))
        return fsdp_fail(
            err, FSDP_ERR_UNSUPPORTED,
            "it was saved with serialization_format=SAFETENSORS, which this release cannot read");
    fsdp_layout_add(&r->records, piece.archive.file, &box);
    fsdp_buf_add(&r->pieces, &piece, sizeof piece);
    tensor->sequential |= piece.archive.is_zstd;
    return st;
}

static fsdp_status new_tensor(fsdp_tensor **out, reader *r, const fsdp_py *entry, fsdp_error *err)
{
    const fsdp_py *properties = fsdp_py_attribute(entry, "properties");
    const fsdp_py *state = fsdp_py_is(properties, FSDP_PY_CALL) ? properties->call->state : NULL;
    uint64_t shape[FSDP_MAX_DIMS];
    fsdp_dtype dtype;
    size_t ndim;
    fsdp_status st = fsdp_py_dtype(&dtype,
                                   fsdp_py_is(state, FSDP_PY_DICT) ? fsdp_py_get(state, "dtype")
                                                                   : fsdp_py_item(state, 0),
                                   err);

    if (st != FSDP_OK)
        return st;
    if (!fsdp_py_dims(shape, &ndim, fsdp_py_attribute(entry, "size")) && ndim <= FSDP_MAX_DIMS)
        return fsdp_damaged(err, "its shape is malformed");
    return fsdp_tensor_new(out, r->arena, dtype, ndim, shape, err);
}

static fsdp_status read_tensor(fsdp_node **out, reader *r, const fsdp_py *name,
                               const fsdp_py *entry, fsdp_error *err)
{
    const fsdp_py *chunks = fsdp_py_attribute(entry, "chunks");
    fsdp_tensor *tensor = NULL;
    fsdp_status st = new_tensor(&tensor, r, entry, err);

    r->records.size = r->pieces.size = 0;
    for (size_t i = 0; st == FSDP_OK && i < fsdp_py_length(chunks); i++)
        st = add_chunk(r, tensor, name, fsdp_py_item(chunks, i), err);
    if (st == FSDP_OK)
        st = fsdp_layout_new(&tensor->layout, r->arena, tensor->info.ndim, tensor->info.shape,
                             &r->records, err);
    if (st == FSDP_OK)
        st = fsdp_layout_check_tiling(tensor->layout, err);
    if (st != FSDP_OK) {
        fsdp_error_prefix(err, "%s/" METADATA, r->source->path);
        return st;
    }
    tensor->stored = fsdp_arena_copy(r->arena, r->pieces.data, r->pieces.size);
    if (!tensor->stored || r->pieces.failed)
        return fsdp_fail_memory(err);
    return fsdp_node_made(out, fsdp_node_new_tensor(r->arena, tensor), err);
}

/* A tensor inside a pickled item, such as a tuple. */
static fsdp_status adopt(fsdp_tensor *tensor, const fsdp_view *view, void *context, fsdp_error *err)
{
    reader *r = context;
    fsdp_torch_piece piece = {r->archive, fsdp_arena_copy(r->arena, view, sizeof *view)};

    tensor->sequential = r->archive.is_zstd;
    tensor->stored = fsdp_arena_copy(r->arena, &piece, sizeof piece);
    if (!piece.view || !tensor->stored)
        return fsdp_fail_memory(err);
    return fsdp_layout_whole(&tensor->layout, r->arena, view->ndim, view->shape, r->archive.file,
                             err);
}

static fsdp_status read_value(fsdp_node **out, reader *r, const fsdp_py *name, size_t depth,
                              fsdp_error *err)
{
    fsdp_torch_tree tree = {.arena = r->arena, .depth = (int)depth, .adopt = adopt, .context = r};
    fsdp_status st = fsdp_dcp_storage_find(&r->archive, &r->storage, name, NULL, err);
    fsdp_archive archive = {0};
    fsdp_range range;

    if (st != FSDP_OK) {
        fsdp_error_prefix(err, "%s/" METADATA, r->source->path);
        return st;
    }
    st = fsdp_range_open(&range, r->source->files, &r->archive, err);
    if (st == FSDP_OK)
        st = fsdp_archive_open(&archive, &range, err);
    if (st == FSDP_OK)
        st = fsdp_torch_to_tree(out, &tree, &archive, err);
    fsdp_archive_close(&archive);
    fsdp_range_close(&range);
    return fsdp_files_blame(r->source->files, r->archive.file, st, err);
}

static fsdp_status add_entry(reader *r, const fsdp_py *name, const fsdp_py *path,
                             const fsdp_py *entry, fsdp_error *err)
{
    fsdp_node *node = NULL;
    fsdp_error cause;
    bool is_pickled = fsdp_py_calls(entry, NULL, "BytesStorageMetadata");
    fsdp_status st = is_pickled ? read_value(&node, r, name, fsdp_dcp_depth(name, path), &cause)
                                : read_tensor(&node, r, name, entry, &cause);

    if (st != FSDP_OK) {
        st = fsdp_node_unreadable(&node, r->arena, &cause, err);
        if (st == FSDP_OK)
            node->text.may_be_subtree = is_pickled;
    }
    return st == FSDP_OK ? fsdp_dcp_nest(r->source->catalog.root, r->arena, name, path, node, err)
                         : st;
}

/* Numbers the items' names by their places. */
static fsdp_status index_names(fsdp_interner *names, const fsdp_py *entries, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    for (size_t i = 0, number; st == FSDP_OK && i < entries->items.count; i += 2) {
        const fsdp_py *name = entries->items.at[i];

        if (fsdp_py_string(name))
            st = fsdp_intern(&number, names, name->text.data, name->text.size, err);
        if (st == FSDP_OK && names->count != i / 2 + 1)
            st = fsdp_damaged(err, "an item's name is repeated, or is not a string");
    }
    return st;
}

/* `paths` has the order of the trainer's dict, which `entries` loses when DCP shares out the
 * replicated items. So those with a path go first, in that order, and any others after. */
static fsdp_status add_entries(reader *r, const fsdp_py *entries, const fsdp_py *paths,
                               fsdp_error *err)
{
    fsdp_interner names = {0};
    fsdp_status st = index_names(&names, entries, err);
    bool *added = fsdp_arena_alloc(&names.arena, names.count, sizeof *added);
    size_t number;

    if (st == FSDP_OK && !added)
        st = fsdp_fail_memory(err);
    for (size_t i = 0; st == FSDP_OK && paths && i < paths->items.count; i += 2) {
        const fsdp_py *name = paths->items.at[i];

        if (!fsdp_py_string(name) ||
            !fsdp_interned(&number, &names, name->text.data, name->text.size) || added[number])
            continue;
        added[number] = true;
        st = add_entry(r, name, paths->items.at[i + 1], entries->items.at[2 * number + 1], err);
    }
    for (size_t i = 0; st == FSDP_OK && i < names.count; i++)
        if (!added[i])
            st = add_entry(r, entries->items.at[2 * i], NULL, entries->items.at[2 * i + 1], err);
    fsdp_interner_free(&names);
    return st;
}

static fsdp_status read_metadata(reader *r, const fsdp_py *metadata, fsdp_error *err)
{
    const fsdp_py *entries = fsdp_py_as_dict(fsdp_py_attribute(metadata, "state_dict_metadata"));
    fsdp_node **root = &r->source->catalog.root;
    fsdp_status st;

    if (!entries)
        return fsdp_damaged(err, "it is not DCP's Metadata");
    st = fsdp_dcp_storage_read(&r->storage, r->source,
                               fsdp_py_as_dict(fsdp_py_attribute(metadata, "storage_data")), err);
    if (st == FSDP_OK)
        st = fsdp_node_made(root, fsdp_node_new(r->arena, FSDP_NODE_DICT), err);
    if (st == FSDP_OK)
        st = add_entries(r, entries, fsdp_py_as_dict(fsdp_py_attribute(metadata, "planner_data")),
                         err);
    return st == FSDP_OK ? fsdp_dcp_restore_lists(*root, r->arena, err) : st;
}

static fsdp_status check_file(fsdp_source *source, size_t file, bool thorough, fsdp_error *err)
{
    uint64_t expected = ((const uint64_t *)source->state)[file], size = 0;
    fsdp_status st = fsdp_files_size(&size, source->files, file, err);

    if (st == FSDP_OK && size < expected)
        return fsdp_damaged(err, "the file is truncated: it has %" PRIu64 " bytes, not %" PRIu64,
                            size, expected);
    return st;
}

static fsdp_status open_source(fsdp_source *source, const fsdp_buf *index, fsdp_error *err)
{
    static const fsdp_source_ops ops = {.begin = fsdp_torch_begin,
                                        .read = fsdp_torch_read,
                                        .end = fsdp_torch_end,
                                        .check_file = check_file};
    reader r = {.source = source, .arena = &source->catalog.arena};
    fsdp_arena graph = {0};
    fsdp_pickle pickle;
    fsdp_status st = fsdp_unpickle(&pickle, &graph, index->data, index->size, err);

    source->ops = &ops;
    source->caveat =
        "DCP has no checksum for " METADATA " and no save id: the names, and whether all "
        "files come from one save, were not checked";
    if (st == FSDP_OK)
        st = read_metadata(&r, pickle.root, err);
    if (st != FSDP_OK)
        fsdp_error_prefix(err, "%s/" METADATA, source->path);
    fsdp_dcp_storage_free(&r.storage);
    fsdp_buf_free(&r.records);
    fsdp_buf_free(&r.pieces);
    fsdp_arena_free(&graph);
    return st;
}

const fsdp_format fsdp_dcp_format = {
    .name = "dcp", .recognise = recognise, .read_index = read_index, .open = open_source};
