/* A sink that keeps nothing of the tensors but, if asked, their statistics. */
#ifndef FSDP_OPS_STATS_SINK_H
#define FSDP_OPS_STATS_SINK_H

#include "copy/sink.h"

typedef struct fsdp_running_stats {
    double min, max, sum, squares; /* of the finite elements */
    uint64_t finite, nan, inf;
    uint64_t first_bad; /* the position of the first NaN or inf */
} fsdp_running_stats;

/* Start from {0}. */
typedef struct fsdp_stats_sink {
    fsdp_sink sink;
    fsdp_arena arena;
} fsdp_stats_sink;

/* Makes room for all of a catalog's tensors, without adding any. */
fsdp_status fsdp_stats_sink_init(fsdp_stats_sink *stats, const fsdp_catalog *catalog,
                                 fsdp_error *err);
fsdp_status fsdp_stats_sink_add(fsdp_stats_sink *stats, const fsdp_tensor *tensor, bool with_stats,
                                fsdp_error *err);
void fsdp_stats_sink_free(fsdp_stats_sink *stats);

/* After the job, for an item with statistics. The result does not depend on the threads. */
fsdp_running_stats fsdp_stats_sink_total(const fsdp_item *item);

#endif
