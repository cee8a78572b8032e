/* Verify, diff and reshard, divided among ranks, give what one process gives. */
#include "checkpoint/checkpoint.h"
#include "operations.h"
#include "sample.h"

#include <unistd.h>

/* One process's output is left under its format's name. */
static const outcome *same_as_alone(size_t ranks, const job *j)
{
    static outcome alone;
    job own = *j;

    if (j->verb == RESHARD)
        own.other = scratch(j->write.format);
    run_rank(NULL, 0, &own);
    alone = outcomes[0];
    ck_assert_msg(alone.err.status == FSDP_OK, "%s", alone.err.message);
    ck_assert_str_eq(run_on_all(ranks, j)->err.message, "");
    ck_assert_str_eq(outcomes[0].findings, alone.findings);
    return &outcomes[0];
}

static void save_sample(fsdp_comm *comm, size_t rank, const void *s)
{
    sample_save(s, comm, scratch("in").text, ((const sample *)s)->fingerprint,
                (fsdp_compression)(((const sample *)s)->fingerprint % 2));
}

START_TEST(random_layouts_keep_their_bytes)
{
    uint64_t seed = (uint64_t)_i, bytes = 0;
    sample s = sample_new(seed, _i % 4 == 0);
    job j = {RESHARD, scratch("in"), scratch("dcp"), .write.format = "dcp"};

    for (size_t i = 0; i < SAMPLE_TENSORS; i++)
        bytes += s.tensors[i].elements * s.tensors[i].element_size;
    run_ranks(3, save_sample, &s);
    for (int pass = 0; pass < 2; pass++) {
        job check = {VERIFY, j.other, j.input};

        j.shards = 1 + draw(&seed, 6);
        ck_assert_uint_eq(assert_sound(1 + draw(&seed, 5), &j)->fingerprint, s.fingerprint);
        sample_check(&s, j.other.text);
        ck_assert_uint_eq(same_as_alone(2 + draw(&seed, 6), &check)->summary.unchecked_bytes, 0);
        check.verb = DIFF;
        ck_assert_uint_eq(assert_sound(2 + draw(&seed, 6), &check)->bytes, bytes);
        j = (job){RESHARD, scratch("dcp"), scratch("hdf5"),
                  .write.compression = (fsdp_compression)draw(&seed, 2)};
    }
    sample_free(&s);
}
END_TEST

static const struct {
    const char *path, *select;
} inputs[] = {
    {TEST_DATA "/ranks-fsdp1-local-w2/ckpt"},
    {TEST_DATA "/accelerate-fsdp2-w2/ckpt", "model"},
    {TEST_DATA "/dcp-fsdp1-w4/ckpt", "optim"},
    {TEST_DATA "/dcp-hf-safetensors/ckpt"},
    {TEST_DATA "/dcp-hsdp-2x2/ckpt"},
    {TEST_DATA "/dcp-tp-2x2/ckpt"},
    {TEST_DATA "/dcp-views/ckpt"},
    {TEST_DATA "/dcp-zstd/ckpt"},
    {TEST_DATA "/ranks-dtensor-tp-2x2/ckpt"},
    {TEST_DATA "/ranks-fairscale-w3/ckpt"},
    {TEST_DATA "/ranks-shardedtensor-w2/ckpt"},
    {TEST_DATA "/safetensors-indexed/ckpt"},
    {TEST_DATA "/safetensors-single/ckpt.safetensors"},
    {TEST_DATA "/torch-full/ckpt.pt"},
    {TEST_DATA "/torch-legacy/ckpt.pt"},
    {TEST_DATA "/torch-views/ckpt.pt"},
};

START_TEST(every_kind_of_input_serves)
{
    job j = {VERIFY, path_of(inputs[_i].path), path_of(inputs[_i].path), inputs[_i].select, 4};

    same_as_alone(3, &j);
    j.verb = DIFF;
    ck_assert_uint_eq(same_as_alone(MAX_RANKS, &j)->summary.problems, 0);
    for (size_t way = 0; way < 2; way++) {
        j.verb = RESHARD;
        j.write = (fsdp_write_options){.format = way ? "dcp" : "hdf5",
                                       .dtype = (size_t)_i % 2 == way ? FSDP_BFLOAT16 : 0};
        j.other = scratch(way ? "ranks-dcp" : "ranks-hdf5");
        same_as_alone(2 + 3 * way, &j);
        assert_sound(1, &(job){DIFF, j.other, scratch(j.write.format)});
    }
}
END_TEST

/* DCP holds a tuple as one item, which rank 0 writes, and the same tensor again in chunks. */
START_TEST(a_tensor_that_is_written_twice_counts_once)
{
    float data[6] = {1, 2, 3, 4, 5, 6};
    fsdp_state *s = fsdp_state_new();
    fsdp_node *tensor = fsdp_make_sharded(s, FSDP_FLOAT32, 1, DIMS(6));
    job j = {RESHARD, scratch("in"), scratch("out"), .shards = 3, .write.format = "dcp"};
    fsdp_report *saved;

    fsdp_hold_range(s, tensor, 0, 6, data);
    fsdp_put(s, fsdp_state_root(s), "chunks", tensor);
    fsdp_append(s, fsdp_put(s, fsdp_state_root(s), "tuple", fsdp_make_tuple(s)), tensor);
    ASSERT_OK(fsdp_save(&saved, NULL, j.input.text, s, NULL, &err));
    ck_assert_uint_eq(same_as_alone(3, &j)->summary.fingerprint,
                      fsdp_report_summary(saved)->fingerprint);
    j.verb = DIFF;
    ck_assert_uint_eq(same_as_alone(2, &j)->summary.problems, 0);
    fsdp_report_free(saved);
    fsdp_state_free(s);
}
END_TEST

