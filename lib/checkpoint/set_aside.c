#include "checkpoint/set_aside.h"

#include "checkpoint/list.h"
#include "formats/formats.h"

#include <string.h>

#define DIGITS "0123456789"

static bool is_abandoned(const fsdp_found *found, const fsdp_history *history)
{
    for (const fsdp_found *f = history->entries; f < history->entries + history->count; f++)
        if (fsdp_abandons(f, found) && fsdp_in_one_series(f->saved.name, found->saved.name))
            return true;
    /* The run resumed from before this snapshot of the weights, which it could not resume from. */
    return found->is_trainers && !found->saved.has_optimizer && history->latest &&
           history->latest->saved.has_optimizer && history->latest->saved.has_step &&
           history->latest->saved.step < found->saved.step;
}

/* A native save clears an unfinished one of its own kind, but cannot share another format's
 * directory. */
static bool is_unsound(const fsdp_found *found)
{
    return found->saved.condition == FSDP_DAMAGED ||
           (found->saved.condition == FSDP_INCOMPLETE && fsdp_owns_directory(found->format) &&
            !found->format->is_native);
}

static bool is_taken(const char *path)
{
    fsdp_file_info info = fsdp_storage_info(path);

    return info.type != FSDP_NO_FILE || info.is_link;
}

/* A path that is free: the checkpoint's name, with a number after it if need be. */
static fsdp_path choose_place(const char *directory, const char *name)
{
    fsdp_path place = fsdp_path_in(directory, "%s", name);

    for (size_t number = 2; is_taken(place.text); number++)
        place = fsdp_path_in(directory, "%s.%zu", name, number);
    return place;
}

static fsdp_status sync_place(const char *place, fsdp_error *err)
{
    return fsdp_storage_sync_upwards(fsdp_path_above(place).text, 1, err);
}

/* Removes the one file or the marker, once the copy is durable. Another job may have set it aside
 * too, and saved in its place. */
static fsdp_status remove_original(const fsdp_found *found, const char *path, const char *place,
                                   fsdp_error *err)
{
    fsdp_status st = sync_place(place, err);
    fsdp_version_token now = fsdp_storage_info(path).version;

    if (st == FSDP_OK && now.text[0] && !fsdp_same_version(&found->commit.version, &now))
        return fsdp_fail(err, FSDP_ERR_EXISTS, "another job has written %s meanwhile", path);
    return st == FSDP_OK ? fsdp_storage_remove(path, err) : st;
}

static bool is_its_file(const char *name, const fsdp_path *record)
{
    fsdp_save_id id;

    return FSDP_NATIVE->scheme->is_data_file(&id, name) ||
           strcmp(name, fsdp_path_base(record->text)) == 0;
}

static fsdp_status copy_into(const char *place, const char *directory, const char *name,
                             fsdp_error *err)
{
    return fsdp_driver_for(place)->copy(fsdp_path_in(directory, "%s", name).text,
                                        fsdp_path_in(place, "%s", name).text, err);
}

static fsdp_status move_files(const fsdp_found *found, const char *place, fsdp_error *err)
{
    const char *path = found->saved.path, *marker = FSDP_NATIVE->scheme->marker;
    fsdp_path record = fsdp_damage_record_path(path, true);
    fsdp_buf names = {0};
    fsdp_status st = fsdp_storage_list(&names, path, err);

    if (st == FSDP_OK)
        st = fsdp_storage_make_directories(&(size_t){0}, place, err);
    if (st == FSDP_OK)
        st = copy_into(place, path, marker, err);
    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));)
        if (is_its_file(name, &record))
            st = copy_into(place, path, name, err);
    if (st == FSDP_OK)
        st = fsdp_storage_sync(place, err);
    if (st == FSDP_OK)
        st = remove_original(found, fsdp_path_in(path, "%s", marker).text, place, err);
    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));)
        if (is_its_file(name, &record))
            st = fsdp_storage_remove(fsdp_path_in(path, "%s", name).text, err);
    fsdp_buf_free(&names);
    return st;
}

static fsdp_status move_file(const fsdp_found *found, const char *place, fsdp_error *err)
{
    const char *path = found->saved.path;
    fsdp_status st = fsdp_driver_for(path)->copy(path, place, err);

    if (st == FSDP_OK)
        st = remove_original(found, path, place, err);
    if (st == FSDP_OK)
        fsdp_storage_remove(fsdp_damage_record_path(path, false).text, NULL);
    return st;
}

