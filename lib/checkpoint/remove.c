#include "checkpoint/remove.h"

#include "checkpoint/commit.h"
#include "formats/formats.h"
#include "formats/hdf5/envelope.h"

#include <string.h>
#include <unistd.h>

/* Of a file's name, so much fits into its hidden one. */
#define MAX_NAME 200
#define HIDDEN_TAIL ((size_t)2 * (1 + FSDP_SAVE_ID_SIZE) + sizeof FSDP_PRUNED_ENDING - 1)

static const fsdp_scheme *native_scheme(void)
{
    return fsdp_hdf5_format.scheme;
}

static fsdp_status remove_in(const char *directory, const char *name, fsdp_error *err)
{
    fsdp_buf path = {0};
    fsdp_status st;

    fsdp_path_join(&path, directory, name);
    st = path.failed ? fsdp_fail_memory(err) : fsdp_os_remove(path.data, err);
    fsdp_buf_free(&path);
    return st;
}

static fsdp_status remove_save(const char *directory, const char *marker, const fsdp_save_id *id,
                               const fsdp_buf *names, fsdp_error *err)
{
    fsdp_status st = fsdp_os_sync_directory(directory, err);
    fsdp_save_id owner;

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(names, name));)
        if (native_scheme()->is_data_file(&owner, name) && strcmp(owner.text, id->text) == 0)
            st = remove_in(directory, name, err);
    if (st == FSDP_OK)
        st = fsdp_os_sync_directory(directory, err);
    return st == FSDP_OK ? remove_in(directory, marker, err) : st;
}

/* Gives a name back to what a save committed just before it was renamed, unless a later save has
 * the name by now. */
static fsdp_status put_back(const char *renamed, const char *path, fsdp_error *err)
{
    fsdp_status st = fsdp_os_rename(renamed, path, false, err);

    return st == FSDP_ERR_EXISTS || st == FSDP_ERR_REPLACED ? fsdp_os_remove(renamed, err) : st;
}

static fsdp_status finish_marker(const char *directory, const char *name, const fsdp_save_id *id,
                                 const fsdp_buf *names, fsdp_error *err)
{
    fsdp_buf renamed = {0}, marker = {0}, text = {0};
    fsdp_save_id own;
    fsdp_status st;

    fsdp_path_join(&renamed, directory, name);
    fsdp_path_join(&marker, directory, native_scheme()->marker);
    st = renamed.failed || marker.failed
             ? fsdp_fail_memory(err)
             : fsdp_os_read_file(&text, renamed.data, FSDP_MAX_INDEX_SIZE, err);
    if (st == FSDP_OK && fsdp_envelope_id(&own, text.data, text.size, NULL) == FSDP_OK &&
        strcmp(own.text, id->text) != 0)
        st = put_back(renamed.data, marker.data, err);
    else if (st == FSDP_OK)
        st = remove_save(directory, name, id, names, err);
    fsdp_buf_free(&renamed);
    fsdp_buf_free(&marker);
    fsdp_buf_free(&text);
    return st == FSDP_ERR_NOT_FOUND ? FSDP_OK : st;
}

/* Step 3, for every renamed marker in the directory. */
static fsdp_status sweep(const char *directory, fsdp_error *err)
{
    fsdp_buf names = {0};
    fsdp_status st = fsdp_os_list(&names, directory, err);
    fsdp_save_id id;

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));)
        if (fsdp_save_id_parse(&id, name, native_scheme()->marker_prefix, FSDP_PRUNED_ENDING))
            st = finish_marker(directory, name, &id, &names, err);
    fsdp_buf_free(&names);
    if (st == FSDP_OK)
        rmdir(directory);
    return st == FSDP_ERR_IO && access(directory, F_OK) != 0 ? FSDP_OK : st;
}

/* Spares a checkpoint that a save has replaced since it was listed. */
static bool spare_if_replaced(fsdp_found *found, const char *commit)
{
    struct stat now;

    if (stat(commit, &now) != 0 || fsdp_same_version(&found->commit, &now))
        return false;
    found->saved.removed = false;
    found->saved.note = "a save has just replaced it";
    return true;
}

/* Step 2. Nothing happens if another prune was quicker. */
static fsdp_status withdraw(fsdp_found *found, fsdp_buf *commit, fsdp_buf *renamed, fsdp_error *err)
{
    fsdp_status st;

    if (commit->failed || renamed->failed)
        return fsdp_fail_memory(err);
    if (spare_if_replaced(found, fsdp_buf_string(commit)))
        return FSDP_OK;
    st = fsdp_os_rename(commit->data, fsdp_buf_string(renamed), true, err);
    if (st == FSDP_OK && spare_if_replaced(found, renamed->data))
        st = put_back(renamed->data, commit->data, err);
    return st == FSDP_ERR_REPLACED ? FSDP_OK : st;
}

