#include "engine/checkpoint.h"

#include "core/abi.h"
#include "engine/recognise.h"
#include "engine/select.h"

#include <stdlib.h>
#include <string.h>

static void fill_info(fsdp_checkpoint *checkpoint, const fsdp_format *format)
{
    const fsdp_catalog *catalog = &checkpoint->source.catalog;
    fsdp_checkpoint_info *info = &checkpoint->info;

    *info = (fsdp_checkpoint_info){.format = format->name,
                                   .kind = catalog->kind,
                                   .world_size = catalog->world_size,
                                   .save_id = catalog->save_id,
                                   .commit_time_ns = catalog->commit_time_ns,
                                   .has_step = catalog->has_step,
                                   .step = catalog->step,
                                   .root = catalog->root,
                                   .metadata = catalog->metadata,
                                   .leaf_count = catalog->entry_count,
                                   .file_count = fsdp_files_count(checkpoint->source.files)};
    info->has_fingerprint = fsdp_catalog_fingerprint(&info->fingerprint, catalog, NULL);
}

static fsdp_status open_source(fsdp_source *source, const char *path, const fsdp_format *format,
                               const fsdp_buf *index, const fsdp_open_options *options,
                               fsdp_error *err)
{
    fsdp_status st;

    source->path = fsdp_arena_string(&source->catalog.arena, path);
    st = source->path ? fsdp_files_new(&source->files, false, err) : fsdp_fail_memory(err);
    if (st == FSDP_OK)
        st = format->open(source, index, err);
    if (st != FSDP_OK)
        return st;
    st = fsdp_select(&source->catalog, options, err);
    if (st != FSDP_OK)
        fsdp_error_prefix(err, "%s", path);
    else if (!(options->flags & FSDP_OPEN_KEEP_UNREADABLE))
        st = fsdp_catalog_check_readable(&source->catalog, err);
    return st;
}

fsdp_status fsdp_open_indexed(fsdp_checkpoint **out, const char *path, const fsdp_format *format,
                              const fsdp_buf *index, const fsdp_open_options *options,
                              fsdp_error *err)
{
    fsdp_open_options opts;
    fsdp_checkpoint *checkpoint;
    fsdp_status st =
        fsdp_import_options(&opts, sizeof opts, options, FSDP_OPEN_KEEP_UNREADABLE, err);

    *out = NULL;
    if (st != FSDP_OK)
        return st;
    checkpoint = calloc(1, sizeof *checkpoint);
    if (!checkpoint)
        return fsdp_fail_memory(err);
    st = open_source(&checkpoint->source, path, format, index, &opts, err);
    if (st != FSDP_OK) {
        fsdp_close(checkpoint);
        return st;
    }
    checkpoint->is_selection = fsdp_selects(&opts);
    fill_info(checkpoint, format);
    *out = checkpoint;
    return FSDP_OK;
}

fsdp_status fsdp_open(fsdp_checkpoint **out, const char *path, const fsdp_open_options *options,
                      fsdp_error *err)
{
    const fsdp_format *format = NULL;
    fsdp_buf index = {0};
    fsdp_status st;

    *out = NULL;
    if (!path || !*path)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "the checkpoint's path is empty");
    st = fsdp_read_index(&format, &index, path, err);
    if (st == FSDP_OK)
        st = fsdp_open_indexed(out, path, format, &index, options, err);
    fsdp_buf_free(&index);
    return st;
}

void fsdp_close(fsdp_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    if (checkpoint->source.ops && checkpoint->source.ops->release)
        checkpoint->source.ops->release(&checkpoint->source);
    fsdp_files_free(checkpoint->source.files);
    fsdp_catalog_free(&checkpoint->source.catalog);
    free(checkpoint);
}

const fsdp_checkpoint_info *fsdp_checkpoint_describe(const fsdp_checkpoint *checkpoint)
{
    return &checkpoint->info;
}

const fsdp_leaf *fsdp_checkpoint_leaf(const fsdp_checkpoint *checkpoint, size_t index)
{
    const fsdp_catalog *catalog = &checkpoint->source.catalog;

    return index < catalog->entry_count ? &catalog->entries[index].leaf : NULL;
}

const fsdp_leaf *fsdp_checkpoint_find(const fsdp_checkpoint *checkpoint, const char *name)
{
    const fsdp_catalog *catalog = &checkpoint->source.catalog;
    fsdp_leaf wanted = {.name = name, .name_size = strlen(name)};
    size_t at = fsdp_catalog_seek(catalog, &wanted);
    const fsdp_entry *first;

    if (at == catalog->entry_count || fsdp_compare_names(&catalog->by_name[at]->leaf, &wanted) != 0)
        return NULL;
    first = catalog->by_name[at];
    while (++at < catalog->entry_count &&
           fsdp_compare_leaves(&catalog->by_name[at]->leaf, &first->leaf) == 0)
        if (catalog->by_name[at] < first)
            first = catalog->by_name[at];
    return &first->leaf;
}

const char *fsdp_checkpoint_file(const fsdp_checkpoint *checkpoint, size_t index)
{
    return index < checkpoint->info.file_count ? fsdp_files_path(checkpoint->source.files, index)
                                               : NULL;
}

fsdp_status fsdp_check_file(fsdp_checkpoint *checkpoint, size_t file, bool thorough,
                            fsdp_error *err)
{
    fsdp_source *source = &checkpoint->source;

    if (!source->ops->check_file)
        return FSDP_OK;
    return fsdp_files_blame(source->files, file,
                            source->ops->check_file(source, file, thorough, err), err);
}
