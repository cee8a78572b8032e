/* Dividing work among ranks. Each rank works out its own partition, and they are consecutive. */
#ifndef FSDP_OPS_PARTITION_H
#define FSDP_OPS_PARTITION_H

#include "comm/rounds.h"
#include "copy/sink.h"

typedef struct fsdp_partition {
    size_t first, end;
} fsdp_partition;

/* Of things that cost alike. */
fsdp_partition fsdp_partition_evenly(const fsdp_group *group, size_t count);

/* Of things that cannot be cut. Rank 0 gets the first. */
fsdp_partition fsdp_partition_by_size(const fsdp_group *group, const uint64_t *sizes, size_t count);

/* A sink that has one rank's partition of another sink's bytes. */
typedef struct fsdp_sink_partition {
    fsdp_sink sink; /* its items are some of the other's */
    fsdp_sink *whole;
    uint64_t first, end; /* elements, of the first item and of the last */
    uint64_t total_bytes;
} fsdp_sink_partition;

/* Each item of `whole` must be its whole tensor, and only describe() and write() are passed on.
 * Tensors are cut between windows, so that the ranks deliver the very windows that one would. */
void fsdp_partition_sink(fsdp_sink_partition *out, fsdp_sink *whole, const fsdp_group *group);

#endif
