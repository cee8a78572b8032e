#include "storage/os.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

fsdp_status fsdp_save_id_new(fsdp_save_id *out, fsdp_error *err)
{
    uint64_t bits;

    if (getentropy(&bits, sizeof bits) != 0)
        return fsdp_fail_errno(err, errno, "cannot draw a save id");
    snprintf(out->text, sizeof out->text, "%016" PRIx64, bits);
    return FSDP_OK;
}

bool fsdp_save_id_parse(fsdp_save_id *out, const char *name, const char *before, const char *after)
{
    if (strncmp(name, before, strlen(before)) != 0)
        return false;
    name += strlen(before);
    if (strspn(name, "0123456789abcdef") != FSDP_SAVE_ID_SIZE ||
        strcmp(name + FSDP_SAVE_ID_SIZE, after) != 0)
        return false;
    memcpy(out->text, name, FSDP_SAVE_ID_SIZE);
    out->text[FSDP_SAVE_ID_SIZE] = '\0';
    return true;
}

int64_t fsdp_nanoseconds(struct timespec time)
{
    const int64_t limit = INT64_MAX / FSDP_SECOND / 2; /* so that two of them can be added */

    if (time.tv_sec > limit || time.tv_sec < -limit)
        time.tv_sec = time.tv_sec > 0 ? limit : -limit;
    return time.tv_sec * FSDP_SECOND + time.tv_nsec;
}

int64_t fsdp_os_time_at(const char *path)
{
    struct timespec now;
    struct stat info;
    bool is_known = utimensat(AT_FDCWD, path, NULL, 0) == 0 && stat(path, &info) == 0;

    clock_gettime(CLOCK_REALTIME, &now);
    if (is_known && llabs(fsdp_nanoseconds(info.st_mtim) - fsdp_nanoseconds(now)) > FSDP_FILE_TICK)
        now = info.st_mtim;
    return fsdp_nanoseconds(now);
}

/* Python's pathlib turns "s3://bucket" into "s3:/bucket". */
fsdp_status fsdp_refuse_url(const char *path, fsdp_error *err)
{
    size_t scheme = strspn(path, LETTERS) > 0 ? strspn(path, LETTERS "0123456789+") : 0;

    if (!strstr(path, "://") && (scheme < 2 || strncmp(path + scheme, ":/", 2) != 0))
        return FSDP_OK;
    return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                     "%s is a URL, and only paths in a mounted filesystem are supported; mount the "
                     "storage, or copy the files",
                     path);
}

static int open_retrying(const char *path, int flags)
{
    int fd;

    do
        fd = open(path, flags | O_CLOEXEC, 0666);
    while (fd < 0 && errno == EINTR);
    return fd;
}

fsdp_status fsdp_os_open(int *fd, struct stat *info, const char *path, int flags, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    *fd = open_retrying(path, flags | O_NONBLOCK);
    /* No pipe says this: the file has a lease, as NFS and Samba servers take, which must end. */
    if (*fd < 0 && errno == EWOULDBLOCK)
        *fd = open_retrying(path, flags);
    if (*fd < 0) {
        int code = errno;

        st = code == ENOENT
                 ? fsdp_fail(err, FSDP_ERR_NOT_FOUND, "the file is missing")
                 : fsdp_fail_errno(err, code, "cannot %s it", flags & O_CREAT ? "create" : "open");
        errno = code;
        return st;
    }
    if (fstat(*fd, info) != 0)
        st = fsdp_fail_errno(err, errno, "cannot examine it");
    else if (!S_ISREG(info->st_mode))
        st = fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "it is not a regular file");
    if (st != FSDP_OK) {
        close(*fd);
        *fd = -1;
    }
    return st;
}