static fsdp_status remove_directory(fsdp_found *found, fsdp_error *err)
{
    fsdp_buf marker = {0}, renamed = {0};
    fsdp_status st = FSDP_OK;

    fsdp_path_join(&marker, found->saved.path, native_scheme()->marker);
    fsdp_path_join(&renamed, found->saved.path, native_scheme()->marker_prefix);
    fsdp_buf_printf(&renamed, "%s" FSDP_PRUNED_ENDING, found->id.text);
    if (found->saved.condition == FSDP_COMPLETE)
        st = withdraw(found, &marker, &renamed, err);
    fsdp_buf_free(&marker);
    fsdp_buf_free(&renamed);
    return st == FSDP_OK && found->saved.removed ? sweep(found->saved.path, err) : st;
}

/* Unless that version is there for sure, it is left to fsdp_finish_removals(). */
static fsdp_status remove_file(fsdp_found *found, const char *root, fsdp_error *err)
{
    fsdp_buf path = {0}, hidden = {0};
    fsdp_save_id own;
    struct stat moved;
    fsdp_status st = fsdp_save_id_new(&own, err);

    fsdp_buf_text(&path, found->saved.path);
    fsdp_path_join(&hidden, root, ".");
    if (st == FSDP_OK) {
        fsdp_buf_printf(&hidden, "%.*s.%s.%s" FSDP_PRUNED_ENDING, MAX_NAME, found->saved.name,
                        found->id.text, own.text);
        st = withdraw(found, &path, &hidden, err);
    }
    if (st == FSDP_OK && stat(hidden.data, &moved) == 0 &&
        fsdp_same_version(&found->commit, &moved))
        st = fsdp_os_remove(hidden.data, err);
    fsdp_buf_free(&path);
    fsdp_buf_free(&hidden);
    return st;
}

fsdp_status fsdp_remove_checkpoint(fsdp_found *found, const char *root, fsdp_error *err)
{
    fsdp_buf record = {0};

    unlink(fsdp_damage_record_path(&record, found->saved.path, found->is_directory)); /* void */
    fsdp_buf_free(&record);
    return found->is_directory ? remove_directory(found, err) : remove_file(found, root, err);
}

/* Returns the size of the file's own name, which follows the dot; 0 if `name` is not such a one. */
static size_t parse_hidden_name(fsdp_save_id *chosen, const char *name)
{
    size_t size = strlen(name);
    char id[1 + FSDP_SAVE_ID_SIZE + 1] = "";
    const char *tail;

    if (name[0] != '.' || size <= 1 + HIDDEN_TAIL)
        return 0;
    tail = name + size - HIDDEN_TAIL;
    memcpy(id, tail, sizeof id - 1);
    return fsdp_save_id_parse(chosen, tail + strlen(id), ".", FSDP_PRUNED_ENDING) &&
                   fsdp_save_id_parse(chosen, id, ".", "")
               ? size - 1 - HIDDEN_TAIL
               : 0;
}

static fsdp_status finish_file(const char *root, const char *name, size_t size,
                               const fsdp_save_id *chosen, fsdp_error *err)
{
    fsdp_buf hidden = {0}, path = {0};
    fsdp_arena arena = {0};
    fsdp_found found;
    fsdp_status st;

    fsdp_path_join(&hidden, root, name);
    fsdp_path_join(&path, root, "");
    fsdp_buf_printf(&path, "%.*s", (int)size, name + 1);
    st = hidden.failed || path.failed ? fsdp_fail_memory(err)
                                      : fsdp_examine(&found, &arena, hidden.data, err);
    if (st == FSDP_OK)
        st = strcmp(found.id.text, chosen->text) == 0
                 ? fsdp_os_remove(hidden.data, err)
                 : put_back(hidden.data, fsdp_buf_string(&path), err);
    fsdp_arena_free(&arena);
    fsdp_buf_free(&hidden);
    fsdp_buf_free(&path);
    return st;
}

fsdp_status fsdp_finish_removals(const char *root, fsdp_error *err)
{
    fsdp_buf names = {0};
    fsdp_status st = fsdp_os_list(&names, root, err);
    fsdp_save_id chosen;

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));) {
        size_t size = parse_hidden_name(&chosen, name);

        if (size > 0)
            st = finish_file(root, name, size, &chosen, err);
    }
    fsdp_buf_free(&names);
    return st;
}
