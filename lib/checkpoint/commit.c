#include "checkpoint/commit.h"

#include "checkpoint/detect.h"
#include "tree/intern.h"
#include "util/clock.h"
#include "util/crc.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

/* How long a new file may take to show on another node. NFS caches a directory for a minute. */
#define MAX_VISIBILITY_SECONDS 90.0

#define POLL_MICROSECONDS 20000

#define FILE_PREFIX ".fsdp-ckpt."

static const char *temporary_path(fsdp_buf *out, const char *directory, const char *prefix,
                                  const fsdp_save_id *id)
{
    fsdp_path_join(out, directory, prefix);
    fsdp_buf_printf(out, "%s" FSDP_TEMPORARY_ENDING, id->text);
    return fsdp_buf_string(out);
}

static bool ends_in_dots(const char *path)
{
    const char *dots = NULL;

    for (const char *at = path; (at = strstr(at, "/..")); at++)
        dots = at;
    return dots && dots[strlen("/..") + strspn(dots + strlen("/.."), "/")] == '\0';
}

/* Removes that many levels, from `path` upwards, if they are empty. */
static void remove_directories(const char *path, size_t count)
{
    fsdp_buf parent = {0};

    if (count > 0 && rmdir(path) == 0)
        remove_directories(fsdp_path_parent(&parent, path), count - 1);
    fsdp_buf_free(&parent);
}

/* Counts the new levels in *made. A failure leaves none. */
static fsdp_status make_directories(size_t *made, const char *path, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;
    fsdp_buf parent = {0};
    struct stat info;

    if (stat(path, &info) == 0)
        return S_ISDIR(info.st_mode) ? FSDP_OK
                                     : fsdp_fail(err, FSDP_ERR_EXISTS,
                                                 "%s is a file, where a directory is needed", path);
    if (errno != ENOENT)
        return fsdp_fail_errno(err, errno, "cannot create the directory %s", path);
    /* Creating "new" would turn "new/../old" into a path that no check has seen. */
    if (ends_in_dots(path))
        return fsdp_fail(
            err, FSDP_ERR_ARGUMENT,
            "%s goes through a directory that does not exist; give the path without '..'", path);
    if (strcmp(fsdp_path_parent(&parent, path), path) != 0)
        st = parent.failed ? fsdp_fail_memory(err) : make_directories(made, parent.data, err);
    if (st == FSDP_OK)
        st = fsdp_os_make_directory(path, err);
    if (st == FSDP_OK) {
        ++*made;
    } else {
        remove_directories(fsdp_buf_string(&parent), *made);
        *made = 0;
    }
    fsdp_buf_free(&parent);
    return st;
}

static fsdp_status taken(const char *path, fsdp_error *err)
{
    return fsdp_fail(err, FSDP_ERR_EXISTS, "%s already exists", path);
}

static fsdp_status fail_fenced(const char *marker, fsdp_error *err)
{
    return fsdp_fail(err, FSDP_ERR_REPLACED, "another save, or a prune, removed %s", marker);
}

static fsdp_status check_file_is_free(const fsdp_commit *commit, const char *path, fsdp_error *err)
{
    struct stat info;

    if (fsdp_ends_with(path, "/") || (stat(path, &info) == 0 && !S_ISREG(info.st_mode)))
        return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                         "%s is a directory or a special file; give the name of a file to write",
                         path);
    if (lstat(path, &info) == 0)
        return commit->overwrite ? FSDP_OK : taken(path, err);
    return errno == ENOENT ? FSDP_OK : fsdp_fail_errno(err, errno, "%s", path);
}

static fsdp_status check_directory_is_free(const fsdp_commit *commit, const char *path,
                                           fsdp_error *err)
{
    const fsdp_format *present;
    struct stat info;
    fsdp_save_id id;
    fsdp_status st;

    if (stat(path, &info) != 0)
        return errno == ENOENT ? FSDP_OK : fsdp_fail_errno(err, errno, "%s", path);
    if (!S_ISDIR(info.st_mode))
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "%s is a file; shards need a directory", path);
    present = fsdp_directory_owner(path);
    if (present && present->scheme != commit->scheme)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "%s holds a %s checkpoint, which cannot be replaced in place; choose "
                         "another directory",
                         path, present->name);
    st = commit->scheme->read_marker_id(&id, path, err);
    if (st == FSDP_OK || st == FSDP_ERR_DAMAGED)
        return commit->overwrite ? FSDP_OK : taken(path, err);
    return st == FSDP_ERR_NOT_FOUND ? FSDP_OK : st;
}

