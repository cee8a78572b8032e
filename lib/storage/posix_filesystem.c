/* The POSIX driver's directories, renames and links, with what cluster filesystems lack in them. */
#include "storage/storage.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static void remove_directories(const char *path, size_t levels)
{
    fsdp_path here = fsdp_path_of(path);

    while (levels-- > 0 && rmdir(here.text) == 0)
        fsdp_path_ascend(&here);
}

static fsdp_status count_absent_levels(size_t *out, const char *path, fsdp_error *err)
{
    fsdp_path here = fsdp_path_of(path);
    struct stat found;

    for (*out = 0; stat(here.text, &found) != 0; ++*out) {
        if (errno != ENOENT)
            return fsdp_fail_errno(err, errno, "cannot create the directory %s", here.text);
        /* Creating "new" would turn "new/../old" into a path that no check has seen. */
        if (fsdp_ends_with(fsdp_path_trimmed(here.text).text, "/.."))
            return fsdp_fail(
                err, FSDP_ERR_ARGUMENT,
                "%s goes through a directory that does not exist; give the path without '..'",
                here.text);
        if (!fsdp_path_ascend(&here))
            return FSDP_OK;
    }
    if (S_ISDIR(found.st_mode))
        return FSDP_OK;
    return fsdp_fail(err, FSDP_ERR_EXISTS, "%s is a file, where a directory is needed", here.text);
}

static fsdp_status make_directories(size_t *made, const char *path, fsdp_error *err)
{
    size_t absent;
    fsdp_status st = count_absent_levels(&absent, path, err);

    for (; st == FSDP_OK && absent > 0; absent--) {
        fsdp_path here = fsdp_path_of(path);

        for (size_t level = 1; level < absent; level++)
            fsdp_path_ascend(&here);
        if (TEMP_FAILURE_RETRY(mkdir(here.text, 0777)) == 0 || errno == EEXIST) {
            ++*made;
        } else {
            st = fsdp_fail_errno(err, errno, "cannot create the directory %s", here.text);
            remove_directories(fsdp_path_above(here.text).text, *made);
            *made = 0;
        }
    }
    return st;
}

static fsdp_status sync_directory(const char *path, fsdp_error *err)
{
    int fd = (int)TEMP_FAILURE_RETRY(open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    int code = fd < 0 || TEMP_FAILURE_RETRY(fsync(fd)) != 0 ? errno : 0;

    if (fd >= 0)
        close(fd);
    /* Some filesystems cannot sync one, and a drop box may be written to but not opened. */
    if (code == 0 || code == EINVAL || code == ENOTSUP || code == ENOSYS || code == EACCES)
        return FSDP_OK;
    return fsdp_fail_errno(err, code, "cannot flush the directory %s", path);
}

/* Up to the top of the filesystem that `path` is on. */
static fsdp_status sync_ancestors(const char *path, size_t vital, fsdp_error *err)
{
    fsdp_path above = fsdp_path_of(path);
    struct stat below = {0}, here;
    fsdp_status st = FSDP_OK;

    for (size_t level = 0; st == FSDP_OK; level++) {
        if (stat(above.text, &here) != 0)
            return level <= vital ? fsdp_fail_errno(err, errno, "%s", above.text) : FSDP_OK;
        if (level > 0 && (here.st_dev != below.st_dev || here.st_ino == below.st_ino))
            break;
        if (level > vital)
            sync_directory(above.text, NULL);
        else if (level > 0)
            st = sync_directory(above.text, err);
        above = fsdp_path_in(above.text, "..");
        below = here;
    }
    return st;
}

static bool is_unsupported(int code)
{
    return code == EINVAL || code == ENOSYS || code == ENOTSUP || code == EPERM;
}

static int rename_if_free(const char *from, const char *to)
{
    struct stat taken;

    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE) == 0)
        return 0;
    if (!is_unsupported(errno))
        return -1;
    if (link(from, to) == 0) {
        unlink(from);
        return 0;
    }
    if (!is_unsupported(errno))
        return -1;
    /* Object stores behind FUSE have neither. All that is left is to look first. */
    if (lstat(to, &taken) == 0) {
        errno = EEXIST;
        return -1;
    }
    return rename(from, to);
}

/* NFS repeats a request whose answer was lost, and the second one fails. */
static bool has_arrived(const fsdp_version_token *moved, const char *from, const char *to)
{
    fsdp_file_info found = fsdp_storage_info(to);

    return moved->text[0] && !found.is_link && fsdp_same_version(moved, &found.version) &&
           (unlink(from) == 0 || errno == ENOENT);
}

static fsdp_status rename_path(const char *from, const char *to, bool replace, fsdp_error *err)
{
    fsdp_version_token moved = fsdp_storage_info(from).version;
    int code =
        TEMP_FAILURE_RETRY(replace ? rename(from, to) : rename_if_free(from, to)) == 0 ? 0 : errno;

    if (code == 0 || has_arrived(&moved, from, to))
        return FSDP_OK;
    if (code == EEXIST)
        return fsdp_fail(err, FSDP_ERR_EXISTS, "another job has written %s meanwhile", to);
    if (code == ENOENT)
        return fsdp_fail(err, FSDP_ERR_REPLACED, "another save, or a prune, removed %s", from);
    return fsdp_fail_errno(err, code, "cannot rename %s to %s", from, to);
}

static fsdp_status resolve(fsdp_path *out, const char *path, fsdp_error *err)
{
    if (!realpath(path, out->text))
        return fsdp_fail_errno(err, errno, "cannot find where the path '%s' leads", path);
    return FSDP_OK;
}

static fsdp_status make_symlink(const char *target, const char *path, fsdp_error *err)
{
    if (symlink(target, path) != 0)
        return fsdp_fail_errno(err, errno, "cannot make %s a link to %s", path, target);
    return FSDP_OK;
}

static uint64_t free_bytes(const char *path)
{
    struct statvfs disk;

    return statvfs(path, &disk) == 0 && disk.f_blocks > 0 ? disk.f_bavail * disk.f_frsize
                                                          : UINT64_MAX;
}

const fsdp_filesystem fsdp_posix_filesystem = {.make_directories = make_directories,
                                               .remove_directories = remove_directories,
                                               .sync_directory = sync_directory,
                                               .sync_ancestors = sync_ancestors,
                                               .rename = rename_path,
                                               .resolve = resolve,
                                               .symlink = make_symlink,
                                               .free_bytes = free_bytes};
