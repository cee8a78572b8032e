/* Ranks on one host divide the CPUs that they have in common. */
#include "copy/budget.h"
#include "processes.h"

#include <sched.h>

typedef enum {
    TOGETHER,
    BOUND_APART,
    TOLD,
    CASES
} arrangement;

static void bind_to_cpu(size_t nth)
{
    cpu_set_t set;

    sched_getaffinity(0, sizeof set, &set);
    for (size_t cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &set) && seen++ != nth)
            CPU_CLR(cpu, &set);
    ck_assert_int_eq(sched_setaffinity(0, sizeof set, &set), 0);
}

static size_t cpu_count(void)
{
    cpu_set_t set;

    sched_getaffinity(0, sizeof set, &set);
    return (size_t)CPU_COUNT(&set);
}

static void share(fsdp_comm *comm, const void *context)
{
    arrangement how = *(const arrangement *)context;
    fsdp_resources resources = {.threads = how == TOLD ? 5 : 0};
    bool apart = how == BOUND_APART && cpu_count() > 1;
    fsdp_group group;

    if (apart)
        bind_to_cpu(fsdp_comm_rank(comm));
    fsdp_group_init(&group, comm, 60, FSDP_OK);
    ck_assert_int_eq(fsdp_divide_cpus(&resources, &group), FSDP_OK);
    ck_assert_uint_eq(comm->neighbours, apart ? 1 : 2);
    ck_assert_uint_eq(resources.threads, how == TOLD ? 5 : (cpu_count() + 1) / 2);
}

START_TEST(two_ranks_halve_their_cpus)
{
    run_processes(2, false, share, &(arrangement){(arrangement)_i});
}
END_TEST

const test_entry tests[] = {{&two_ranks_halve_their_cpus, CASES}, {0}};
