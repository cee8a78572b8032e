/* The files of saves that have not committed, in any output format. Nothing tells a killed save
 * from a running one, so each is fenced before it loses a file: see commit.h. */
#ifndef FSDP_CHECKPOINT_LEFTOVERS_H
#define FSDP_CHECKPOINT_LEFTOVERS_H

#include "checkpoint/commit.h"

typedef struct fsdp_leftovers {
    const char *path;
    const fsdp_format *format; /* NULL for one temporary file */
    fsdp_buf names;            /* in the directory */
    uint64_t bytes;
    int64_t last_write_ns;
} fsdp_leftovers;

/* Whether `path` is a temporary file, or a directory that has such files. If so, free its names. */
bool fsdp_leftovers_find(fsdp_leftovers *out, const char *path);

/* Removes them, and their directory if that is then empty. Returns whether they are gone. */
bool fsdp_leftovers_reclaim(const fsdp_leftovers *left);

/* If the filesystem has less room than the catalog's tensors take, reclaims the leftovers that lie
 * beside a commit that has begun, unless they are still being written. */
void fsdp_make_room(const fsdp_commit *commit, const fsdp_catalog *catalog);

#endif