/* What it leads to stays where it is. */
static fsdp_status move_link(const char *path, const char *place, fsdp_error *err)
{
    const fsdp_filesystem *filesystem = fsdp_driver_for(path)->filesystem;
    fsdp_path target;
    fsdp_status st = filesystem->resolve(&target, path, err);

    if (st == FSDP_OK)
        st = filesystem->symlink(target.text, place, err);
    if (st == FSDP_OK)
        st = sync_place(place, err);
    return st == FSDP_OK ? fsdp_storage_remove(path, err) : st;
}

static fsdp_status move_checkpoint(const fsdp_found *found, const char *place, fsdp_error *err)
{
    if (found->info.is_link)
        return move_link(found->saved.path, place, err);
    if (!found->is_directory)
        return move_file(found, place, err);
    if (found->format->is_native)
        return move_files(found, place, err);
    /* The names of another format's files are not ours to know. */
    return fsdp_storage_move(found->saved.path, place, err);
}

/* A link such as "best" stands for that checkpoint, not for the next one at its path. */
static fsdp_status redirect_link(const char *link, const char *place, fsdp_error *err)
{
    fsdp_path target = fsdp_path_in(FSDP_SET_ASIDE, "%s", fsdp_path_base(place));
    fsdp_status st = fsdp_storage_remove(link, err);

    return st == FSDP_OK ? fsdp_driver_for(link)->filesystem->symlink(target.text, link, err) : st;
}

/* Appends the paths of the symbolic links in `root` that lead to it. */
static fsdp_status find_links(fsdp_buf *links, const fsdp_found *found, const char *root,
                              fsdp_error *err)
{
    fsdp_buf names = {0};
    fsdp_status st =
        fsdp_driver_for(root)->filesystem ? fsdp_storage_list(&names, root, err) : FSDP_OK;

    for (const char *name = NULL; (name = fsdp_next_name(&names, name));) {
        fsdp_path path = fsdp_path_in(root, "%s", name);
        fsdp_file_info info = fsdp_storage_info(path.text);

        if (info.is_link && fsdp_same_file(&info, &found->info))
            fsdp_buf_add(links, path.text, strlen(path.text) + 1);
    }
    fsdp_buf_free(&names);
    return st == FSDP_OK ? fsdp_buf_check(links, err) : st;
}

static fsdp_status move(fsdp_report *report, const fsdp_found *found, const char *root,
                        fsdp_error *err)
{
    const char *what =
        is_unsound(found) ? fsdp_condition_name(found->saved.condition) : "abandoned";
    fsdp_path directory = fsdp_path_in(root, FSDP_SET_ASIDE);
    fsdp_path place = choose_place(directory.text, found->saved.name);
    fsdp_buf links = {0};
    fsdp_status st = is_unsound(found) ? FSDP_OK : find_links(&links, found, root, err);

    if (st == FSDP_OK)
        st = fsdp_storage_make_directories(&(size_t){0}, directory.text, err);
    if (st == FSDP_OK)
        st = move_checkpoint(found, place.text, err);
    for (const char *link = NULL; st == FSDP_OK && (link = fsdp_next_name(&links, link));)
        st = redirect_link(link, place.text, err);
    if (st == FSDP_OK)
        fsdp_report_remark(report, "the %s checkpoint that was at %s is now at %s", what,
                           found->saved.path, place.text);
    else
        fsdp_error_prefix(err, "cannot set aside the %s checkpoint %s", what, found->saved.path);
    fsdp_buf_free(&links);
    return st;
}

static bool is_movable(const fsdp_found *found, bool is_directory)
{
    return found->saved.format && found->format && (!found->info.is_link || is_unsound(found)) &&
           found->is_directory == is_directory && found->saved.name[0] != '.' &&
           (!is_directory || fsdp_owns_directory(found->format));
}

fsdp_status fsdp_set_aside(fsdp_report *report, const char *path, bool is_directory,
                           fsdp_error *err)
{
    fsdp_path bare = is_directory ? fsdp_path_trimmed(path) : fsdp_path_of(path);
    fsdp_path root = fsdp_path_above(path);
    fsdp_history *history = NULL;
    fsdp_arena arena = {0};
    fsdp_found found;
    fsdp_status st = fsdp_examine(&found, &arena, bare.text, err);

    if (st == FSDP_OK && is_movable(&found, is_directory)) {
        if (found.saved.condition == FSDP_COMPLETE && strpbrk(found.saved.name, DIGITS))
            fsdp_list_checkpoints(&history, root.text, NULL);
        if (is_unsound(&found) || (history && is_abandoned(&found, history)))
            st = move(report, &found, root.text, err);
    }
    fsdp_history_free(history);
    fsdp_arena_free(&arena);
    return st;
}