static fsdp_status choose_names(fsdp_commit *commit, const char *path, fsdp_error *err)
{
    const char *base = fsdp_path_base(path);

    if (commit->scheme) {
        fsdp_buf_text(&commit->directory, path);
        fsdp_buf_text(&commit->prefix, commit->scheme->marker_prefix);
        fsdp_path_join(&commit->final, path, commit->scheme->marker);
    } else {
        /* The name's checksum stands for the name, which may be as long as a name can be. */
        fsdp_path_parent(&commit->directory, path);
        fsdp_buf_printf(&commit->prefix, FILE_PREFIX "%016" PRIx64 ".",
                        fsdp_crc64(0, base, strlen(base)));
        fsdp_buf_text(&commit->final, path);
    }
    temporary_path(&commit->temporary, fsdp_buf_string(&commit->directory),
                   fsdp_buf_string(&commit->prefix), &commit->id);
    fsdp_buf_string(&commit->final);
    if (commit->directory.failed || commit->prefix.failed || commit->final.failed)
        return fsdp_fail_memory(err);
    return fsdp_buf_check(&commit->temporary, err);
}

bool fsdp_is_uncommitted_marker(fsdp_save_id *id, const char *name, const char *prefix)
{
    return fsdp_save_id_parse(id, name, prefix, FSDP_TEMPORARY_ENDING) ||
           fsdp_save_id_parse(id, name, prefix, FSDP_FENCED_ENDING);
}

bool fsdp_is_temporary_file(const char *name)
{
    size_t size = strlen(FILE_PREFIX) + FSDP_SAVE_ID_SIZE;
    fsdp_save_id id;

    return strlen(name) > size && strncmp(name, FILE_PREFIX, strlen(FILE_PREFIX)) == 0 &&
           fsdp_save_id_parse(&id, name + size, ".", FSDP_TEMPORARY_ENDING);
}

/* Invariant 3: whether the save is sure not to be the committed one, now or later. */
static bool fence(const fsdp_commit *commit, const fsdp_save_id *id)
{
    fsdp_buf path = {0};
    bool unlinked =
        unlink(temporary_path(&path, commit->directory.data, commit->prefix.data, id)) == 0;
    bool gone = unlinked || (errno == ENOENT && !path.failed);
    fsdp_save_id committed;
    fsdp_status st;

    fsdp_buf_free(&path);
    if (!gone || !commit->scheme)
        return false;
    st = commit->scheme->read_marker_id(&committed, commit->directory.data, NULL);
    return st == FSDP_ERR_NOT_FOUND || (st == FSDP_OK && strcmp(committed.text, id->text) != 0);
}

static bool is_data_file(fsdp_save_id *id, const fsdp_commit *commit, const char *name)
{
    return commit->scheme && commit->scheme->is_data_file(id, name);
}

static bool remove_data(const fsdp_commit *commit, const fsdp_save_id *id, const fsdp_buf *names)
{
    fsdp_buf path = {0};
    fsdp_save_id owner;
    bool is_gone = true;

    for (const char *name = NULL; (name = fsdp_next_name(names, name));)
        if (is_data_file(&owner, commit, name) && strcmp(owner.text, id->text) == 0)
            is_gone &= fsdp_os_remove(fsdp_path_join(&path, commit->directory.data, name), NULL) ==
                       FSDP_OK;
    is_gone &= !path.failed;
    fsdp_buf_free(&path);
    return is_gone;
}

/* The marker that a fence has read may be one whose save died before it could sync it. */
static bool is_durable(const fsdp_commit *commit)
{
    return commit->published || fsdp_os_sync_directory(commit->directory.data, NULL) == FSDP_OK;
}

