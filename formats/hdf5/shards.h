/* The shards of a checkpoint that is being read. Each is checked once, when first needed. */
#ifndef FSDP_HDF5_SHARDS_H
#define FSDP_HDF5_SHARDS_H

#include "formats/hdf5/table.h"

/* The source's `state`. It lives in the catalog's arena. */
typedef struct fsdp_h5_reader {
    fsdp_save_id save_id;
    fsdp_h5_manifest manifest;
    size_t shard_count;
    struct fsdp_h5_shard *shards;
} fsdp_h5_reader;

/* Names the files, for a source whose manifest has been read. Opens none. */
fsdp_status fsdp_h5_shards_init(fsdp_source *source, fsdp_error *err);
void fsdp_h5_shards_release(fsdp_source *source);

/* The shard's table, once the file has proved to be the right one, whole, and unchanged outside
 * its blocks. Any thread may call this. */
fsdp_status fsdp_h5_shard_table(const fsdp_h5_table **out, fsdp_source *source, size_t shard,
                                fsdp_error *err);

fsdp_status fsdp_h5_shard_check(fsdp_source *source, size_t shard, bool thorough, fsdp_error *err);

/* The save id in a directory's manifest. FSDP_ERR_NOT_FOUND if there is none, and
 * FSDP_ERR_UNSUPPORTED if it is another program's file. */
fsdp_status fsdp_h5_committed_id(fsdp_save_id *id, const char *directory, fsdp_error *err);

#endif
