/* The driver for a mounted filesystem, local or shared: its files. posix_filesystem.c has the
 * directories, renames and links. */
#include "storage/storage.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define WRITE_BACK_STEP (8 * FSDP_MIB)
#define EVICTION_STEP (32 * FSDP_MIB)

static fsdp_limits limits(size_t enough)
{
    struct rlimit limit = {0};
    size_t count = 0;

    getrlimit(RLIMIT_NOFILE, &limit);
    for (int fd = (int)fsdp_min(limit.rlim_cur, INT_MAX); count < enough && fd-- > 0;)
        count += fcntl(fd, F_GETFD) < 0;
    return (fsdp_limits){.request_size = FSDP_MIB, .handles = count};
}

static int64_t nanoseconds(struct timespec time)
{
    const int64_t limit = INT64_MAX / FSDP_SECOND / 2; /* so that two of them can be added */

    if (time.tv_sec > limit || time.tv_sec < -limit)
        time.tv_sec = time.tv_sec > 0 ? limit : -limit;
    return time.tv_sec * FSDP_SECOND + time.tv_nsec;
}

/* This host's clock, unless the file server's disagrees, which touching `path` shows. */
static int64_t now(const char *path)
{
    struct timespec time;
    struct stat found;
    bool is_known = utimensat(AT_FDCWD, path, NULL, 0) == 0 && stat(path, &found) == 0;

    clock_gettime(CLOCK_REALTIME, &time);
    if (is_known && llabs(nanoseconds(found.st_mtim) - nanoseconds(time)) > FSDP_FILE_TICK)
        time = found.st_mtim;
    return nanoseconds(time);
}

/* A rename changes nothing in the version. Its text is stored, in the journal of an hf output. */
static fsdp_file_info describe(const struct stat *found)
{
    fsdp_file_info info = {.type = S_ISREG(found->st_mode)   ? FSDP_REGULAR
                                   : S_ISDIR(found->st_mode) ? FSDP_DIRECTORY
                                                             : FSDP_SPECIAL,
                           .size = (uint64_t)found->st_size,
                           .modified_ns = nanoseconds(found->st_mtim),
                           .changed_ns = nanoseconds(found->st_ctim),
                           .identity = {found->st_dev, found->st_ino}};

    snprintf(info.version.text, sizeof info.version.text, "%ju %jd %jd.%09d",
             (uintmax_t)found->st_ino, (intmax_t)found->st_size, (intmax_t)found->st_mtim.tv_sec,
             (int)(found->st_mtim.tv_nsec % FSDP_SECOND));
    return info;
}

static fsdp_status stat_path(fsdp_file_info *out, const char *path, fsdp_error *err)
{
    struct stat own = {0}, found;
    int code = TEMP_FAILURE_RETRY(lstat(path, &own)) == 0 ? 0 : errno;
    bool is_link = S_ISLNK(own.st_mode);

    if (is_link && stat(path, &found) != 0)
        code = errno;
    *out = code == 0 ? describe(is_link ? &found : &own)
                     : (fsdp_file_info){.modified_ns = nanoseconds(own.st_mtim)};
    out->is_link = is_link;
    out->is_dangling = is_link && (code == ENOENT || code == ELOOP || code == ENOTDIR);
    out->is_stale = code == ESTALE;
    if (code == ENOENT)
        return fsdp_fail(err, FSDP_ERR_NOT_FOUND, "%s does not exist", path);
    return code == 0 ? FSDP_OK : fsdp_fail_errno(err, code, "%s", path);
}

static fsdp_status list(fsdp_buf *names, fsdp_buf *infos, const char *path, fsdp_error *err)
{
    DIR *directory = opendir(path);
    const struct dirent *entry;
    fsdp_file_info info;
    fsdp_status st;

    if (!directory)
        return fsdp_fail_errno(err, errno, "cannot list %s", path);
    for (errno = 0; (entry = readdir(directory)); errno = 0)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            fsdp_buf_add(names, entry->d_name, strlen(entry->d_name) + 1);
    st = errno != 0 ? fsdp_fail_errno(err, errno, "cannot list %s", path)
                    : fsdp_buf_check(names, err);
    closedir(directory);
    for (const char *name = NULL; infos && st == FSDP_OK && (name = fsdp_next_name(names, name));) {
        st = stat_path(&info, fsdp_path_in(path, "%s", name).text, err);
        fsdp_buf_add(infos, &info, sizeof info);
        if (st != FSDP_ERR_IO || info.is_dangling)
            st = fsdp_buf_check(infos, err);
    }
    return st;
}

