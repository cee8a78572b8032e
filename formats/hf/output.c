#include "formats/hf/output.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define INDEX "model.safetensors.index.json"
#define INDEX_PREFIX ".fsdp-ckpt.index."
#define JOURNAL_PREFIX ".fsdp-ckpt.journal."
#define PART_PREFIX ".fsdp-ckpt.part"
#define ENDING ".tmp"

static bool is_journal(fsdp_save_id *id, const char *name)
{
    return fsdp_save_id_parse(id, name, JOURNAL_PREFIX, ENDING);
}

static bool is_staged(fsdp_save_id *id, const char *name)
{
    if (strncmp(name, PART_PREFIX, strlen(PART_PREFIX)) != 0)
        return is_journal(id, name);
    name += strlen(PART_PREFIX);
    return fsdp_save_id_parse(id, name + strspn(name, "0123456789"), ".", ENDING);
}

/* No index refers to a hidden name, so whose it is does not matter: the id is empty. */
static fsdp_status read_marker_id(fsdp_save_id *id, const char *directory, fsdp_error *err)
{
    fsdp_buf path = {0}, nothing = {0};
    fsdp_status st;

    *id = (fsdp_save_id){""};
    fsdp_path_join(&path, directory, INDEX);
    st = path.failed ? fsdp_fail_memory(err)
                     : fsdp_os_read_part(&nothing, NULL, path.data, 0, 0, err);
    fsdp_buf_free(&path);
    fsdp_buf_free(&nothing);
    return st;
}

const fsdp_scheme fsdp_hf_scheme = {.marker = INDEX,
                                    .marker_prefix = INDEX_PREFIX,
                                    .is_data_file = is_staged,
                                    .read_marker_id = read_marker_id};

static const char *hidden_path(fsdp_buf *out, const char *directory, const char *prefix,
                               const fsdp_save_id *id)
{
    fsdp_path_join(out, directory, prefix);
    fsdp_buf_printf(out, "%s" ENDING, id->text);
    return fsdp_buf_string(out);
}

/* Appends a journal's line for the file at `path`. A rename changes nothing in it. */
static bool add_line(fsdp_buf *out, const char *path, const char *name)
{
    struct stat info;

    if (lstat(path, &info) != 0)
        return false;
    fsdp_buf_printf(out, "[%ju %jd %jd.%09ld] %s\n", (uintmax_t)info.st_ino, (intmax_t)info.st_size,
                    (intmax_t)info.st_mtim.tv_sec, info.st_mtim.tv_nsec, name);
    return true;
}

static bool is_listed(const fsdp_buf *journal, const char *directory, const char *name)
{
    fsdp_buf path = {0}, line = {0};
    bool listed = journal->size > 0 &&
                  add_line(&line, fsdp_path_join(&path, directory, name), name) && !line.failed &&
                  memmem(journal->data, journal->size, line.data, line.size);

    fsdp_buf_free(&path);
    fsdp_buf_free(&line);
    return listed;
}

/* The journal's merge must be past committing. Does nothing if it has committed. */
static void take_back(const fsdp_buf *journal, const char *directory)
{
    fsdp_buf names = {0}, path = {0};
    fsdp_save_id id;

    if (journal->size > 0 && read_marker_id(&id, directory, NULL) == FSDP_ERR_NOT_FOUND)
        fsdp_os_list(&names, directory, NULL);
    for (const char *name = NULL; (name = fsdp_next_name(&names, name));)
        if (is_listed(journal, directory, name))
            unlink(fsdp_path_join(&path, directory, name));
    fsdp_buf_free(&names);
    fsdp_buf_free(&path);
}

static fsdp_status read_journals(fsdp_buf *out, const fsdp_buf *names, const char *directory,
                                 fsdp_error *err)
{
    fsdp_status st = FSDP_OK;
    fsdp_buf path = {0};
    fsdp_save_id id;

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(names, name));)
        if (is_journal(&id, name))
            st = fsdp_os_read_file(out, fsdp_path_join(&path, directory, name), FSDP_MAX_INDEX_SIZE,
                                   err);
    fsdp_buf_free(&path);
    return st;
}

