/* Reading one of DCP's pickled metadata files, and the values that it points to. */
#ifndef FSDP_FORMATS_DCP_METADATA_H
#define FSDP_FORMATS_DCP_METADATA_H

#include "copy/source.h"

typedef struct fsdp_dcp_metadata {
    const char *name; /* relative to the source's path */
    const char *data;
    size_t size;
    bool is_one_ranks; /* then a tensor that lacks pieces is sharded, not damaged */
} fsdp_dcp_metadata;

/* Adds the data files to a source that has storages, and gives a dict. Errors name the file. */
fsdp_status fsdp_dcp_read_metadata(fsdp_node **out, fsdp_source *source, fsdp_arena *arena,
                                   const fsdp_dcp_metadata *metadata, fsdp_error *err);

#endif
