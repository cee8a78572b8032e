/* Which boxes of a pickled DTensor its rank holds. */
#ifndef FSDP_FORMATS_COMMON_ARCHIVE_PLACEMENTS_H
#define FSDP_FORMATS_COMMON_ARCHIVE_PLACEMENTS_H

#include "formats/common/archive/distributed.h"

typedef struct fsdp_mesh {
    size_t ndim;
    uint64_t shape[FSDP_MAX_DIMS], coordinate[FSDP_MAX_DIMS];
} fsdp_mesh;

typedef struct fsdp_dtensor {
    const fsdp_py *spec, *local;
    fsdp_mesh mesh;
    bool is_early; /* from a release before strided shards, which recorded them as plain ones */
} fsdp_dtensor;

/* Adds to `out`, which has the tensor's shape. */
fsdp_status fsdp_dtensor_place(fsdp_distributed *out, const fsdp_dtensor *dtensor, fsdp_error *err);

static inline fsdp_status fsdp_unknown_sharding(fsdp_error *err)
{
    return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                     "the record of its sharding has an unknown form; exclude it");
}

#endif