/* Without its hidden index, a merge that still lives cannot commit. */
static fsdp_status stop_others(const fsdp_buf *names, const char *directory, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;
    fsdp_buf path = {0};
    fsdp_save_id id;

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(names, name));)
        if (is_journal(&id, name) &&
            unlink(hidden_path(&path, directory, INDEX_PREFIX, &id)) != 0 && errno != ENOENT)
            st = fsdp_fail_errno(err, errno, "cannot remove %s", path.data);
    if (st == FSDP_OK)
        st = fsdp_buf_check(&path, err);
    fsdp_buf_free(&path);
    return st;
}

fsdp_status fsdp_hf_check_output(fsdp_report *report, const char *path, bool overwrite,
                                 fsdp_error *err)
{
    fsdp_buf names = {0}, journals = {0};
    struct stat info;
    fsdp_save_id id;
    fsdp_status st;

    if (stat(path, &info) != 0)
        return FSDP_OK;
    st = S_ISDIR(info.st_mode)
             ? fsdp_os_list(&names, path, err)
             : fsdp_fail(err, FSDP_ERR_ARGUMENT, "%s is a file; hf needs a directory", path);
    if (st == FSDP_OK)
        st = read_journals(&journals, &names, path, err);
    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));)
        if (!is_staged(&id, name) && !fsdp_save_id_parse(&id, name, INDEX_PREFIX, ENDING) &&
            !is_listed(&journals, path, name))
            st = fsdp_fail(err, FSDP_ERR_EXISTS,
                           "%s is not empty: it has %s; hf replaces nothing, so choose a new or an "
                           "empty directory",
                           path, name);
    if (st == FSDP_OK)
        st = stop_others(&names, path, err);
    if (st == FSDP_OK)
        take_back(&journals, path);
    fsdp_buf_free(&names);
    fsdp_buf_free(&journals);
    return st;
}

fsdp_status fsdp_hf_stage(fsdp_hf_output *staging, fsdp_files *files, const char *name,
                          fsdp_error *err)
{
    size_t number = 0;
    fsdp_status st = fsdp_intern(&number, &staging->names, name, strlen(name), err);
    char part[80];

    snprintf(part, sizeof part, PART_PREFIX "%zu.%s" ENDING, number, staging->id.text);
    return st == FSDP_OK ? fsdp_files_add(files, staging->directory, part, err) : st;
}

static fsdp_status write_journal(const fsdp_hf_output *staging, const char *path, fsdp_error *err)
{
    fsdp_files *file = NULL;
    fsdp_status st = fsdp_files_new(&file, true, err);

    if (st == FSDP_OK)
        st = fsdp_files_add(file, NULL, path, err);
    if (st == FSDP_OK)
        st = fsdp_files_create(file, 0, err);
    if (st == FSDP_OK)
        st = fsdp_files_write(file, 0, 0, staging->journal.size, staging->journal.data, err);
    if (st == FSDP_OK)
        st = fsdp_files_finish(file, 0, err);
    fsdp_files_free(file);
    if (st != FSDP_OK)
        fsdp_error_prefix(err, "%s", path);
    return st == FSDP_OK ? fsdp_os_sync_directory(staging->directory, err) : st;
}

fsdp_status fsdp_hf_reveal(fsdp_hf_output *staging, const fsdp_files *files, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;
    fsdp_buf path = {0};

    for (size_t i = 0; st == FSDP_OK && i < staging->names.count; i++)
        if (!add_line(&staging->journal, fsdp_files_path(files, i),
                      fsdp_interned_text(&staging->names, i)))
            st = fsdp_fail_errno(err, errno, "%s", fsdp_files_path(files, i));
    hidden_path(&path, staging->directory, JOURNAL_PREFIX, &staging->id);
    if (st == FSDP_OK)
        st = path.failed || staging->journal.failed ? fsdp_fail_memory(err)
                                                    : write_journal(staging, path.data, err);
    for (size_t i = 0; st == FSDP_OK && i < staging->names.count; i++) {
        fsdp_path_join(&path, staging->directory, fsdp_interned_text(&staging->names, i));
        st = path.failed ? fsdp_fail_memory(err)
                         : fsdp_os_rename(fsdp_files_path(files, i), path.data, false, err);
    }
    fsdp_buf_free(&path);
    return st;
}

void fsdp_hf_output_end(fsdp_hf_output *staging)
{
    fsdp_buf path = {0};

    take_back(&staging->journal, staging->directory);
    if (staging->journal.size > 0)
        unlink(hidden_path(&path, staging->directory, JOURNAL_PREFIX, &staging->id));
    fsdp_buf_free(&path);
    fsdp_buf_free(&staging->journal);
    fsdp_interner_free(&staging->names);
}
