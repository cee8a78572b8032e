/* The safetensors sink, for one file or for several. Every name of a tied tensor gets a copy, since
 * the format has no ties. */
#ifndef FSDP_FORMATS_SAFETENSORS_WRITE_H
#define FSDP_FORMATS_SAFETENSORS_WRITE_H

#include "formats/safetensors/safetensors.h"

typedef struct fsdp_st_place {
    size_t file;
    uint64_t offset;
} fsdp_st_place;

/* The first member of a sink that adds release() to the functions below. */
typedef struct fsdp_st_writer {
    fsdp_sink sink;
    fsdp_files *files;
    size_t file_count;
    fsdp_st_place *places; /* by entry */
} fsdp_st_writer;

/* The entry's tensor, if it is one that a file gets. */
const fsdp_tensor *fsdp_st_kept_tensor(const fsdp_entry *entry);

/* Divides the entries, in order, among files of at most `max_size` bytes; a larger tensor has a
 * file to itself. The caller then adds `file_count` paths to `files`, and perhaps others after
 * them. */
fsdp_status fsdp_st_divide(fsdp_st_writer *w, const fsdp_catalog *catalog, uint64_t max_size,
                           fsdp_error *err);

/* Creates those files with their headers, and lists the sink's items. */
fsdp_status fsdp_st_start(fsdp_st_writer *w, const fsdp_target *target, fsdp_error *err);

fsdp_status fsdp_st_write(fsdp_sink *sink, const fsdp_window *window, fsdp_error *err);

/* Of all the files, the caller's too. */
fsdp_status fsdp_st_finish(fsdp_buf *shard_info, fsdp_sink *sink, const uint64_t *crcs,
                           fsdp_error *err);
void fsdp_st_writer_clear(fsdp_st_writer *w);

#endif
