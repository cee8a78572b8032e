#include "mpi_main.h"
#include "sample.h"

START_TEST(a_save_loads_on_fewer_ranks_in_another_layout)
{
    sample s = sample_new((uint64_t)_i, _i == 0);
    fsdp_comm *fewer;
    MPI_Comm half;

    sample_save(&s, world, scratch("ckpt").text, (uint64_t)_i, (fsdp_compression)(_i % 2));
    sample_load(&s, world, scratch("ckpt").text, (uint64_t)_i + 100);
    MPI_Comm_split(MPI_COMM_WORLD, (int)(world_rank % 2), 0, &half);
    ASSERT_OK(fsdp_comm_from_mpi(&fewer, half, &err));
    sample_load(&s, fewer, scratch("ckpt").text, (uint64_t)_i + 200);
    fsdp_comm_free(fewer);
    MPI_Comm_free(&half);
    sample_free(&s);
}
END_TEST

START_TEST(a_message_may_be_longer_than_a_fragment)
{
    enum {
        SIZE = 5000001
    };
    char *metadata = allocate(SIZE);
    fsdp_state *s = fsdp_state_new(), *empty = fsdp_state_new();
    fsdp_node *loaded = fsdp_put(empty, fsdp_state_root(empty), "metadata", fsdp_make_none(empty));
    uint64_t seed = 4;
    const char *got;
    size_t size;

    for (size_t i = 0; i < SIZE; i++)
        metadata[i] = (char)draw(&seed, 256);
    if (world_rank == world_size - 1)
        fsdp_put(s, fsdp_state_root(s), "metadata", fsdp_make_bytes(s, metadata, SIZE));
    ASSERT_OK(fsdp_save(NULL, world, scratch("ckpt").text, s, NULL, &err));
    ASSERT_OK(fsdp_load(NULL, world, scratch("ckpt").text, empty, NULL, &err));
    got = fsdp_node_bytes(&size, loaded);
    ck_assert(size == SIZE && memcmp(got, metadata, SIZE) == 0);
    fsdp_state_free(s);
    fsdp_state_free(empty);
    free(metadata);
}
END_TEST

START_TEST(a_rank_that_comes_too_late_gets_the_same_verdict)
{
    fsdp_save_options options = {sizeof options, .timeout = 2};
    fsdp_state *s = fsdp_state_new();

    if (world_rank == 1)
        MPI_Barrier(MPI_COMM_WORLD);
    ASSERT_FAILS(fsdp_save(NULL, world, scratch("ckpt").text, s, &options, &err), FSDP_ERR_TIMEOUT,
                 "rank 1 did not answer");
    if (world_rank != 1)
        MPI_Barrier(MPI_COMM_WORLD);
    ck_assert_uint_eq(count_files("*"), 0);
    fsdp_state_free(s);
}
END_TEST

const test_entry tests[] = {{&a_save_loads_on_fewer_ranks_in_another_layout, 10},
                            {&a_message_may_be_longer_than_a_fragment, 1},
                            {&a_rank_that_comes_too_late_gets_the_same_verdict, 1},
                            {0}};