static fsdp_status open_file(fsdp_file *file, fsdp_file_info *info, const char *path,
                             fsdp_open_mode mode, fsdp_error *err)
{
    int flags = O_CLOEXEC | (mode == FSDP_TO_READ ? O_RDONLY : O_WRONLY) |
                (mode == FSDP_TO_CREATE ? O_CREAT | O_EXCL : 0);
    int fd = (int)TEMP_FAILURE_RETRY(open(path, flags | O_NONBLOCK, 0666)); /* it may be a pipe */
    fsdp_status st = FSDP_OK;
    struct stat found;

    /* No pipe says this: the file has a lease, as NFS and Samba servers take, which must end. */
    if (fd < 0 && errno == EWOULDBLOCK)
        fd = (int)TEMP_FAILURE_RETRY(open(path, flags, 0666));
    file->lacks_handle = fd < 0 && (errno == EMFILE || errno == ENFILE);
    if (fd < 0 && errno == ENOENT)
        return fsdp_fail(err, FSDP_ERR_NOT_FOUND, "the file is missing");
    if (fd < 0)
        return fsdp_fail_errno(err, errno, "cannot %s it", flags & O_CREAT ? "create" : "open");
    if (fstat(fd, &found) != 0)
        st = fsdp_fail_errno(err, errno, "cannot examine it");
    else if (!S_ISREG(found.st_mode))
        st = fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "it is not a regular file");
    if (st == FSDP_OK)
        *info = describe(&found);
    else
        close(fd);
    file->handle = (uintptr_t)fd;
    return st;
}

static fsdp_status read_all(int fd, uint64_t offset, size_t size, void *data, fsdp_error *err)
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

/* A descriptor pins the file against a rename, but torch.save writes over it in place. */
static fsdp_status read_file(const fsdp_file *file, uint64_t offset, size_t size, void *data,
                             fsdp_error *err)
{
    fsdp_status st = read_all((int)file->handle, offset, size, data, err);
    struct stat found;

    if (file->is_scratch || file->is_write_once || st == FSDP_ERR_IO)
        return st;
    if (fstat((int)file->handle, &found) != 0)
        return fsdp_fail_errno(err, errno, "cannot examine it");
    if ((uint64_t)found.st_size != file->size || nanoseconds(found.st_mtim) != file->modified_ns)
        return fsdp_fail(err, FSDP_ERR_REPLACED, "it " FSDP_WAS_REPLACED);
    return st;
}

/* Starts the write-back early, so that the disk works while we do, and gives up the pages that it
 * has cleaned. They are then reused instead of fresh ones, and the trainer's own cache stays. The
 * start of the file, where a table may be, is kept. Both are hints: they wait for nothing, and
 * fsync still reports what goes wrong. */
static void advise(fsdp_file *file, uint64_t offset, size_t size)
{
    uint64_t before = atomic_fetch_add(&file->written, size);

    if (before % WRITE_BACK_STEP + size >= WRITE_BACK_STEP)
        sync_file_range((int)file->handle, 0, 0, SYNC_FILE_RANGE_WRITE);
    if (before % EVICTION_STEP + size >= EVICTION_STEP && offset > 2 * EVICTION_STEP)
        posix_fadvise((int)file->handle, EVICTION_STEP, (off_t)(offset - 2 * EVICTION_STEP),
                      POSIX_FADV_DONTNEED);
}

static fsdp_status write_file(fsdp_file *file, uint64_t offset, size_t size, const void *data,
                              fsdp_error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t put = pwrite((int)file->handle, (const char *)data + done, size - done,
                             (off_t)(offset + done));

        if (put == 0 || (put < 0 && errno != EINTR))
            return fsdp_fail_errno(err, put == 0 ? ENOSPC : errno, "cannot write");
        done += put > 0 ? (size_t)put : 0;
    }
    if (!file->is_scratch)
        advise(file, offset, size);
    return FSDP_OK;
}

