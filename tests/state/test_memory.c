/* Gathering a large model on MPI ranks: who grows, and by how much. The model has FSDP_TEST_MIB
 * mebibytes, or 128. */
#include "mpi_main.h"

#include <dirent.h>
#include <sys/resource.h>

#define LAYERS 8
#define COLUMNS 4099
#define ALLOWED_MIB 16

static double peak_mib(void)
{
    struct rusage usage;

    getrusage(RUSAGE_SELF, &usage);
    return (double)usage.ru_maxrss / 1024;
}

static int count_descriptors(void)
{
    DIR *directory = opendir("/proc/self/fd");
    int count = 0;

    while (directory && readdir(directory))
        count++;
    ck_assert(directory && closedir(directory) == 0);
    return count;
}

static void check_full(fsdp_state *dict, uint64_t layer_size)
{
    const fsdp_node *model = fsdp_node_find(fsdp_state_root(dict), "model");
    uint64_t wrong = 0;

    ck_assert_uint_eq(fsdp_node_count(model), world_rank == 0 ? LAYERS : 0);
    for (size_t layer = 0; layer < fsdp_node_count(model); layer++) {
        const uint32_t *data = fsdp_node_part(fsdp_node_child(model, layer), 0)->data;

        for (uint64_t i = 0; i < layer_size; i++)
            wrong += data[i] != (uint32_t)(layer * layer_size + i);
    }
    ck_assert_uint_eq(wrong, 0);
}

START_TEST(only_the_receiver_grows_and_a_full_save_grows_no_one)
{
    const char *setting = getenv("FSDP_TEST_MIB");
    uint64_t mib = setting ? strtoull(setting, NULL, 10) : 128,
             rows = (mib << 20) / LAYERS / COLUMNS / sizeof(uint32_t), count;
    fsdp_save_options full = {sizeof full, .kind = FSDP_KIND_FULL};
    fsdp_dict_options gather = {sizeof gather, FSDP_DICT_RANK0_ONLY | FSDP_DICT_OFFLOAD};
    fsdp_model *model = fsdp_model_new(world);
    fsdp_module *unit = fsdp_add_unit(model, NULL, NULL, NULL);
    fsdp_state *state = fsdp_state_new(), *dict;
    double before, after_first = 0, saving;
    int descriptors;
    uint32_t *slice;

    for (char name[] = "0"; *name < '0' + LAYERS; ++*name)
        fsdp_add_param(model, unit, name, FSDP_UINT32, 2, DIMS(rows, COLUMNS), 0);
    count = fsdp_unit_slice_size(unit);
    slice = allocate(count * sizeof *slice);
    for (uint64_t i = 0; i < count; i++)
        slice[i] = (uint32_t)(world_rank * count + i);
    fsdp_bind_unit(model, unit, slice, NULL);
    fsdp_put(state, fsdp_state_root(state), "model", fsdp_make_model(state, unit));

    before = peak_mib();
    descriptors = count_descriptors();
    ASSERT_OK(fsdp_save(NULL, world, scratch("full.h5").text, state, &full, &err));
    saving = peak_mib() - before;
    ck_assert_double_lt(saving, ALLOWED_MIB);
    for (int round = 0; round <= 20; round++) {
        ASSERT_OK(fsdp_state_dict(&dict, world, state, FSDP_KIND_FULL, &gather, &err));
        check_full(dict, rows * COLUMNS);
        fsdp_state_free(dict);
        after_first = round == 0 ? peak_mib() : after_first;
    }
    printf("rank %zu grew by %.1f MiB in a full save, %.1f with a gather, %.1f with 20 more\n",
           world_rank, saving, after_first - before, peak_mib() - before);
    ck_assert_double_lt(peak_mib() - after_first, ALLOWED_MIB);
    ck_assert(world_rank == 0 || peak_mib() - before < ALLOWED_MIB);
    ck_assert_int_eq(count_descriptors(), descriptors);

    memset(slice, 0, count * sizeof *slice);
    ASSERT_OK(fsdp_load(NULL, world, scratch("full.h5").text, state, NULL, &err));
    ASSERT_OK(fsdp_state_dict(&dict, world, state, FSDP_KIND_FULL, &gather, &err));
    check_full(dict, rows * COLUMNS);
    fsdp_state_free(dict);
    fsdp_state_free(state);
    fsdp_model_free(model);
    free(slice);
}
END_TEST

const test_entry tests[] = {{&only_the_receiver_grows_and_a_full_save_grows_no_one, 1}, {0}};