/* With three ranks, a border falls in each of the two readings. */
START_TEST(a_tied_tensor_is_checked_though_diff_reads_it_twice)
{
    const uint64_t size = 3 << 20;
    char *data = allocate(size);
    fsdp_state *s = fsdp_state_new();
    fsdp_node *tensor = fsdp_make_whole(s, FSDP_UINT8, 1, &size, data);
    job j = {DIFF, scratch("in.pt"), scratch("in.pt")};
    fsdp_checkpoint *saved;

    fsdp_put(s, fsdp_state_root(s), "embedding", tensor);
    fsdp_put(s, fsdp_state_root(s), "head", tensor);
    ASSERT_OK(fsdp_save(NULL, NULL, scratch("in").text, s, NULL, &err));
    ASSERT_OK(fsdp_open(&saved, scratch("in").text, NULL, &err));
    ASSERT_OK(fsdp_merge(NULL, saved, j.input.text, NULL, &err));
    fsdp_close(saved);
    ck_assert_uint_eq(same_as_alone(3, &j)->summary.unchecked_bytes, 0);
    flip_byte(j.input.text, size / 2);
    assert_fails(3, &j, FSDP_ERR_DAMAGED, "checksum does not match");
    fsdp_state_free(s);
    free(data);
}
END_TEST

START_TEST(elements_are_counted_and_placed_across_ranks)
{
    save_big("a", false);
    save_big("b", true);
    ck_assert(strstr(same_as_alone(5, &(job){VERIFY, scratch("b")})->findings,
                     "has 2 NaN and 0 inf, the first at [683, 607]"));
    ck_assert(strstr(same_as_alone(5, &(job){DIFF, scratch("a"), scratch("dcp")})->findings,
                     "2 of 1572864 elements differ, first at [683, 607]"));
}
END_TEST

static void assert_damaged(const char *name, const char *file, bool casts)
{
    job j = {VERIFY, scratch(name), scratch("in"), .shards = 4};

    ck_assert(strstr(same_as_alone(4, &j)->findings, "tensor 'big' [0:1536, 0:1024]"));
    j.verb = DIFF;
    assert_fails(3, &j, FSDP_ERR_DAMAGED, file);
    j.verb = RESHARD;
    j.other = scratch("out");
    j.write.dtype = casts ? FSDP_FLOAT64 : FSDP_DTYPE_INVALID;
    assert_fails(3, &j, FSDP_ERR_DAMAGED, file);
}

START_TEST(damage_is_found_whichever_rank_reads_it)
{
    const char *name = _i ? "dcp" : "in";
    test_path file;

    save_big("in", true);
    file = first_file(_i ? "dcp/*.distcp" : "in/*.h5");
    for (size_t third = 0; third < 3; third++) {
        uint64_t offset = BIG_BYTES / 8 + BIG_BYTES / 3 * third;

        flip_byte(file.text, offset);
        assert_damaged(name, file.text, third != 1);
        flip_byte(file.text, offset);
    }
    ck_assert_int_eq(truncate(file.text, BIG_BYTES / 2), 0);
    assert_damaged(name, file.text, false);
    ck_assert_int_eq(unlink(file.text), 0);
    assert_damaged(name, file.text, true);
}
END_TEST

static void misrecord(fsdp_checkpoint *input, size_t rank)
{
    input->source.catalog.tensors[0]->info.crc64 ^= 1;
}

START_TEST(stored_fingerprints_are_checked_though_no_rank_reads_a_whole_tensor)
{
    job j = {VERIFY, scratch("in"), scratch("out"), .shards = 3, .once_open = misrecord};

    save_big("in", false);
    ck_assert(strstr(same_as_alone(3, &j)->findings, "not the recorded"));
    j.verb = RESHARD;
    assert_fails(3, &j, FSDP_ERR_DAMAGED, "not the recorded");
    j.write.dtype = FSDP_BFLOAT16;
    assert_fails(3, &j, FSDP_ERR_DAMAGED, "not the recorded");
}
END_TEST

const test_entry tests[] = {
    {&random_layouts_keep_their_bytes, RANDOM_CASES(16)},
    {&every_kind_of_input_serves, COUNT_OF(inputs)},
    {&a_tensor_that_is_written_twice_counts_once, 1},
    {&a_tied_tensor_is_checked_though_diff_reads_it_twice, 1},
    {&elements_are_counted_and_placed_across_ranks, 1},
    {&damage_is_found_whichever_rank_reads_it, 2},
    {&stored_fingerprints_are_checked_though_no_rank_reads_a_whole_tensor, 1},
    {0}};
