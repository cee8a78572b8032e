/* Random shapes, dtypes and layouts, through every way of storing them, against plain arrays. The
 * loop index is the seed. */
#include "ranks.h"
#include "sample.h"

typedef struct {
    sample tensors;
    test_path path;
    uint64_t layout_seed;
    fsdp_compression compression;
} stage;

static void save_rank(fsdp_comm *comm, size_t rank, const void *context)
{
    const stage *s = context;

    sample_save(&s->tensors, comm, s->path.text, s->layout_seed, s->compression);
}

static void load_rank(fsdp_comm *comm, size_t rank, const void *context)
{
    const stage *s = context;

    sample_load(&s->tensors, comm, s->path.text, s->layout_seed);
    sample_exchange(&s->tensors, comm, (fsdp_kind)(s->layout_seed % 3), s->layout_seed);
}

static void check_stage(stage *s, uint64_t *seed)
{
    sample_check(&s->tensors, s->path.text);
    s->layout_seed = draw(seed, UINT64_MAX);
    run_ranks(1 + draw(seed, 5), load_rank, s);
}

static bool fits_safetensors(const sample *s)
{
    for (size_t i = 0; i < SAMPLE_TENSORS; i++)
        if (s->tensors[i].dtype == FSDP_COMPLEX32 || s->tensors[i].dtype == FSDP_COMPLEX128)
            return false;
    return true;
}

/* Converts the stage's checkpoint to `name`, as one file if `world_size` is 0, and moves on to it.
 */
static void convert(stage *s, const char *name, size_t world_size, fsdp_compression compression)
{
    fsdp_write_options options = {sizeof options, .compression = compression};
    fsdp_checkpoint *from, *to;
    fsdp_report *report;

    ASSERT_OK(fsdp_open(&from, s->path.text, NULL, &err));
    s->path = scratch(name);
    ASSERT_OK(world_size > 0 ? fsdp_reshard(NULL, from, s->path.text, world_size, &options, &err)
                             : fsdp_merge(NULL, from, s->path.text, &options, &err));
    ASSERT_OK(fsdp_open(&to, s->path.text, NULL, &err));
    ASSERT_OK(fsdp_diff(&report, from, to, NULL, &err));
    ck_assert_uint_eq(fsdp_report_summary(report)->problems, 0);
    fsdp_report_free(report);
    fsdp_close(from);
    fsdp_close(to);
}

START_TEST(any_layout_reshards_to_any_other)
{
    uint64_t seed = (uint64_t)_i;
    stage s = {sample_new(seed, _i % 8 == 0), scratch(_i % 3 == 0 ? "saved.h5" : "saved"),
               draw(&seed, UINT64_MAX), (fsdp_compression)draw(&seed, 2)};

    run_ranks(1 + draw(&seed, 5), save_rank, &s);
    check_stage(&s, &seed);
    convert(&s, "resharded", 1 + draw(&seed, 9), (fsdp_compression)draw(&seed, 2));
    check_stage(&s, &seed);
    convert(&s, "merged.h5", 0, (fsdp_compression)draw(&seed, 2));
    check_stage(&s, &seed);
    if (fits_safetensors(&s.tensors)) {
        convert(&s, "merged.safetensors", 0, FSDP_COMPRESS_NONE);
        check_stage(&s, &seed);
    }
    sample_free(&s.tensors);
}
END_TEST

const test_entry tests[] = {{&any_layout_reshards_to_any_other, RANDOM_CASES(160)}, {0}};
