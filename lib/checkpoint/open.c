#include "checkpoint/open.h"

#include "checkpoint/detect.h"
#include "util/abi.h"
#include "util/crc.h"

void fsdp_describe_globs(fsdp_buf *call, const char *what, const char *const *globs)
{
    for (; globs && *globs; globs++)
        fsdp_buf_printf(call, "%s '%s', ", what, *globs);
}

void fsdp_describe_selection(fsdp_buf *call, const fsdp_open_options *options)
{
    fsdp_describe_globs(call, "select", (const char *[]){options->select, NULL});
    fsdp_describe_globs(call, "include", options->include);
    fsdp_describe_globs(call, "exclude", options->exclude);
    fsdp_describe_globs(call, "rename", options->rename);
    fsdp_describe_globs(call, "flat layout", (const char *[]){options->flat_layout, NULL});
    if (options->take_rank)
        fsdp_buf_printf(call, "take rank %zu, ", *options->take_rank);
    if (options->flags & FSDP_OPEN_CLEAN_NAMES)
        fsdp_buf_text(call, "clean names, ");
}

static fsdp_status fail_replaced(const char *path, fsdp_error *err)
{
    return fsdp_fail(err, FSDP_ERR_REPLACED, "%s was replaced while being read; try again", path);
}

/* A checksum of which versions of the files are there now. */
static uint64_t stamp_files(const fsdp_checkpoint *checkpoint)
{
    uint64_t crc = 0;

    for (size_t i = 0; i < checkpoint->info.file_count; i++) {
        struct stat now = {0};

        stat(fsdp_checkpoint_file(checkpoint, i), &now);
        crc = fsdp_crc64(crc, &now.st_ino, sizeof now.st_ino);
        crc = fsdp_crc64(crc, &now.st_size, sizeof now.st_size);
        crc = fsdp_crc64(crc, &now.st_mtim, sizeof now.st_mtim);
    }
    return crc;
}

fsdp_status fsdp_check_unchanged(const fsdp_checkpoint *checkpoint, fsdp_error *err)
{
    if (fsdp_comm_world_size(checkpoint->comm) == 1 || stamp_files(checkpoint) == checkpoint->stamp)
        return FSDP_OK;
    return fail_replaced(checkpoint->source.path, err);
}

/* A checksum of all that ranks must see alike to divide a job among them. */
static uint64_t outline(const fsdp_checkpoint *checkpoint)
{
    const fsdp_catalog *catalog = &checkpoint->source.catalog;
    uint64_t crc = checkpoint->info.file_count;

    for (size_t i = 0; i < catalog->entry_count; i++)
        crc = fsdp_crc64(crc, catalog->entries[i].leaf.name, catalog->entries[i].leaf.name_size);
    for (size_t i = 0; i < catalog->tensor_count; i++) {
        const fsdp_tensor *tensor = catalog->tensors[i];
        uint64_t facts[] = {tensor->info.dtype, tensor->layout->count};

        crc = fsdp_crc64(crc, facts, sizeof facts);
        crc = fsdp_crc64(crc, tensor->info.shape, tensor->info.ndim * sizeof(uint64_t));
    }
    return crc;
}

typedef struct {
    const char *path;
    struct stat before; /* on rank 0: the path, before its index was read */
    uint64_t outline;
} opening;

static fsdp_status compare_outline(void *context, size_t rank, fsdp_cursor theirs, fsdp_error *err)
{
    const opening *o = context;

    if (fsdp_take_u64(&theirs) == o->outline)
        return FSDP_OK;
    return fsdp_fail(err, FSDP_ERR_MISMATCH,
                     "rank %zu finds another checkpoint at %s than rank 0; it must be on a "
                     "filesystem that all ranks share, and stay as it is",
                     rank, o->path);
}

/* Without a save id, ranks that opened one file at different times may each have another. */
static bool was_replaced(const opening *o)
{
    struct stat now;

    return S_ISREG(o->before.st_mode) &&
           !(stat(o->path, &now) == 0 && fsdp_same_version(&o->before, &now));
}

