#include "checkpoint/set_aside.h"

#include "checkpoint/list.h"
#include "formats/formats.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

/* A native save clears an unfinished one of its own kind, but cannot share a directory with DCP. */
static bool is_unsound(const fsdp_found *found)
{
    return found->saved.condition == FSDP_DAMAGED ||
           (found->saved.condition == FSDP_INCOMPLETE && found->format == &fsdp_dcp_format);
}

/* Sets `out` to a path that is free: the checkpoint's name, with a number after it if need be. */
static fsdp_status choose_place(fsdp_buf *out, const char *root, const char *name, fsdp_error *err)
{
    fsdp_status st;
    struct stat info;
    size_t size;

    fsdp_path_join(out, root, FSDP_SET_ASIDE);
    st = out->failed ? fsdp_fail_memory(err) : fsdp_os_make_directory(out->data, err);
    fsdp_buf_printf(out, "/%s", name);
    size = out->size;
    for (size_t number = 2; lstat(fsdp_buf_string(out), &info) == 0; number++) {
        out->size = size;
        fsdp_buf_printf(out, ".%zu", number);
    }
    return st == FSDP_OK ? fsdp_buf_check(out, err) : st;
}

static bool is_its_file(const char *name, const char *record)
{
    const fsdp_scheme *scheme = fsdp_hdf5_format.scheme;
    fsdp_save_id id;

    return scheme->is_data_file(&id, name) || strcmp(name, fsdp_path_base(record)) == 0;
}

/* The marker, which may be missing, and then the others. */
static fsdp_status list_files(fsdp_buf *out, const char *directory, fsdp_error *err)
{
    const char *marker = fsdp_hdf5_format.scheme->marker;
    fsdp_buf names = {0}, record = {0};
    fsdp_status st = fsdp_os_list(&names, directory, err);

    fsdp_damage_record_path(&record, directory, true);
    fsdp_buf_add(out, marker, strlen(marker) + 1);
    for (const char *name = NULL; (name = fsdp_next_name(&names, name));)
        if (is_its_file(name, fsdp_buf_string(&record)))
            fsdp_buf_add(out, name, strlen(name) + 1);
    out->failed |= record.failed;
    fsdp_buf_free(&names);
    fsdp_buf_free(&record);
    return st == FSDP_OK ? fsdp_buf_check(out, err) : st;
}

static fsdp_status link_or_move(const char *from, const char *to, fsdp_error *err)
{
    if (link(from, to) == 0 || errno == ENOENT)
        return FSDP_OK;
    if (errno == EPERM || errno == ENOTSUP || errno == ENOSYS)
        return fsdp_os_rename(from, to, false, err);
    return fsdp_fail_errno(err, errno, "cannot link %s to %s", from, to);
}

static fsdp_status sync_place(const char *place, fsdp_error *err)
{
    fsdp_buf parent = {0};
    const char *directory = fsdp_path_parent(&parent, place);
    fsdp_status st = parent.failed ? fsdp_fail_memory(err) : fsdp_os_sync_directory(directory, err);

    if (st == FSDP_OK)
        st = fsdp_os_sync_ancestors(directory, 1, err);
    fsdp_buf_free(&parent);
    return st;
}

/* Another job may have set it aside too, and saved in its place. */
static fsdp_status check_unchanged(const fsdp_found *found, const char *commit, fsdp_error *err)
{
    struct stat now;

    if (stat(commit, &now) != 0 || fsdp_same_version(&found->commit, &now))
        return FSDP_OK;
    return fsdp_fail(err, FSDP_ERR_EXISTS, "another job has written %s meanwhile", commit);
}

static fsdp_status move_files(const fsdp_found *found, const char *place, fsdp_error *err)
{
    const char *path = found->saved.path;
    fsdp_buf names = {0}, from = {0}, to = {0};
    fsdp_status st = list_files(&names, path, err);

    if (st == FSDP_OK)
        st = fsdp_os_make_directory(place, err);
    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));) {
        fsdp_path_join(&from, path, name);
        fsdp_path_join(&to, place, name);
        st = from.failed || to.failed ? fsdp_fail_memory(err)
                                      : link_or_move(from.data, to.data, err);
    }
    if (st == FSDP_OK)
        st = fsdp_os_sync_directory(place, err);
    if (st == FSDP_OK)
        st = sync_place(place, err);
    if (st == FSDP_OK)
        st = check_unchanged(found, fsdp_path_join(&from, path, names.data), err);
    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));)
        st = fsdp_os_remove(fsdp_path_join(&from, path, name), err);
    if (st == FSDP_OK)
        st = fsdp_buf_check(&from, err);
    fsdp_buf_free(&names);
    fsdp_buf_free(&from);
    fsdp_buf_free(&to);
    return st;
}

static fsdp_status move_file(const fsdp_found *found, const char *place, fsdp_error *err)
{
    const char *path = found->saved.path;
    fsdp_status st = link_or_move(path, place, err);
    fsdp_buf record = {0};

    if (st == FSDP_OK)
        st = sync_place(place, err);
    if (st == FSDP_OK)
        st = check_unchanged(found, path, err);
    if (st == FSDP_OK)
        st = fsdp_os_remove(path, err);
    if (st == FSDP_OK)
        unlink(fsdp_damage_record_path(&record, path, false));
    fsdp_buf_free(&record);
    return st;
}

