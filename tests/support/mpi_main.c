/* Tests run one at a time, so that a failure on one rank ends the job instead of hanging it. */
#include "mpi_main.h"

#define EXIT_SKIPPED 77 /* as Meson reads it */

fsdp_comm *world;
size_t world_rank, world_size;

static void run_one(const char *program, const TTest *test, int repeat)
{
    Suite *suite = suite_create(program);
    TCase *one = tcase_create("mpi");
    SRunner *runner = srunner_create(suite);

    tcase_add_loop_test(one, test, repeat, repeat + 1);
    suite_add_tcase(suite, one);
    srunner_set_fork_status(runner, CK_NOFORK);
    srunner_run_all(runner, CK_SILENT);
    if (srunner_ntests_failed(runner) > 0) {
        printf("on rank %zu of %zu:\n", world_rank, world_size);
        srunner_print(runner, CK_NORMAL);
        fflush(stdout);
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
    srunner_free(runner);
}

int main(int argc, char **argv)
{
    bool threaded = argc > 1 && strcmp(argv[1], "multiple") == 0;
    int count = 0, provided;

    MPI_Init_thread(&argc, &argv, threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &provided);
    if (threaded && provided != MPI_THREAD_MULTIPLE) {
        printf("skipped: this MPI does not give MPI_THREAD_MULTIPLE\n");
        MPI_Finalize();
        return EXIT_SKIPPED;
    }
    for (const test_entry *entry = tests; entry->test; entry++) {
        if (entry->needs_threads && !threaded)
            continue; /* it belongs to the run that asks for them */
        for (int repeat = 0; repeat < entry->repeats; repeat++, count++) {
            if (fsdp_comm_from_mpi(&world, MPI_COMM_WORLD, NULL) != FSDP_OK)
                MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
            world_rank = fsdp_comm_rank(world);
            world_size = fsdp_comm_world_size(world);
            if (world_rank == 0)
                make_scratch();
            MPI_Bcast(&scratch_directory, sizeof scratch_directory, MPI_BYTE, 0, MPI_COMM_WORLD);
            run_one(argv[0], *entry->test, repeat);
            MPI_Barrier(MPI_COMM_WORLD);
            if (world_rank == 0)
                remove_scratch();
            fsdp_comm_free(world);
        }
    }
    if (world_rank == 0)
        printf("%d checks passed on %zu ranks\n", count, world_size);
    MPI_Finalize();
    return EXIT_SUCCESS;
}
