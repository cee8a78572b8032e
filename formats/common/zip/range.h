/* A range of a file, read as it is or through the zstd frame that it is. */
#ifndef FSDP_FORMATS_COMMON_ZIP_RANGE_H
#define FSDP_FORMATS_COMMON_ZIP_RANGE_H

#include "storage/files.h"

/* About what an open zstd stream holds, at the levels that people use. */
#define FSDP_STREAM_SIZE (3 * FSDP_MIB)

typedef struct fsdp_extent {
    size_t file;
    uint64_t offset, size;
    bool is_zstd;
    const char
        *memory; /* unless NULL, the contents: decoded from the file, and not in it as such */
} fsdp_extent;

/* A plain range may be read by many threads at once; a zstd range by one. */
typedef struct fsdp_range {
    fsdp_files *files;
    fsdp_extent extent;
    uint64_t size; /* of the contents */
    bool salvages; /* set it to have a damaged archive opened for the entries that are left */

    struct fsdp_stream *stream;
    fsdp_buf tail;          /* the contents' last bytes, where a zip has its directory */
    const fsdp_file *spool; /* unless NULL, it has the contents */
    uint64_t spool_offset;
} fsdp_range;

/* A zstd frame need not state its size, so this decompresses it once. Close it even on failure. */
fsdp_status fsdp_range_open(fsdp_range *range, fsdp_files *files, const fsdp_extent *extent,
                            fsdp_error *err);
void fsdp_range_close(fsdp_range *range);

/* Going backwards in a zstd range starts the stream again. */
fsdp_status fsdp_range_read(fsdp_range *range, uint64_t offset, size_t size, void *data,
                            fsdp_error *err);

/* A nameless temporary file. Start from {0}. */
typedef struct fsdp_spool {
    fsdp_file file;
    uint64_t size;
} fsdp_spool;

/* Decompresses the range to the end of the spool, after which it reads in any order, and holds no
 * stream. The spool must outlive it. */
fsdp_status fsdp_range_spool(fsdp_range *range, fsdp_spool *spool, fsdp_error *err);
void fsdp_spool_close(fsdp_spool *spool);

#endif
