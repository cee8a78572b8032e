#include "checkpoint/guard.h"

#include "checkpoint/detect.h"
#include "formats/formats.h"

#include <stdlib.h>
#include <string.h>

static bool is_same_file(const char *path, const struct stat *file)
{
    struct stat info;

    return stat(path, &info) == 0 && info.st_dev == file->st_dev && info.st_ino == file->st_ino;
}

/* Whether `path`, which need not exist, is `outer` or lies somewhere under it. */
static bool is_inside(const char *path, const struct stat *outer)
{
    char *resolved = realpath(path, NULL);
    const char *here = resolved ? resolved : path;
    fsdp_buf parent = {0};
    bool inside =
        is_same_file(here, outer) || (strcmp(fsdp_path_parent(&parent, here), here) != 0 &&
                                      !parent.failed && is_inside(parent.data, outer));

    fsdp_buf_free(&parent);
    free(resolved);
    return inside;
}

/* Whether publishing at `path` would replace or clear away a file that the input links to. */
static bool would_remove(const char *path, const fsdp_scheme *scheme, const char *file)
{
    char *resolved = realpath(file, NULL);
    struct stat output;
    fsdp_buf parent = {0};
    fsdp_save_id id;
    bool removed = false;

    if (resolved && stat(path, &output) == 0)
        removed = scheme ? scheme->is_data_file(&id, fsdp_path_base(resolved)) &&
                               is_same_file(fsdp_path_parent(&parent, resolved), &output)
                         : is_same_file(resolved, &output);
    fsdp_buf_free(&parent);
    free(resolved);
    return removed;
}

fsdp_status fsdp_check_input_is_safe(const fsdp_source *source, const char *path,
                                     const fsdp_scheme *scheme, fsdp_error *err)
{
    struct stat input;
    bool harmed = stat(source->path, &input) == 0 && is_inside(path, &input);

    for (size_t i = 0; !harmed && i < fsdp_files_count(source->files); i++)
        harmed = would_remove(path, scheme, fsdp_files_path(source->files, i));
    if (harmed)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                         "the output %s is the input %s, or part of it; write somewhere else", path,
                         source->path);
    return FSDP_OK;
}

void fsdp_note_what_is_hidden(fsdp_report *report, const char *path)
{
    const fsdp_format *present = NULL;
    fsdp_buf index = {0};
    struct stat info;
    bool hides = stat(path, &info) == 0 && S_ISDIR(info.st_mode) &&
                 fsdp_read_index(&present, &index, path, NULL) == FSDP_OK &&
                 !fsdp_owns_directory(present);

    fsdp_buf_free(&index);
    if (hides)
        fsdp_report_remark(report,
                           "%s still has the files of its %s checkpoint, but now opens as the new "
                           "one; move either elsewhere to read both",
                           path, present->name);
}