bool fsdp_same_version(const struct stat *a, const struct stat *b)
{
    return a->st_ino == b->st_ino && a->st_size == b->st_size &&
           a->st_mtim.tv_sec == b->st_mtim.tv_sec && a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

fsdp_status fsdp_os_read(int fd, uint64_t offset, size_t size, void *data, fsdp_error *err)
{
    if (!fsdp_within(offset, size, INT64_MAX))
        return fsdp_damaged(err, "offset %" PRIu64 " is beyond any file", offset);
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)data + done, size - done, (off_t)(offset + done));

        if (got == 0)
            return fsdp_damaged(err, "the file is truncated");
        if (got < 0 && errno != EINTR)
            return fsdp_fail_errno(err, errno, "cannot read");
        done += got > 0 ? (size_t)got : 0;
    }
    return FSDP_OK;
}

fsdp_status fsdp_os_write(int fd, uint64_t offset, size_t size, const void *data, fsdp_error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t put = pwrite(fd, (const char *)data + done, size - done, (off_t)(offset + done));

        if (put == 0 || (put < 0 && errno != EINTR))
            return fsdp_fail_errno(err, put == 0 ? ENOSPC : errno, "cannot write");
        done += put > 0 ? (size_t)put : 0;
    }
    return FSDP_OK;
}

static int sync_retrying(int fd)
{
    int result;

    do
        result = fsync(fd);
    while (result != 0 && errno == EINTR);
    return result;
}

fsdp_status fsdp_os_sync(int fd, fsdp_error *err)
{
    return sync_retrying(fd) == 0 ? FSDP_OK : fsdp_fail_errno(err, errno, "cannot flush to disk");
}

fsdp_status fsdp_os_close(int fd, fsdp_error *err)
{
    /* Linux has released the descriptor even when interrupted. */
    if (close(fd) != 0 && errno != EINTR)
        return fsdp_fail_errno(err, errno, "cannot close");
    return FSDP_OK;
}

static fsdp_status read_path(fsdp_buf *out, uint64_t *file_size, const char *path, uint64_t offset,
                             uint64_t size, bool whole, fsdp_error *err)
{
    struct stat info;
    void *room;
    int fd;
    fsdp_status st = fsdp_refuse_url(path, err);

    if (st != FSDP_OK)
        return st;
    st = fsdp_os_open(&fd, &info, path, O_RDONLY, err);
    if (st == FSDP_OK) {
        uint64_t actual = (uint64_t)info.st_size;

        if (file_size)
            *file_size = actual;
        if (whole && actual > size) {
            st = fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                           "it has %" PRIu64 " bytes; the limit is %" PRIu64, actual, size);
        } else {
            size = fsdp_min(size, actual - fsdp_min(offset, actual));
            room = fsdp_buf_extend(out, size);
            st = room ? fsdp_os_read(fd, offset, size, room, err) : fsdp_fail_memory(err);
        }
        close(fd);
    }
    if (st != FSDP_OK)
        fsdp_error_prefix(err, "%s", path);
    return st;
}

fsdp_status fsdp_os_read_part(fsdp_buf *out, uint64_t *file_size, const char *path, uint64_t offset,
                              uint64_t size, fsdp_error *err)
{
    return read_path(out, file_size, path, offset, size, false, err);
}

fsdp_status fsdp_os_read_file(fsdp_buf *out, const char *path, uint64_t limit, fsdp_error *err)
{
    return read_path(out, NULL, path, 0, limit, true, err);
}

fsdp_status fsdp_os_list(fsdp_buf *names, const char *path, fsdp_error *err)
{
    fsdp_status st = fsdp_refuse_url(path, err);
    const struct dirent *entry;
    DIR *directory;
    int code;

    if (st != FSDP_OK)
        return st;
    directory = opendir(path);
    if (!directory)
        return fsdp_fail_errno(err, errno, "cannot list %s", path);
    for (errno = 0; (entry = readdir(directory)); errno = 0)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            fsdp_buf_add(names, entry->d_name, strlen(entry->d_name) + 1);
    code = errno;
    closedir(directory);
    return code != 0 ? fsdp_fail_errno(err, code, "cannot list %s", path)
                     : fsdp_buf_check(names, err);
}