static fsdp_status finish_file(fsdp_file *file, fsdp_error *err)
{
    if (TEMP_FAILURE_RETRY(fsync((int)file->handle)) != 0)
        return fsdp_fail_errno(err, errno, "cannot flush to disk");
    return FSDP_OK;
}

static fsdp_status close_file(fsdp_file *file, fsdp_error *err)
{
    /* Linux has released the descriptor even when interrupted. */
    if (close((int)file->handle) != 0 && errno != EINTR)
        return fsdp_fail_errno(err, errno, "cannot close");
    return FSDP_OK;
}

static fsdp_status publish(const char *temporary, const char *path, bool replace, fsdp_error *err)
{
    return fsdp_posix_filesystem.rename(temporary, path, replace, err);
}

static fsdp_status remove_file(const char *path, fsdp_error *err)
{
    if (unlink(path) != 0 && errno != ENOENT)
        return fsdp_fail_errno(err, errno, "cannot remove %s", path);
    return FSDP_OK;
}

/* A file that has lost its name cannot be renamed. */
static fsdp_status fence(const char *temporary, const char *placeholder, fsdp_error *err)
{
    fsdp_status st =
        placeholder ? publish(temporary, placeholder, true, err) : remove_file(temporary, err);

    return st == FSDP_ERR_REPLACED ? FSDP_OK : st;
}

static fsdp_status copy(const char *from, const char *to, fsdp_error *err)
{
    if (link(from, to) == 0 || errno == ENOENT)
        return FSDP_OK;
    if (errno == EPERM || errno == ENOTSUP || errno == ENOSYS)
        return publish(from, to, false, err);
    return fsdp_fail_errno(err, errno, "cannot link %s to %s", from, to);
}

/* No unlink is conditional, so the file is renamed out of any save's reach and then checked. */
static fsdp_status remove_version(const char *path, const fsdp_version_token *version,
                                  const char *aside, bool keep, fsdp_error *err)
{
    fsdp_file_info found;
    fsdp_status st = FSDP_OK;

    if (stat_path(&found, path, NULL) != FSDP_OK || fsdp_same_version(&found.version, version)) {
        st = fence(path, aside, err);
        if (st != FSDP_OK || stat_path(&found, aside, NULL) != FSDP_OK)
            return st;
        if (fsdp_same_version(&found.version, version))
            return keep ? FSDP_OK : remove_file(aside, err);
        st = fsdp_storage_put_back(aside, path, err);
    }
    return st == FSDP_OK ? fsdp_fail(err, FSDP_ERR_REPLACED, "%s has been replaced", path) : st;
}

const fsdp_driver fsdp_posix_driver = {.filesystem = &fsdp_posix_filesystem,
                                       .limits = limits,
                                       .now = now,
                                       .stat = stat_path,
                                       .list = list,
                                       .open = open_file,
                                       .read = read_file,
                                       .write = write_file,
                                       .finish = finish_file,
                                       .close = close_file,
                                       .publish = publish,
                                       .fence = fence,
                                       .copy = copy,
                                       .remove = remove_file,
                                       .remove_version = remove_version};

/* /var/tmp rather than /tmp, which is often memory. */
const char *fsdp_scratch_directory(void)
{
    const char *directory = secure_getenv("TMPDIR");

    return directory && *directory ? directory : "/var/tmp";
}

fsdp_status fsdp_scratch_open(fsdp_file *file, fsdp_error *err)
{
    fsdp_path path = fsdp_path_in(fsdp_scratch_directory(), "fsdp-ckpt.XXXXXX");
    int fd = mkostemp(path.text, O_CLOEXEC);

    if (fd < 0)
        return fsdp_fail_errno(err, errno, "cannot create a file");
    unlink(path.text);
    *file = (fsdp_file){&fsdp_posix_driver, (uintptr_t)fd, .is_scratch = true};
    return FSDP_OK;
}
