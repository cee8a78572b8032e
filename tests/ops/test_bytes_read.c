/* Ranks that divide a job also divide its reading, by the kernel's count. */
#include "operations.h"
#include "processes.h"

#define EXIT_SKIPPED 77

/* By this process; 0 if the kernel does not count. */
static uint64_t bytes_read(void)
{
    FILE *counters = fopen("/proc/self/io", "r");
    char line[64] = "";
    bool is_read;

    if (!counters)
        return 0;
    is_read = fgets(line, sizeof line, counters) != NULL;
    return fclose(counters) == 0 && is_read ? strtoull(line + strlen("rchar:"), NULL, 10) : 0;
}

static void read_a_third(fsdp_comm *comm, const void *context)
{
    uint64_t third = BIG_BYTES / 3 * (((const job *)context)->verb == DIFF ? 2 : 1);
    uint64_t before = bytes_read(), read;
    size_t rank = fsdp_comm_rank(comm);

    run_rank(comm, rank, context);
    read = bytes_read() - before;
    ck_assert_str_eq(outcomes[rank].err.message, "");
    ck_assert_uint_eq(outcomes[rank].summary.unchecked_bytes, 0);
    ck_assert_uint_ge(read, third);
    ck_assert_uint_le(read, third + third / 10);
}

START_TEST(each_rank_reads_its_part_of_one_tensor_and_no_more)
{
    save_big("in", false);
    for (int i = 0; i < 2 * VERBS; i++)
        run_processes(3, false, read_a_third,
                      &(job){(verb)(i % VERBS), scratch(i < VERBS ? "in" : "dcp"),
                             scratch(i % VERBS == DIFF ? "in" : "out"), .shards = 6});
}
END_TEST

int main(void)
{
    static const test_entry entries[] = {{&each_rank_reads_its_part_of_one_tensor_and_no_more, 1},
                                         {0}};

    if (bytes_read() > 0)
        return run_tests("test_bytes_read", entries);
    puts("skipped: the kernel does not count I/O");
    return EXIT_SKIPPED;
}
