/* The numbered data files of one checkpoint, behind a bounded number of descriptors. Once all are
 * added, any thread may use them. A file that was closed to make room must still be the same
 * file when it is opened again, or the call fails with FSDP_ERR_REPLACED.
 *
 * Errors do not name the file, since most callers have more to say: see fsdp_files_blame(). */
#ifndef FSDP_STORAGE_FILES_H
#define FSDP_STORAGE_FILES_H

#include "storage/os.h"

typedef struct fsdp_files fsdp_files;

fsdp_status fsdp_files_new(fsdp_files **out, bool writable, fsdp_error *err);
void fsdp_files_free(fsdp_files *files);

/* Gives the next number to directory/name, or to `name` if `directory` is NULL. Opens nothing. */
fsdp_status fsdp_files_add(fsdp_files *files, const char *directory, const char *name,
                           fsdp_error *err);

size_t fsdp_files_count(const fsdp_files *files);
const char *fsdp_files_path(const fsdp_files *files, size_t file);

/* If `st` is a failure, puts the file's path before the message. Returns `st`. */
fsdp_status fsdp_files_blame(const fsdp_files *files, size_t file, fsdp_status st, fsdp_error *err);

/* A file that is absent is FSDP_ERR_DAMAGED, as is one that ends before the bytes asked for. */
fsdp_status fsdp_files_size(uint64_t *out, fsdp_files *files, size_t file, fsdp_error *err);
fsdp_status fsdp_files_read(fsdp_files *files, size_t file, uint64_t offset, size_t size,
                            void *data, fsdp_error *err);

/* Creates the file, which must not exist, with mode 0666 less the umask. */
fsdp_status fsdp_files_create(fsdp_files *files, size_t file, fsdp_error *err);

/* Starts write-back as it goes, so that the disk works while we do. */
fsdp_status fsdp_files_write(fsdp_files *files, size_t file, uint64_t offset, size_t size,
                             const void *data, fsdp_error *err);

/* Makes the file durable and closes it. No other thread may be using it. */
fsdp_status fsdp_files_finish(fsdp_files *files, size_t file, fsdp_error *err);

#endif
