#include "checkpoint/guard.h"

#include "checkpoint/detect.h"
#include "formats/formats.h"

static bool is_at(const char *path, const fsdp_file_info *file)
{
    fsdp_file_info info = fsdp_storage_info(path);

    return fsdp_same_file(&info, file);
}

/* Without symbolic links, if it exists. */
static fsdp_path resolved(const char *path)
{
    const fsdp_filesystem *filesystem = fsdp_driver_for(path)->filesystem;
    fsdp_path real;

    return filesystem && filesystem->resolve(&real, path, NULL) == FSDP_OK ? real
                                                                           : fsdp_path_of(path);
}

/* Whether `path`, which need not exist, is `outer` or lies somewhere under it. */
static bool is_inside(const char *path, const fsdp_file_info *outer)
{
    fsdp_path here = resolved(path);

    for (; !is_at(here.text, outer); here = resolved(here.text))
        if (!fsdp_path_ascend(&here))
            return false;
    return true;
}

/* Whether publishing at `output` would replace or clear away a file that the input links to. */
static bool would_remove(const fsdp_file_info *output, const fsdp_scheme *scheme, const char *file)
{
    fsdp_path real = resolved(file);
    fsdp_save_id id;

    if (!scheme)
        return is_at(real.text, output);
    return scheme->is_data_file(&id, fsdp_path_base(real.text)) &&
           is_at(fsdp_path_above(real.text).text, output);
}

fsdp_status fsdp_check_input_is_safe(const fsdp_source *source, const char *path,
                                     const fsdp_scheme *scheme, fsdp_error *err)
{
    fsdp_file_info input = fsdp_storage_info(source->path), output = fsdp_storage_info(path);
    bool harmed = is_inside(path, &input);

    for (size_t i = 0;
         !harmed && output.type != FSDP_NO_FILE && i < fsdp_files_count(source->files); i++)
        harmed = would_remove(&output, scheme, fsdp_files_path(source->files, i));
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
    bool hides = fsdp_storage_info(path).type == FSDP_DIRECTORY &&
                 fsdp_read_index(&present, &index, path, NULL) == FSDP_OK &&
                 !fsdp_owns_directory(present);

    fsdp_buf_free(&index);
    if (hides)
        fsdp_report_remark(report,
                           "%s still has the files of its %s checkpoint, but now opens as the new "
                           "one; move either elsewhere to read both",
                           path, present->name);
}
