#include "formats/dcp/describe.h"

#include "formats/common/archive/listed.h"
#include "formats/common/pickle/emit.h"

#define METADATA_MODULE "torch.distributed.checkpoint.metadata"

/* Places in the pickle's memo. */
enum {
    SIZE,
    TENSOR,
    BYTES,
    CHUNK,
    PROPERTIES,
    INDEX,
    STORAGE_INFO,
    CLASS_COUNT,
    NAME = CLASS_COUNT
};

static const struct {
    const char *module, *name;
} classes[CLASS_COUNT] = {
    [SIZE] = {"torch", "Size"},
    [TENSOR] = {METADATA_MODULE, "TensorStorageMetadata"},
    [BYTES] = {METADATA_MODULE, "BytesStorageMetadata"},
    [CHUNK] = {METADATA_MODULE, "ChunkStorageMetadata"},
    [PROPERTIES] = {METADATA_MODULE, "TensorProperties"},
    [INDEX] = {METADATA_MODULE, "MetadataIndex"},
    [STORAGE_INFO] = {"torch.distributed.checkpoint.filesystem", "_StorageInfo"},
};

static void recall(fsdp_buf *out, unsigned place)
{
    fsdp_emit_op_with(out, OP_BINGET, place, 1);
}

static void instantiate(fsdp_buf *out)
{
    fsdp_buf_add(out, (unsigned char[]){OP_EMPTY_TUPLE, OP_NEWOBJ}, 2);
}

/* After a class: starts an instance, whose attributes follow as names and values. */
static void open_object(fsdp_buf *out)
{
    instantiate(out);
    fsdp_buf_add(out, (unsigned char[]){OP_EMPTY_DICT, OP_MARK}, 2);
}

static void close_object(fsdp_buf *out)
{
    fsdp_buf_add(out, (unsigned char[]){OP_SETITEMS, OP_BUILD}, 2);
}

/* Calls a function with the one argument after it. */
static void call(fsdp_buf *out)
{
    fsdp_buf_add(out, (unsigned char[]){OP_TUPLE1, OP_REDUCE}, 2);
}

static void set_int(fsdp_buf *out, const char *attribute, uint64_t value)
{
    fsdp_emit_string(out, attribute);
    fsdp_emit_int(out, (int64_t)value);
}

static void set_size(fsdp_buf *out, const char *attribute, size_t ndim, const uint64_t *dims)
{
    fsdp_emit_string(out, attribute);
    recall(out, SIZE);
    fsdp_emit_dims(out, ndim, dims);
    call(out);
}

static void set_dict(fsdp_buf *out, const char *attribute, const fsdp_buf *items)
{
    fsdp_emit_string(out, attribute);
    fsdp_buf_add(out, (unsigned char[]){OP_EMPTY_DICT, OP_MARK}, 2);
    fsdp_buf_add(out, items->data, items->size);
    fsdp_emit_op(out, OP_SETITEMS);
    out->failed |= items->failed;
}

/* Its state is (dtype, layout, requires_grad, memory format, pin_memory). */
static void set_properties(fsdp_buf *out, fsdp_dtype dtype)
{
    fsdp_emit_string(out, "properties");
    recall(out, PROPERTIES);
    instantiate(out);
    fsdp_emit_op(out, OP_MARK);
    fsdp_emit_global(out, "torch", fsdp_dtype_name(dtype));
    fsdp_emit_global(out, "torch.serialization", "_get_layout");
    fsdp_emit_string(out, "torch.strided");
    call(out);
    fsdp_emit_op(out, OP_NEWFALSE);
    fsdp_emit_global(out, METADATA_MODULE, "_MEM_FORMAT_ENCODING");
    fsdp_emit_int(out, 0);
    call(out);
    fsdp_buf_add(out, (unsigned char[]){OP_NEWFALSE, OP_TUPLE, OP_BUILD}, 3);
}

static void describe_tensor(fsdp_buf *out, const fsdp_tensor_info *info, const fsdp_layout *layout)
{
    recall(out, TENSOR);
    open_object(out);
    set_properties(out, info->dtype);
    set_size(out, "size", info->ndim, info->shape);
    fsdp_emit_string(out, "chunks");
    fsdp_buf_add(out, (unsigned char[]){OP_EMPTY_LIST, OP_MARK}, 2);
    for (size_t i = 0; i < layout->count; i++) {
        recall(out, CHUNK);
        open_object(out);
        set_size(out, "offsets", info->ndim, fsdp_layout_offset(layout, i));
        set_size(out, "sizes", info->ndim, fsdp_layout_extent(layout, i));
        close_object(out);
    }
    fsdp_emit_op(out, OP_APPENDS);
    close_object(out);
}

