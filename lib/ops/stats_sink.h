/* A sink that keeps nothing of the tensors but, if asked, their statistics. */
#ifndef FSDP_OPS_STATS_SINK_H
#define FSDP_OPS_STATS_SINK_H

#include "copy/sink.h"

typedef struct fsdp_running_stats {
    double min, max, sum, squares; /* of the finite elements */
    uint64_t finite, nan, inf;
    uint64_t first_bad; /* the position of the first NaN or inf */
} fsdp_running_stats;

/* Makes a sink, in the arena, with an item for each of the catalog's tensors. Those whose dtype
 * `has_stats` get statistics; it may be NULL. */
fsdp_status fsdp_stats_sink_init(fsdp_sink *sink, fsdp_arena *arena, const fsdp_catalog *catalog,
                                 bool (*has_stats)(fsdp_dtype), fsdp_error *err);

/* After the job, for an item with statistics. The result does not depend on the threads. */
fsdp_running_stats fsdp_stats_sink_total(const fsdp_item *item);

#endif
