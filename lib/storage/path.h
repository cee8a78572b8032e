/* Paths and URLs as text. Nothing here allocates, fails or looks at a file. */
#ifndef FSDP_STORAGE_PATH_H
#define FSDP_STORAGE_PATH_H

#include "util/bytes.h"

#include <limits.h>

/* A path that does not fit is cut to a length that is still too long for any storage, so the call
 * that uses it fails. The text of a returned path lasts until the end of the statement. */
typedef struct fsdp_path {
    char text[PATH_MAX + 1];
} fsdp_path;

fsdp_path fsdp_path_of(const char *text);

/* The directory, a slash, and a name as printf() makes it. */
FSDP_PRINTF(2, 3) fsdp_path fsdp_path_in(const char *directory, const char *format, ...);

/* Without slashes at its end. */
fsdp_path fsdp_path_trimmed(const char *path);

/* The directory that holds `path`. That of "/", "." or a URL's bucket is the same again. */
fsdp_path fsdp_path_above(const char *path);

/* Moves to that directory. False if there is none above. */
bool fsdp_path_ascend(fsdp_path *path);

const char *fsdp_path_base(const char *path);

/* Whether a relative path from a file stays inside the directory it is relative to. */
bool fsdp_path_stays_inside(const char *path, size_t size);

/* Whether it has one of the endings, which are NULL or end with NULL. */
bool fsdp_path_ends_in(const char *path, const char *const *endings);

#endif