static void describe_place(fsdp_buf *out, const fsdp_dcp_item *item, size_t piece,
                           const fsdp_files *files)
{
    const fsdp_packed *place = &item->places[piece];

    recall(out, INDEX);
    open_object(out);
    fsdp_emit_string(out, "fqn");
    if (piece == 0) {
        fsdp_emit_text(out, item->name->data, item->name->size);
        fsdp_emit_op_with(out, OP_BINPUT, NAME, 1);
    } else {
        recall(out, NAME);
    }
    if (item->tensor) {
        set_int(out, "index", piece);
        set_size(out, "offset", item->layout->ndim, fsdp_layout_offset(item->layout, piece));
    }
    close_object(out);

    recall(out, STORAGE_INFO);
    open_object(out);
    fsdp_emit_string(out, "relative_path");
    fsdp_emit_string(out, fsdp_path_base(fsdp_files_path(files, place->file)));
    set_int(out, "offset", place->offset);
    set_int(out, "length", place->size);
    close_object(out);
}

void fsdp_dcp_describe(fsdp_dcp_description *description, const fsdp_dcp_item *item,
                       const fsdp_files *files)
{
    fsdp_emit_text(&description->entries, item->name->data, item->name->size);
    if (item->tensor) {
        describe_tensor(&description->entries, &item->tensor->info, item->layout);
    } else {
        recall(&description->entries, BYTES);
        instantiate(&description->entries);
    }
    fsdp_emit_text(&description->paths, item->name->data, item->name->size);
    fsdp_emit_op(&description->paths, OP_MARK);
    fsdp_buf_add(&description->paths, item->path->data, item->path->size);
    fsdp_emit_op(&description->paths, OP_TUPLE);
    for (size_t i = 0; i < (item->tensor ? item->layout->count : 1); i++)
        describe_place(&description->storage, item, i, files);
}

void fsdp_dcp_print_opening(fsdp_buf *out)
{
    fsdp_emit_op_with(out, OP_PROTO, 2, 1);
    fsdp_emit_global(out, METADATA_MODULE, "Metadata");
    open_object(out);
    fsdp_emit_string(out, "storage_meta");
    fsdp_emit_global(out, METADATA_MODULE, "StorageMeta");
    open_object(out);
    fsdp_emit_string(out, "save_id");
    fsdp_emit_op_with(out, OP_BINUNICODE, FSDP_SAVE_ID_SIZE, 4);
}

fsdp_status fsdp_dcp_print(fsdp_buf *out, const fsdp_dcp_description *description,
                           const fsdp_save_id *id, fsdp_error *err)
{
    fsdp_dcp_print_opening(out);
    fsdp_buf_text(out, id->text);
    fsdp_emit_string(out, "modules");
    fsdp_emit_op(out, OP_EMPTY_LIST);
    close_object(out);
    for (unsigned i = 0; i < CLASS_COUNT; i++) {
        fsdp_emit_global(out, classes[i].module, classes[i].name);
        fsdp_emit_op_with(out, OP_BINPUT, i, 1);
        fsdp_emit_op(out, OP_POP);
    }
    set_dict(out, "state_dict_metadata", &description->entries);
    set_dict(out, "planner_data", &description->paths);
    set_dict(out, "storage_data", &description->storage);
    if (description->listed.size > 0)
        fsdp_emit_string(out, FSDP_LISTED_NAME);
    fsdp_buf_add(out, description->listed.data, description->listed.size);
    out->failed |= description->listed.failed;
    fsdp_emit_string(out, "version");
    fsdp_emit_string(out, "1.0.0");
    close_object(out);
    fsdp_emit_op(out, OP_STOP);
    return fsdp_buf_check(out, err);
}

void fsdp_dcp_description_free(fsdp_dcp_description *description)
{
    fsdp_buf_free(&description->entries);
    fsdp_buf_free(&description->paths);
    fsdp_buf_free(&description->listed);
    fsdp_buf_free(&description->storage);
}