/* What it leads to stays where it is. */
static fsdp_status move_link(const char *path, const char *place, fsdp_error *err)
{
    char *target = realpath(path, NULL);
    fsdp_status st =
        target && symlink(target, place) == 0
            ? sync_place(place, err)
            : fsdp_fail_errno(err, errno, "cannot make %s a link as %s is", place, path);

    free(target);
    return st == FSDP_OK ? fsdp_os_remove(path, err) : st;
}

static fsdp_status move_checkpoint(const fsdp_found *found, const char *place, fsdp_error *err)
{
    if (found->is_link)
        return move_link(found->saved.path, place, err);
    if (!found->is_directory)
        return move_file(found, place, err);
    if (found->format == &fsdp_hdf5_format)
        return move_files(found, place, err);
    /* The names of DCP's files are not ours to know. */
    return fsdp_os_rename(found->saved.path, place, false, err);
}

/* A link such as "best" stands for that checkpoint, not for the next one at its path. */
static fsdp_status redirect_link(const char *link, const char *place, fsdp_error *err)
{
    fsdp_buf target = {0};
    fsdp_status st;

    fsdp_path_join(&target, FSDP_SET_ASIDE, fsdp_path_base(place));
    st = target.failed ? fsdp_fail_memory(err) : fsdp_os_remove(link, err);
    if (st == FSDP_OK && symlink(target.data, link) != 0)
        st = fsdp_fail_errno(err, errno, "cannot make %s a link to %s", link, place);
    fsdp_buf_free(&target);
    return st;
}

/* Fills `links` with the paths of the symbolic links in `root` that lead to it. */
static fsdp_status find_links(fsdp_buf *links, const fsdp_found *found, const char *root,
                              fsdp_error *err)
{
    fsdp_buf names = {0}, path = {0};
    fsdp_status st = fsdp_os_list(&names, root, err);
    struct stat info;

    for (const char *name = NULL; (name = fsdp_next_name(&names, name));)
        if (lstat(fsdp_path_join(&path, root, name), &info) == 0 && S_ISLNK(info.st_mode) &&
            stat(path.data, &info) == 0 && info.st_dev == found->info.st_dev &&
            info.st_ino == found->info.st_ino)
            fsdp_buf_add(links, path.data, path.size + 1);
    fsdp_buf_free(&names);
    fsdp_buf_free(&path);
    return st == FSDP_OK ? fsdp_buf_check(links, err) : st;
}

static fsdp_status move(fsdp_report *report, const fsdp_found *found, const char *root,
                        fsdp_error *err)
{
    const char *what =
        is_unsound(found) ? fsdp_condition_name(found->saved.condition) : "abandoned";
    fsdp_buf place = {0}, links = {0};
    fsdp_status st = is_unsound(found) ? FSDP_OK : find_links(&links, found, root, err);

    if (st == FSDP_OK)
        st = choose_place(&place, root, found->saved.name, err);
    if (st == FSDP_OK)
        st = move_checkpoint(found, place.data, err);
    for (const char *link = NULL; st == FSDP_OK && (link = fsdp_next_name(&links, link));)
        st = redirect_link(link, place.data, err);
    if (st == FSDP_OK)
        fsdp_report_remark(report, "the %s checkpoint that was at %s is now at %s", what,
                           found->saved.path, place.data);
    else
        fsdp_error_prefix(err, "cannot set aside the %s checkpoint %s", what, found->saved.path);
    fsdp_buf_free(&place);
    fsdp_buf_free(&links);
    return st;
}

static bool is_movable(const fsdp_found *found, bool is_directory)
{
    return found->saved.format && found->format && (!found->is_link || is_unsound(found)) &&
           found->is_directory == is_directory && found->saved.name[0] != '.' &&
           (!is_directory || fsdp_owns_directory(found->format));
}

fsdp_status fsdp_set_aside(fsdp_report *report, const char *path, bool is_directory,
                           fsdp_error *err)
{
    fsdp_buf bare = {0}, root = {0};
    fsdp_history *history = NULL;
    fsdp_arena arena = {0};
    fsdp_found found;
    fsdp_status st;

    fsdp_buf_text(&bare, path);
    while (is_directory && bare.size > 1 && bare.data[bare.size - 1] == '/')
        bare.size--;
    fsdp_path_parent(&root, fsdp_buf_string(&bare));
    st = bare.failed || root.failed ? fsdp_fail_memory(err)
                                    : fsdp_examine(&found, &arena, bare.data, err);
    if (st == FSDP_OK && is_movable(&found, is_directory)) {
        if (found.saved.condition == FSDP_COMPLETE && strpbrk(found.saved.name, DIGITS))
            fsdp_list_checkpoints(&history, root.data, NULL);
        if (is_unsound(&found) || (history && is_abandoned(&found, history)))
            st = move(report, &found, root.data, err);
    }
    fsdp_history_free(history);
    fsdp_arena_free(&arena);
    fsdp_buf_free(&bare);
    fsdp_buf_free(&root);
    return st;
}
