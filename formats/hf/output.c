#include "formats/hf/output.h"

#include <string.h>

#define INDEX "model.safetensors.index.json"
#define INDEX_PREFIX ".fsdp-ckpt.index."
#define JOURNAL_PREFIX ".fsdp-ckpt.journal."
#define PART_PREFIX ".fsdp-ckpt.part"
#define ENDING ".tmp"

static bool is_journal(fsdp_save_id *id, const char *name)
{
    return fsdp_save_id_parse(id, name, JOURNAL_PREFIX, ENDING);
}

static bool is_hidden(fsdp_save_id *id, const char *name)
{
    if (strncmp(name, PART_PREFIX, strlen(PART_PREFIX)) != 0)
        return is_journal(id, name);
    name += strlen(PART_PREFIX);
    return fsdp_save_id_parse(id, name + strspn(name, "0123456789"), ".", ENDING);
}

/* No index refers to a hidden name, so whose it is does not matter: the id is empty. */
static fsdp_status read_marker_id(fsdp_save_id *id, const char *path, fsdp_error *err)
{
    fsdp_file_info info;

    *id = (fsdp_save_id){""};
    return fsdp_storage_stat(&info, path, err);
}

const fsdp_scheme fsdp_hf_scheme = {.marker = INDEX,
                                    .marker_prefix = INDEX_PREFIX,
                                    .is_data_file = is_hidden,
                                    .read_marker_id = read_marker_id};

static fsdp_path hidden_path(const char *directory, const char *prefix, const fsdp_save_id *id)
{
    return fsdp_path_in(directory, "%s%s" ENDING, prefix, id->text);
}

/* Appends a journal's line for the file at `path`. Publishing it changes nothing in the line. */
static fsdp_status add_line(fsdp_buf *out, const char *path, const char *name, fsdp_error *err)
{
    fsdp_file_info info;
    fsdp_status st = fsdp_storage_stat(&info, path, err);

    if (st == FSDP_OK)
        fsdp_buf_printf(out, "[%s] %s\n", info.is_link ? "link" : info.version.text, name);
    return st == FSDP_OK ? fsdp_buf_check(out, err) : st;
}

static bool is_listed(const fsdp_buf *journal, const char *directory, const char *name)
{
    fsdp_buf line = {0};
    bool listed =
        journal->size > 0 &&
        add_line(&line, fsdp_path_in(directory, "%s", name).text, name, NULL) == FSDP_OK &&
        memmem(journal->data, journal->size, line.data, line.size);

    fsdp_buf_free(&line);
    return listed;
}

/* The journal's merge must be past committing. Does nothing if it has committed. */
static void take_back(const fsdp_buf *journal, const char *directory)
{
    fsdp_buf names = {0};

    if (journal->size > 0 && fsdp_storage_lacks(fsdp_path_in(directory, INDEX).text))
        fsdp_storage_list(&names, directory, NULL);
    for (const char *name = NULL; (name = fsdp_next_name(&names, name));)
        if (is_listed(journal, directory, name))
            fsdp_storage_remove(fsdp_path_in(directory, "%s", name).text, NULL);
    fsdp_buf_free(&names);
}

fsdp_status fsdp_hf_check_output(fsdp_report *report, const char *path, bool overwrite,
                                 fsdp_error *err)
{
    fsdp_buf names = {0}, journals = {0};
    fsdp_file_info info;
    fsdp_save_id id;
    fsdp_status st;

    if (fsdp_storage_stat(&info, path, NULL) != FSDP_OK)
        return FSDP_OK;
    st = info.type == FSDP_DIRECTORY
             ? fsdp_storage_list(&names, path, err)
             : fsdp_fail(err, FSDP_ERR_ARGUMENT, "%s is a file; hf needs a directory", path);
    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));)
        if (is_journal(&id, name))
            st = fsdp_storage_read(&journals, fsdp_path_in(path, "%s", name).text,
                                   FSDP_MAX_INDEX_SIZE, err);
    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));)
        if (!is_hidden(&id, name) && !fsdp_save_id_parse(&id, name, INDEX_PREFIX, ENDING) &&
            !is_listed(&journals, path, name))
            st = fsdp_fail(err, FSDP_ERR_EXISTS,
                           "%s is not empty: it has %s; hf replaces nothing, so choose a new or an "
                           "empty directory",
                           path, name);
    /* Without its hidden index, a merge that still lives cannot commit. */
    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));)
        if (is_journal(&id, name))
            st = fsdp_storage_fence(hidden_path(path, INDEX_PREFIX, &id).text, err);
    if (st == FSDP_OK)
        take_back(&journals, path);
    fsdp_buf_free(&names);
    fsdp_buf_free(&journals);
    return st;
}

fsdp_status fsdp_hf_add_part(fsdp_hf_output *output, fsdp_files *files, const char *name,
                             fsdp_error *err)
{
    size_t number = 0;
    fsdp_status st = fsdp_intern(&number, &output->names, name, strlen(name), err);
    fsdp_path part =
        fsdp_path_in(output->directory, PART_PREFIX "%zu.%s" ENDING, number, output->id.text);

    if (st == FSDP_OK)
        st = fsdp_storage_reserve(part.text, fsdp_path_in(output->directory, "%s", name).text, err);
    return st == FSDP_OK ? fsdp_files_add(files, NULL, part.text, err) : st;
}

fsdp_status fsdp_hf_publish_parts(fsdp_hf_output *output, const fsdp_files *files, fsdp_error *err)
{
    const char *directory = output->directory;
    fsdp_status st = FSDP_OK;

    for (size_t i = 0; st == FSDP_OK && i < output->names.count; i++)
        st = add_line(&output->journal, fsdp_files_path(files, i),
                      fsdp_interned_text(&output->names, i), err);
    if (st == FSDP_OK)
        st = fsdp_storage_write(hidden_path(directory, JOURNAL_PREFIX, &output->id).text,
                                &output->journal, err);
    if (st == FSDP_OK)
        st = fsdp_storage_sync(directory, err);
    for (size_t i = 0; st == FSDP_OK && i < output->names.count; i++)
        st = fsdp_driver_for(directory)->publish(
            fsdp_files_path(files, i),
            fsdp_path_in(directory, "%s", fsdp_interned_text(&output->names, i)).text, false, err);
    if (st == FSDP_ERR_NOT_FOUND)
        return fsdp_fail(err, FSDP_ERR_REPLACED,
                         "another save, or a prune, removed the new files in %s", directory);
    return st;
}

void fsdp_hf_output_end(fsdp_hf_output *output)
{
    take_back(&output->journal, output->directory);
    if (output->journal.size > 0)
        fsdp_storage_remove(hidden_path(output->directory, JOURNAL_PREFIX, &output->id).text, NULL);
    fsdp_buf_free(&output->journal);
    fsdp_interner_free(&output->names);
}