fsdp_status fsdp_os_sync_directory(const char *path, fsdp_error *err)
{
    int fd = open_retrying(path, O_RDONLY | O_DIRECTORY);
    int code = fd < 0 || sync_retrying(fd) != 0 ? errno : 0;

    if (fd >= 0)
        close(fd);
    /* EACCES: a directory that we may write to but not open, such as a drop box. */
    if (code == 0 || code == EINVAL || code == ENOTSUP || code == ENOSYS || code == EACCES)
        return FSDP_OK;
    return fsdp_fail_errno(err, code, "cannot flush the directory %s", path);
}

fsdp_status fsdp_os_sync_ancestors(const char *path, size_t vital, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;
    struct stat below = {0}, here;
    fsdp_buf above = {0};

    fsdp_buf_text(&above, path);
    for (size_t level = 0; st == FSDP_OK; level++) {
        if (stat(fsdp_buf_string(&above), &here) != 0) {
            if (level <= vital)
                st = above.failed ? fsdp_fail_memory(err)
                                  : fsdp_fail_errno(err, errno, "%s", above.data);
            break;
        }
        if (level > 0 && (here.st_dev != below.st_dev || here.st_ino == below.st_ino))
            break;
        if (level > vital)
            fsdp_os_sync_directory(above.data, NULL);
        else if (level > 0)
            st = fsdp_os_sync_directory(above.data, err);
        fsdp_buf_text(&above, "/..");
        below = here;
    }
    fsdp_buf_free(&above);
    return st;
}

fsdp_status fsdp_os_make_directory(const char *path, fsdp_error *err)
{
    while (mkdir(path, 0777) != 0 && errno != EEXIST)
        if (errno != EINTR)
            return fsdp_fail_errno(err, errno, "cannot create the directory %s", path);
    return FSDP_OK;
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

fsdp_status fsdp_os_rename(const char *from, const char *to, bool replace, fsdp_error *err)
{
    struct stat moved, found;
    bool is_known = lstat(from, &moved) == 0;
    int code;

    do
        code = (replace ? rename(from, to) : rename_if_free(from, to)) == 0 ? 0 : errno;
    while (code == EINTR);
    /* NFS repeats a request whose answer was lost, and the second one fails. */
    if (code == 0 || (is_known && lstat(to, &found) == 0 && fsdp_same_version(&moved, &found) &&
                      (unlink(from) == 0 || errno == ENOENT)))
        return FSDP_OK;
    if (code == EEXIST)
        return fsdp_fail(err, FSDP_ERR_EXISTS, "another job has written %s meanwhile", to);
    if (code == ENOENT)
        return fsdp_fail(err, FSDP_ERR_REPLACED, "another save, or a prune, removed %s", from);
    return fsdp_fail_errno(err, code, "cannot rename %s to %s", from, to);
}

fsdp_status fsdp_os_remove(const char *path, fsdp_error *err)
{
    if (unlink(path) != 0 && errno != ENOENT)
        return fsdp_fail_errno(err, errno, "cannot remove %s", path);
    return FSDP_OK;
}

const char *fsdp_path_join(fsdp_buf *out, const char *directory, const char *name)
{
    out->size = 0;
    fsdp_buf_printf(out, "%s%s%s", directory, fsdp_ends_with(directory, "/") ? "" : "/", name);
    return fsdp_buf_string(out);
}

const char *fsdp_path_parent(fsdp_buf *out, const char *path)
{
    size_t size = strlen(path);

    while (size > 1 && path[size - 1] == '/')
        size--;
    while (size > 0 && path[size - 1] != '/')
        size--;
    while (size > 1 && path[size - 1] == '/')
        size--;
    out->size = 0;
    fsdp_buf_add(out, size > 0 ? path : ".", fsdp_max(size, 1));
    return fsdp_buf_string(out);
}

const char *fsdp_path_base(const char *path)
{
    const char *slash = strrchr(path, '/');

    return slash ? slash + 1 : path;
}

bool fsdp_path_stays_inside(const char *path, size_t size)
{
    return size > 0 && strlen(path) == size && path[0] != '/' && strcmp(path, "..") != 0 &&
           strncmp(path, "../", 3) != 0 && !strstr(path, "/../") && !fsdp_ends_with(path, "/..");
}
