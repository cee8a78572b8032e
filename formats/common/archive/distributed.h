/* What a pickled DTensor or ShardedTensor says of its rank's parts. */
#ifndef FSDP_FORMATS_COMMON_ARCHIVE_DISTRIBUTED_H
#define FSDP_FORMATS_COMMON_ARCHIVE_DISTRIBUTED_H

#include "formats/common/pickle/match.h"

/* The most shards that one rank may have of one ShardedTensor, or boxes of one DTensor. */
#define FSDP_MAX_LOCAL_SHARDS 4096

/* What a file's tensors say of the job that wrote it. Start from {0}. */
typedef struct fsdp_job_facts {
    bool has_shards;
    bool knows_rank;
    uint64_t rank;
    uint64_t least_world_size;
} fsdp_job_facts;

typedef struct fsdp_local_part {
    fsdp_box box;
    const fsdp_py *tensor;
    fsdp_box local; /* where in `tensor` the part starts, and the shape that `tensor` must have */
} fsdp_local_part;

typedef struct fsdp_distributed {
    const fsdp_py *dtype;
    fsdp_box whole;
    fsdp_buf parts; /* of fsdp_local_part; free it, even on failure */
    uint64_t steps; /* that it took to find them */
} fsdp_distributed;

bool fsdp_py_is_distributed(const fsdp_py *py);

/* Any other wrapper subclass whose state is a dict of attributes, such as a quantised weight. */
bool fsdp_py_is_subclass(const fsdp_py *py);

/* A placement that does not say exactly where the parts lie is FSDP_ERR_UNSUPPORTED. */
fsdp_status fsdp_distributed_read(fsdp_distributed *out, fsdp_job_facts *facts, const fsdp_py *py,
                                  fsdp_error *err);

#endif
