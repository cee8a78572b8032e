/* The earlier names of some calls in storage.h, until their last callers have changed. */
#ifndef FSDP_STORAGE_OS_H
#define FSDP_STORAGE_OS_H

#include "storage/storage.h"

#include <sys/stat.h>

#define fsdp_os_read_file fsdp_storage_read
#define fsdp_os_list fsdp_storage_list
#define fsdp_os_time_at(path) fsdp_driver_for(path)->now(path)

static inline bool fsdp_same_stat(const struct stat *a, const struct stat *b)
{
    return a->st_ino == b->st_ino && a->st_size == b->st_size &&
           a->st_mtim.tv_sec == b->st_mtim.tv_sec && a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

#define fsdp_same_version(a, b) \
    _Generic((b), struct stat * : fsdp_same_stat, default : fsdp_same_version)(a, b)

static inline const char *fsdp_path_join(fsdp_buf *out, const char *directory, const char *name)
{
    out->size = 0;
    fsdp_buf_text(out, fsdp_path_in(directory, "%s", name).text);
    return fsdp_buf_string(out);
}

static inline const char *fsdp_path_parent(fsdp_buf *out, const char *path)
{
    out->size = 0;
    fsdp_buf_text(out, fsdp_path_above(path).text);
    return fsdp_buf_string(out);
}

#endif