/* Best effort, like all clearing: what stays behind harms nothing, and the next save tries again.
 */
static void clear_other_saves(const fsdp_commit *commit, const fsdp_buf *names)
{
    fsdp_interner seen = {0};
    fsdp_buf path = {0};
    bool is_clear = true;
    fsdp_save_id id;

    for (const char *name = NULL; (name = fsdp_next_name(names, name));) {
        size_t known = seen.count, number;

        if ((!is_data_file(&id, commit, name) &&
             !fsdp_save_id_parse(&id, name, commit->prefix.data, FSDP_TEMPORARY_ENDING)) ||
            strcmp(id.text, commit->id.text) == 0)
            continue;
        if (fsdp_intern(&number, &seen, id.text, FSDP_SAVE_ID_SIZE, NULL) != FSDP_OK)
            is_clear = false;
        else if (number == known)
            is_clear &= fence(commit, &id) && is_durable(commit) && remove_data(commit, &id, names);
    }
    for (const char *name = NULL; is_clear && (name = fsdp_next_name(names, name));)
        if (fsdp_save_id_parse(&id, name, commit->prefix.data, FSDP_FENCED_ENDING))
            unlink(fsdp_path_join(&path, commit->directory.data, name));
    fsdp_interner_free(&seen);
    fsdp_buf_free(&path);
}

void fsdp_commit_clear(const char *directory, const fsdp_scheme *scheme, const fsdp_buf *names)
{
    fsdp_commit nobody = {.scheme = scheme,
                          .directory.data = (char *)directory,
                          .prefix.data = (char *)scheme->marker_prefix};

    clear_other_saves(&nobody, names);
}

/* A save that never tried its rename knows that it lost, and can leave its marker for last. */
static void clear_own_save(const fsdp_commit *commit)
{
    fsdp_buf names = {0};

    if (commit->scheme)
        fsdp_os_list(&names, commit->directory.data, NULL);
    if (!commit->renamed || fence(commit, &commit->id))
        remove_data(commit, &commit->id, &names);
    if (!commit->renamed)
        unlink(commit->temporary.data);
    fsdp_buf_free(&names);
}

static fsdp_status create_marker(fsdp_commit *commit, fsdp_error *err)
{
    struct stat info;
    fsdp_status st = fsdp_os_open(&commit->marker, &info, commit->temporary.data,
                                  O_WRONLY | O_CREAT | O_EXCL, err);

    if (st != FSDP_OK)
        fsdp_error_prefix(err, "%s", commit->temporary.data);
    commit->marker_is_open = st == FSDP_OK;
    return st;
}

static fsdp_status take_place(fsdp_commit *commit, fsdp_error *err)
{
    fsdp_status st = make_directories(&commit->made_directories, commit->directory.data, err);

    return st == FSDP_OK && commit->scheme ? create_marker(commit, err) : st;
}

/* Invariant 5. */
static bool has_marker(const fsdp_commit *commit, const fsdp_buf *names)
{
    fsdp_save_id id;

    for (const char *name = NULL; (name = fsdp_next_name(names, name));)
        if (fsdp_is_uncommitted_marker(&id, name, commit->prefix.data) ||
            (commit->scheme && strcmp(name, commit->scheme->marker) == 0))
            return true;
    return false;
}

fsdp_status fsdp_commit_begin(fsdp_commit *commit, const char *path, const fsdp_scheme *scheme,
                              bool overwrite, fsdp_error *err)
{
    fsdp_buf earlier = {0};
    fsdp_status st;

    *commit = (fsdp_commit){.scheme = scheme, .overwrite = overwrite};
    st =
        scheme ? check_directory_is_free(commit, path, err) : check_file_is_free(commit, path, err);
    if (st == FSDP_OK)
        st = fsdp_save_id_new(&commit->id, err);
    if (st == FSDP_OK)
        st = choose_names(commit, path, err);
    if (st != FSDP_OK)
        return st;
    fsdp_os_list(&earlier, commit->directory.data, NULL); /* invariant 6 */
    st = take_place(commit, err);
    if (st == FSDP_ERR_NOT_FOUND) /* a prune has just removed the empty directory */
        st = take_place(commit, err);
    commit->begun = st == FSDP_OK;
    if (commit->begun && has_marker(commit, &earlier))
        clear_other_saves(commit, &earlier);
    fsdp_buf_free(&earlier);
    return st;
}

