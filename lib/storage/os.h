/* The system calls on files and directories. Calls that take a descriptor leave it to the caller
 * to name the file in an error; calls that take a path name it themselves. */
#ifndef FSDP_STORAGE_OS_H
#define FSDP_STORAGE_OS_H

#include "util/bytes.h"

#include <sys/stat.h>

/* A random name for one save: 16 lowercase hex digits. */
#define FSDP_SAVE_ID_SIZE 16

typedef struct fsdp_save_id {
    char text[FSDP_SAVE_ID_SIZE + 1];
} fsdp_save_id;

fsdp_status fsdp_save_id_new(fsdp_save_id *out, fsdp_error *err);

/* Whether `name` is `before`, a save id and `after`. */
bool fsdp_save_id_parse(fsdp_save_id *out, const char *name, const char *before, const char *after);

#define FSDP_SECOND INT64_C(1000000000)

/* The coarsest steps in which filesystems count time. */
#define FSDP_FILE_TICK (2 * FSDP_SECOND)

int64_t fsdp_nanoseconds(struct timespec time);

/* Nanoseconds since 1970, by this host's clock unless the filesystem of `path` disagrees: hosts
 * that share a file server share its clock. Touches `path`. */
int64_t fsdp_os_time_at(const char *path);

/* A URL is FSDP_ERR_ARGUMENT. The calls below that read or list a path check that too. */
fsdp_status fsdp_refuse_url(const char *path, fsdp_error *err);

/* Opens a regular file; anything else, such as a pipe that would block, is refused. An absent
 * file is FSDP_ERR_NOT_FOUND. The error does not name the file, and errno stays as open() set it.
 */
fsdp_status fsdp_os_open(int *fd, struct stat *info, const char *path, int flags, fsdp_error *err);

/* Whether two looks at a path saw the same file, unchanged. */
bool fsdp_same_version(const struct stat *a, const struct stat *b);

/* All `size` bytes, or a failure. A file that ends early is FSDP_ERR_DAMAGED. */
fsdp_status fsdp_os_read(int fd, uint64_t offset, size_t size, void *data, fsdp_error *err);
fsdp_status fsdp_os_write(int fd, uint64_t offset, size_t size, const void *data, fsdp_error *err);
fsdp_status fsdp_os_sync(int fd, fsdp_error *err);
fsdp_status fsdp_os_close(int fd, fsdp_error *err);

/* Appends at most `size` bytes from `offset`, and sets *file_size if it is not NULL. */
fsdp_status fsdp_os_read_part(fsdp_buf *out, uint64_t *file_size, const char *path, uint64_t offset,
                              uint64_t size, fsdp_error *err);

/* Appends a whole file. One larger than `limit` is FSDP_ERR_UNSUPPORTED. */
fsdp_status fsdp_os_read_file(fsdp_buf *out, const char *path, uint64_t limit, fsdp_error *err);

/* Appends the names in a directory, each with its NUL; fsdp_next_name() steps through them. */
fsdp_status fsdp_os_list(fsdp_buf *names, const char *path, fsdp_error *err);

/* Succeeds on a filesystem that cannot sync directories. */
fsdp_status fsdp_os_sync_directory(const char *path, fsdp_error *err);

/* Syncs the directories above `path` on its filesystem, since whoever made them may not have. Only
 * the first `vital` can fail the call. */
fsdp_status fsdp_os_sync_ancestors(const char *path, size_t vital, fsdp_error *err);

/* Succeeds if another process was quicker. */
fsdp_status fsdp_os_make_directory(const char *path, fsdp_error *err);

/* Atomic. Without `replace`, a taken name is FSDP_ERR_EXISTS. */
fsdp_status fsdp_os_rename(const char *from, const char *to, bool replace, fsdp_error *err);

/* Unlinks a file. Succeeds if another process was quicker. */
fsdp_status fsdp_os_remove(const char *path, fsdp_error *err);

/* Sets `out` to directory/name and returns it. */
const char *fsdp_path_join(fsdp_buf *out, const char *directory, const char *name);

/* Sets `out` to the directory that holds `path`, and returns it. */
const char *fsdp_path_parent(fsdp_buf *out, const char *path);

const char *fsdp_path_base(const char *path);

/* Whether a relative path from a file stays inside the directory it is relative to. */
bool fsdp_path_stays_inside(const char *path, size_t size);

#endif
