#include "engine/budget.h"

#include "core/gather.h"

#include <sched.h>
#include <unistd.h>

#define DEFAULT_MEMORY (64 * FSDP_MIB)

/* Each worker has a staging buffer and, at either end, a window and a workspace. */
#define WORKER_FIXED (FSDP_STAGING_SIZE + 2 * (FSDP_WINDOW_SIZE + FSDP_WORKSPACE_SIZE))

/* With the least cache that is of use: one window's worth. */
#define WORKER_FLOOR (WORKER_FIXED + FSDP_WINDOW_SIZE)

static size_t usable_cpus(void)
{
    cpu_set_t set;
    long online;

    if (sched_getaffinity(0, sizeof set, &set) == 0)
        return (size_t)CPU_COUNT(&set);
    online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (size_t)online : 1;
}

fsdp_budget fsdp_budget_for(const fsdp_resources *resources, size_t source_count)
{
    uint64_t memory =
        fsdp_max(resources->memory ? resources->memory : DEFAULT_MEMORY, WORKER_FLOOR);
    size_t workers =
        fsdp_min(resources->threads ? resources->threads : usable_cpus(), memory / WORKER_FLOOR);

    return (fsdp_budget){.workers = workers,
                         .cache = (memory / workers - WORKER_FIXED) / source_count};
}
