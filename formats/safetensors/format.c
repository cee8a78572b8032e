/* Recognising and reading a safetensors file. */
#include "formats/formats.h"
#include "formats/safetensors/safetensors.h"

#include <stdlib.h>
#include <string.h>

#define LENGTH_SIZE sizeof(uint64_t)

/* One member of the header. */
typedef struct {
    const char *name;
    const json_t *json;
    uint64_t begin, end;
} member;

/* Where the tensors lie in the file, as it is. */
typedef struct {
    uint64_t start, size;
} data_area;

static uint64_t header_size(const fsdp_glance *glance)
{
    fsdp_cursor in = fsdp_cursor_over(glance->contents.data, glance->contents.size);

    return fsdp_take_u64(&in);
}

static bool recognise(const fsdp_glance *glance)
{
    const fsdp_buf *start = &glance->contents;

    if (glance->is_directory || start->size <= LENGTH_SIZE)
        return false;
    return (start->data[LENGTH_SIZE] == '{' && header_size(glance) <= FSDP_ST_MAX_HEADER_SIZE) ||
           (start->data[LENGTH_SIZE - 2] == '\0' &&
            memmem(start->data, start->size, "\"data_offsets\"", 14));
}

static fsdp_status read_index(fsdp_buf *out, const fsdp_glance *glance, fsdp_error *err)
{
    uint64_t size = header_size(glance);
    fsdp_status st;

    if (size > FSDP_ST_MAX_HEADER_SIZE)
        return fsdp_damaged(err, "%s: its header claims %" PRIu64 " bytes; the limit is %d",
                            glance->path, size, FSDP_ST_MAX_HEADER_SIZE);
    st = fsdp_os_read_part(out, NULL, glance->path, LENGTH_SIZE, size, err);
    if (st == FSDP_OK && out->size < size)
        return fsdp_damaged(err, "%s: the file is truncated within its header", glance->path);
    return st;
}

static fsdp_status read_piece(fsdp_source *source, fsdp_request *request, fsdp_error *err)
{
    uint64_t offset = *(const uint64_t *)request->tensor->stored;

    return fsdp_files_read(source->files, 0, offset + request->offset, request->size, request->data,
                           err);
}

static fsdp_status check_file(fsdp_source *source, size_t file, bool thorough, fsdp_error *err)
{
    uint64_t expected = *(const uint64_t *)source->state, size = 0;
    fsdp_status st = fsdp_files_size(&size, source->files, file, err);

    if (st == FSDP_OK && size != expected)
        return fsdp_damaged(err, "the file is %s: it has %" PRIu64 " bytes, not %" PRIu64,
                            size < expected ? "truncated" : "too long", size, expected);
    return st;
}

static fsdp_status read_tensor(fsdp_node **out, fsdp_arena *arena, const member *m, data_area data,
                               fsdp_error *err)
{
    const char *dtype = json_string_value(json_object_get(m->json, "dtype"));
    const json_t *dims = json_object_get(m->json, "shape");
    uint64_t shape[FSDP_MAX_DIMS], offset = data.start + m->begin;
    fsdp_tensor *tensor;
    fsdp_status st;
    size_t ndim;

    if (!dtype || (!fsdp_json_dims(shape, &ndim, dims) && ndim <= FSDP_MAX_DIMS))
        return fsdp_damaged(err, "its dtype or shape is malformed");
    if (fsdp_st_dtype_named(dtype) == FSDP_DTYPE_INVALID)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "its dtype, %s, is not supported; exclude it",
                         dtype);
    st = fsdp_tensor_new(&tensor, arena, fsdp_st_dtype_named(dtype), ndim, shape, err);
    if (st != FSDP_OK)
        return st;
    if (tensor->info.bytes != m->end - m->begin)
        return fsdp_damaged(err, "it is %s, but has %" PRIu64 " bytes",
                            fsdp_show_tensor(tensor).text, m->end - m->begin);
    if (m->end > data.size)
        return fsdp_damaged(err, "the file is truncated");
    tensor->stored = fsdp_arena_copy(arena, &offset, sizeof offset);
    st = tensor->stored ? fsdp_layout_whole(&tensor->layout, arena, ndim, shape, 0, err)
                        : fsdp_fail_memory(err);
    return st == FSDP_OK ? fsdp_node_made(out, fsdp_node_new_tensor(arena, tensor), err) : st;
}

static fsdp_status add_tensor(member *m, fsdp_source *source, data_area data, fsdp_error *err)
{
    const json_t *offsets = json_object_get(m->json, "data_offsets");
    fsdp_arena *arena = &source->catalog.arena;
    fsdp_status st = FSDP_OK;
    fsdp_node *node = NULL;
    fsdp_error cause;

    if (!fsdp_json_size(&m->begin, json_array_get(offsets, 0)) ||
        !fsdp_json_size(&m->end, json_array_get(offsets, 1)) || m->end < m->begin)
        return fsdp_damaged(err, "tensor '%s' has malformed data_offsets", m->name);
    if (read_tensor(&node, arena, m, data, &cause) != FSDP_OK) {
        fsdp_error_prefix(&cause, "%s", source->path);
        st = fsdp_node_unreadable(&node, arena, &cause, err);
    }
    if (st == FSDP_OK &&
        !fsdp_node_add(arena, source->catalog.root,
                       fsdp_node_new_text(arena, FSDP_NODE_STRING, m->name, strlen(m->name)), node))
        return fsdp_fail_memory(err);
    return st;
}

