/* Sharing out a job's memory among its workers. */
#ifndef FSDP_ENGINE_BUDGET_H
#define FSDP_ENGINE_BUDGET_H

#include "core/sink.h"

typedef struct fsdp_budget {
    size_t workers;
    size_t cache; /* for each worker's workspace of each source */
} fsdp_budget;

fsdp_budget fsdp_budget_for(const fsdp_resources *resources, size_t source_count);

#endif