const char *fsdp_commit_target(const fsdp_commit *commit)
{
    return commit->scheme ? commit->directory.data : commit->temporary.data;
}

static fsdp_status write_marker(fsdp_commit *commit, const fsdp_buf *marker, fsdp_error *err)
{
    fsdp_status st = fsdp_os_write(commit->marker, 0, marker->size, marker->data, err);

    if (st == FSDP_OK)
        st = fsdp_os_sync(commit->marker, err);
    if (st == FSDP_OK) {
        commit->marker_is_open = false;
        st = fsdp_os_close(commit->marker, err);
    }
    if (st != FSDP_OK) {
        fsdp_error_prefix(err, "%s", commit->temporary.data);
        return st;
    }
    st = fsdp_os_sync_directory(commit->directory.data, err);
    if (st != FSDP_OK && access(commit->temporary.data, F_OK) != 0 && errno == ENOENT)
        return fail_fenced(commit->temporary.data, err);
    return st;
}

fsdp_status fsdp_commit_publish(fsdp_commit *commit, const fsdp_buf *marker, fsdp_error *err)
{
    fsdp_status st = commit->scheme ? write_marker(commit, marker, err) : FSDP_OK;
    fsdp_buf names = {0};

    if (st != FSDP_OK)
        return st;
    commit->renamed = true;
    st = fsdp_os_rename(commit->temporary.data, commit->final.data, commit->overwrite, err);
    if (st != FSDP_OK)
        return st;
    st = fsdp_os_sync_directory(commit->directory.data, err);
    if (st == FSDP_OK)
        st = fsdp_os_sync_ancestors(commit->directory.data, commit->made_directories, err);
    if (st != FSDP_OK) {
        fsdp_error_prefix(err, "%s is complete, but may not survive a power cut",
                          commit->final.data);
        return st;
    }
    commit->published = true;
    fsdp_os_list(&names, commit->directory.data, NULL);
    clear_other_saves(commit, &names);
    fsdp_buf_free(&names);
    return FSDP_OK;
}

void fsdp_commit_end(fsdp_commit *commit)
{
    if (commit->marker_is_open)
        close(commit->marker);
    if (commit->begun && !commit->published)
        clear_own_save(commit);
    if (!commit->published)
        remove_directories(commit->directory.data, commit->made_directories);
    fsdp_buf_free(&commit->directory);
    fsdp_buf_free(&commit->temporary);
    fsdp_buf_free(&commit->final);
    fsdp_buf_free(&commit->prefix);
    *commit = (fsdp_commit){0};
}

fsdp_status fsdp_commit_await(const char *path, const fsdp_scheme *scheme, const fsdp_save_id *id,
                              double seconds, fsdp_error *err)
{
    double deadline = fsdp_seconds() + fmin(seconds, MAX_VISIBILITY_SECONDS);
    fsdp_buf marker = {0};
    fsdp_status st;

    temporary_path(&marker, path, scheme->marker_prefix, id);
    st = fsdp_buf_check(&marker, err);
    while (st == FSDP_OK && access(marker.data, F_OK) != 0) {
        if (errno != ENOENT && errno != ESTALE && errno != EINTR)
            st = fsdp_fail_errno(err, errno, "%s", marker.data);
        else if (seconds == 0)
            st = fail_fenced(marker.data, err);
        else if (fsdp_seconds() < deadline)
            usleep(POLL_MICROSECONDS);
        else
            st = fsdp_fail(err, FSDP_ERR_IO,
                           "cannot see %s, which rank 0 created; either the path is not on a "
                           "filesystem that all ranks share, or another job is saving to it",
                           marker.data);
    }
    fsdp_buf_free(&marker);
    return st;
}