static int by_place(const void *left, const void *right)
{
    const member *a = left, *b = right;

    return a->begin != b->begin ? fsdp_order(a->begin, b->begin) : fsdp_order(a->end, b->end);
}

/* The format demands that tensors follow each other without gap or overlap. */
static fsdp_status check_packing(uint64_t *end, member *members, size_t count, fsdp_error *err)
{
    *end = 0;
    qsort(members, count, sizeof *members, by_place);
    for (size_t i = 0; i < count; i++) {
        if (members[i].begin != *end)
            return fsdp_damaged(
                err, "tensor '%s' starts at byte %" PRIu64 " of the data, not at %" PRIu64,
                members[i].name, members[i].begin, *end);
        *end = members[i].end;
    }
    return FSDP_OK;
}

static fsdp_status add_tensors(fsdp_source *source, json_t *header, data_area data, fsdp_error *err)
{
    member *members = calloc(json_object_size(header) + 1, sizeof *members);
    uint64_t *file_size = fsdp_arena_alloc(&source->catalog.arena, 1, sizeof *file_size);
    fsdp_status st = members && file_size ? FSDP_OK : fsdp_fail_memory(err);
    size_t count = 0;

    source->state = file_size;
    for (void *at = json_object_iter(header); st == FSDP_OK && at;
         at = json_object_iter_next(header, at)) {
        members[count] =
            (member){.name = json_object_iter_key(at), .json = json_object_iter_value(at)};
        if (strcmp(members[count].name, FSDP_ST_METADATA) != 0)
            st = add_tensor(&members[count++], source, data, err);
    }
    if (st == FSDP_OK)
        st = check_packing(file_size, members, count, err);
    if (st == FSDP_OK)
        *file_size += data.start;
    free(members);
    return st;
}

static fsdp_status read_header(fsdp_source *source, json_t *header, data_area data, fsdp_error *err)
{
    json_t *metadata = json_object_get(header, FSDP_ST_METADATA);
    fsdp_catalog *catalog = &source->catalog;
    fsdp_status st =
        fsdp_node_made(&catalog->root, fsdp_node_new(&catalog->arena, FSDP_NODE_DICT), err);

    if (!json_is_object(header))
        return fsdp_damaged(err, "its header is not a JSON object");
    /* Its tensors would pass for whole ones. */
    if (json_object_get(metadata, "DCP_SHARDING_INFO"))
        return fsdp_fail(
            err, FSDP_ERR_UNSUPPORTED,
            "it is one shard from DCP's HuggingFaceStorageWriter, which this release cannot read");
    if (st == FSDP_OK && metadata && !json_is_null(metadata))
        st = fsdp_json_to_strings(&catalog->metadata, &catalog->arena, metadata, err);
    return st == FSDP_OK ? add_tensors(source, header, data, err) : st;
}

/* The index was read through another descriptor, perhaps by another rank. */
static fsdp_status check_same_file(fsdp_source *source, const fsdp_buf *index, fsdp_error *err)
{
    char *now = malloc(index->size + 1);
    fsdp_status st = now ? fsdp_files_read(source->files, 0, LENGTH_SIZE, index->size, now, err)
                         : fsdp_fail_memory(err);

    if (st == FSDP_OK && memcmp(now, index->data, index->size) != 0)
        st = fsdp_fail(err, FSDP_ERR_REPLACED, "it was replaced while being read; try again");
    free(now);
    return st;
}

static fsdp_status open_source(fsdp_source *source, const fsdp_buf *index, fsdp_error *err)
{
    static const fsdp_source_ops ops = {.read = read_piece, .check_file = check_file};
    uint64_t start = LENGTH_SIZE + index->size, size = 0;
    json_t *header = NULL;
    fsdp_status st = fsdp_files_add(source->files, NULL, source->path, err);

    source->ops = &ops;
    source->unchecked = true;
    source->catalog.kind = FSDP_KIND_FULL;
    if (st == FSDP_OK)
        st = fsdp_json_parse(&header, index->data, index->size, err);
    if (st == FSDP_OK)
        st = check_same_file(source, index, err);
    if (st == FSDP_OK)
        st = fsdp_files_size(&size, source->files, 0, err);
    if (st == FSDP_OK)
        st = read_header(source, header, (data_area){start, size - fsdp_min(start, size)}, err);
    if (st != FSDP_OK)
        fsdp_error_prefix(err, "%s", source->path);
    json_decref(header);
    return st;
}

const fsdp_format fsdp_safetensors_format = {.name = "safetensors",
                                             .recognise = recognise,
                                             .read_index = read_index,
                                             .open = open_source,
                                             .create = fsdp_st_create,
                                             .endings =
                                                 (const char *const[]){".safetensors", NULL}};