static fsdp_status compare_notes(opening *o, fsdp_group *group, fsdp_status mine,
                                 fsdp_checkpoint *checkpoint)
{
    fsdp_buf payload = {.data = (char *)&o->outline, .size = sizeof o->outline};
    fsdp_status st;

    if (mine == FSDP_OK)
        o->outline = outline(checkpoint);
    if (mine == FSDP_OK && group->rank == 0)
        checkpoint->stamp = stamp_files(checkpoint);
    st = fsdp_gather(group, mine, &payload, compare_outline, o);
    if (was_replaced(o))
        st = fail_replaced(o->path, &group->err);
    return fsdp_broadcast(group, st, NULL);
}

/* *format is NULL if the name that arrives is none of ours. */
static fsdp_status share_index(const fsdp_format **format, fsdp_buf *index, fsdp_group *group,
                               const char *path)
{
    fsdp_status st = group->rank == 0 ? fsdp_read_index(format, index, path, &group->err) : FSDP_OK;
    fsdp_buf name = {0};

    if (group->rank == 0 && st == FSDP_OK)
        fsdp_buf_text(&name, (*format)->name);
    st = fsdp_broadcast(group, st, &name);
    if (st == FSDP_OK)
        st = fsdp_broadcast(group, st, index);
    if (group->rank > 0)
        *format = fsdp_format_named(fsdp_buf_string(&name));
    fsdp_buf_free(&name);
    return st;
}

fsdp_status fsdp_group_open(fsdp_checkpoint **out, fsdp_group *group, const char *path,
                            const fsdp_open_options *options)
{
    const fsdp_format *format = NULL;
    opening o = {.path = path};
    fsdp_buf index = {0};
    fsdp_status st;

    *out = NULL;
    if (group->rank == 0 && group->size > 1)
        stat(path, &o.before);
    st = share_index(&format, &index, group, path);
    if (st == FSDP_OK) {
        fsdp_buf_string(&index);
        st = format && !index.failed
                 ? fsdp_open_indexed(out, path, format, &index, options, &group->err)
                 : fsdp_fail_memory(&group->err);
        if (group->size > 1)
            st = compare_notes(&o, group, st, *out);
    }
    fsdp_buf_free(&index);
    if (st != FSDP_OK) {
        fsdp_close(*out);
        *out = NULL;
    }
    return st;
}

fsdp_status fsdp_open_together(fsdp_checkpoint **out, fsdp_comm *comm, double timeout,
                               const char *path, const fsdp_open_options *options, fsdp_error *err)
{
    fsdp_group group = {0};
    fsdp_open_options opts;
    fsdp_buf call = {0};
    fsdp_status st = fsdp_import(&opts, sizeof opts, options, &group.err);

    *out = NULL;
    st = fsdp_group_init(&group, comm, timeout, st);
    if (st == FSDP_OK && (!path || !*path))
        st = fsdp_fail(&group.err, FSDP_ERR_ARGUMENT, "the checkpoint's path is empty");
    if (st == FSDP_OK) {
        fsdp_buf_printf(&call, "open %s (", path);
        fsdp_describe_selection(&call, &opts);
        st = fsdp_buf_check(&call, &group.err);
    }
    st = fsdp_agree_on(&group, st, "%sflags %" PRIu64 ")", fsdp_buf_string(&call), opts.flags);
    fsdp_buf_free(&call);
    if (st == FSDP_OK && path)
        st = fsdp_group_open(out, &group, path, options);
    if (*out) {
        (*out)->comm = comm;
        (*out)->timeout = timeout;
    }
    return fsdp_group_result(&group, st, err);
}

fsdp_status fsdp_open(fsdp_checkpoint **out, const char *path, const fsdp_open_options *options,
                      fsdp_error *err)
{
    return fsdp_open_together(out, NULL, 0, path, options, err);
}
