/* The records of a zip whose entries are stored, each on a 64-byte boundary for mmap. Their sizes
 * do not depend on the CRCs, so a zip can be laid out first and filled in any order. */
#ifndef FSDP_FORMATS_COMMON_ZIP_ZIP_WRITE_H
#define FSDP_FORMATS_COMMON_ZIP_ZIP_WRITE_H

#include "util/bytes.h"

typedef struct fsdp_zip_record {
    char name[40];
    uint64_t start; /* of its local header, from the start of the zip */
    uint64_t size;
    uint32_t crc;
} fsdp_zip_record;

/* What goes before the entry's contents, and what goes in the central directory. */
void fsdp_zip_put_header(fsdp_buf *out, const fsdp_zip_record *record);
void fsdp_zip_put_listing(fsdp_buf *out, const fsdp_zip_record *record);

/* What follows a central directory of `count` listings and `size` bytes, from `start`. */
void fsdp_zip_put_end(fsdp_buf *out, uint64_t count, uint64_t start, uint64_t size);

#endif
