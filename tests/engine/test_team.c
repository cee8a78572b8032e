/* Verify, diff and reshard, divided among ranks, give what one process gives. */
#include "comm/rounds.h"
#include "engine/checkpoint.h"
#include "processes.h"
#include "ranks.h"
#include "sample.h"

#include <fcntl.h>
#include <math.h>
#include <unistd.h>

#define MAX_RANKS 8
#define PAUSE_MICROSECONDS 110000 /* longer than between two reports of progress */
#define BIG_ROWS 1536
#define BIG_COLUMNS 1024
#define BIG_BYTES (sizeof(float) * BIG_ROWS * BIG_COLUMNS)

typedef enum {
    VERIFY,
    DIFF,
    RESHARD,
    VERBS
} verb;

typedef struct {
    fsdp_error err;
    fsdp_summary summary;
    char findings[1 << 14];
} outcome;

typedef struct job job;

struct job {
    verb verb;
    test_path input, other; /* B, or the output */
    const char *select;
    size_t shards;
    fsdp_write_options write;
    fsdp_progress_fn progress; /* its context is the rank's number */
    void (*before)(job *mine, size_t rank);
    void (*once_open)(fsdp_checkpoint *input, size_t rank);
};

static outcome outcomes[MAX_RANKS];

static test_path path_of(const char *text)
{
    test_path path;

    snprintf(path.text, sizeof path.text, "%s", text);
    return path;
}

/* By this process; 0 if the kernel does not count. */
static uint64_t bytes_read(void)
{
    FILE *counters = fopen("/proc/self/io", "r");
    char line[64] = "";

    if (!counters)
        return 0;
    ck_assert(fgets(line, sizeof line, counters) && fclose(counters) == 0);
    return strtoull(line + strlen("rchar:"), NULL, 10);
}

static void write_down(outcome *out, const fsdp_report *report)
{
    FILE *text = fmemopen(out->findings, sizeof out->findings, "w");
    const fsdp_finding *f;

    out->summary = *fsdp_report_summary(report);
    fprintf(text,
            "%zu tensors, %zu values, %" PRIu64 " bytes, %" PRIu64 " unchecked, %" PRIx64 "\n",
            out->summary.tensors, out->summary.values, out->summary.bytes,
            out->summary.unchecked_bytes, out->summary.fingerprint);
    for (size_t i = 0; (f = fsdp_report_finding(report, i)); i++)
        fprintf(text, "%d %d %s %s %" PRIu64 " %" PRIu64 " %a %a %s\n", f->type, f->is_problem,
                f->name ? f->name : "-", f->file ? f->file : "-", f->count,
                f->ndim > 0 ? f->first_index[f->ndim - 1] : 0, f->max_abs_error, f->max_rel_error,
                f->message);
    ck_assert_int_eq(fclose(text), 0);
}

static fsdp_status run_verb(fsdp_report **out, const job *j, fsdp_checkpoint *a, fsdp_checkpoint *b,
                            size_t rank, fsdp_error *err)
{
    fsdp_resources resources = {sizeof resources, .threads = 1, j->progress, &rank};
    fsdp_verify_options verify = {sizeof verify, FSDP_VERIFY_FINITE, &resources};
    fsdp_diff_options diff = {sizeof diff, .resources = &resources};
    fsdp_write_options writing = j->write;

    writing.size = sizeof writing;
    writing.flags = FSDP_WRITE_OVERWRITE;
    writing.resources = &resources;
    if (j->verb == RESHARD)
        return fsdp_reshard(out, a, j->other.text, j->shards, &writing, err);
    return j->verb == DIFF ? fsdp_diff(out, a, b, &diff, err) : fsdp_verify(out, a, &verify, err);
}

static void run_rank(fsdp_comm *comm, size_t rank, const void *context)
{
    job j = *(const job *)context;
    fsdp_open_options options = {sizeof options, .select = j.select};
    outcome *out = memset(&outcomes[rank], 0, sizeof *out);

    fsdp_checkpoint *a, *b = NULL;
    fsdp_report *report = NULL;
    fsdp_status st;

    if (j.before)
        j.before(&j, rank);
    st = fsdp_open_together(&a, comm, 0, j.input.text, &options, &out->err);
    if (st == FSDP_OK && j.verb == DIFF)
        st = fsdp_open_together(&b, comm, 0, j.other.text, &options, &out->err);
    if (st == FSDP_OK && j.once_open)
        j.once_open(a, rank);
    if (st == FSDP_OK)
        st = run_verb(&report, &j, a, b, rank, &out->err);
    ck_assert_int_eq(st, out->err.status);
    if (report)
        write_down(out, report);

    fsdp_report_free(report);
    fsdp_close(a);
    fsdp_close(b);
}

/* Returns what every rank got. */
static const outcome *run_team(size_t ranks, const job *j)
{
    run_ranks(ranks, run_rank, j);
    for (size_t rank = 1; rank < ranks; rank++) {
        ck_assert_int_eq(outcomes[rank].err.status, outcomes[0].err.status);
        ck_assert_str_eq(outcomes[rank].err.message, outcomes[0].err.message);
        ck_assert_str_eq(outcomes[rank].findings, outcomes[0].findings);
    }
    return &outcomes[0];
}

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
    ck_assert_str_eq(run_team(ranks, j)->err.message, "");
    ck_assert_str_eq(outcomes[0].findings, alone.findings);
    return &outcomes[0];
}

static void assert_fails(size_t ranks, const job *j, fsdp_status status, const char *words)
{
    const fsdp_error *err = &run_team(ranks, j)->err;

    ck_assert_msg(err->status == status && strstr(err->message, words), "status %d: %s",
                  err->status, err->message);
    ck_assert_uint_eq(count_files("out"), 0);
}

/* For where something other than one process says what is right. */
static const fsdp_summary *assert_sound(size_t ranks, const job *j)
{
    const outcome *got = run_team(ranks, j);

    ck_assert_str_eq(got->err.message, "");
    ck_assert_msg(got->summary.problems == 0 && got->summary.unchecked_bytes == 0, "%s",
                  got->findings);
    return &got->summary;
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
        j.other = scratch(way ? "team-dcp" : "team-hdf5");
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

/* One tensor that dominates, as `name` in one shard, and as "dcp" in one zip entry. With `flawed`,
 * it has a NaN every so often. */
static void save_big(const char *name, bool flawed)
{
    float *data = allocate(BIG_BYTES);
    fsdp_state *s = fsdp_state_new();
    fsdp_node *big = fsdp_make_sharded(s, FSDP_FLOAT32, 2, DIMS(BIG_ROWS, BIG_COLUMNS));

    for (size_t i = 0; i < BIG_BYTES / sizeof *data; i++)
        data[i] = flawed && i % 700000 == 699999 ? NAN : (float)i;
    fsdp_hold_box(s, big, DIMS(0, 0), DIMS(BIG_ROWS, BIG_COLUMNS), data);
    fsdp_put(s, fsdp_state_root(s), "big", big);
    fsdp_put(s, fsdp_state_root(s), "small", fsdp_make_whole(s, FSDP_FLOAT32, 1, DIMS(3), data));
    ASSERT_OK(fsdp_save(NULL, NULL, scratch(name).text, s, NULL, &err));
    run_rank(NULL, 0,
             &(job){RESHARD, scratch(name), scratch("dcp"), .shards = 1, .write.format = "dcp"});
    fsdp_state_free(s);
    free(data);
}

static void read_a_third(fsdp_comm *comm, const void *context)
{
    uint64_t share = BIG_BYTES / 3 * (((const job *)context)->verb == DIFF ? 2 : 1);
    uint64_t before = bytes_read(), read;
    size_t rank = fsdp_comm_rank(comm);

    run_rank(comm, rank, context);
    read = bytes_read() - before;
    ck_assert_str_eq(outcomes[rank].err.message, "");
    ck_assert_uint_eq(outcomes[rank].summary.unchecked_bytes, 0);
    ck_assert_uint_ge(read, share);
    ck_assert_uint_le(read, share + share / 10);
}

START_TEST(each_rank_reads_its_share_of_one_tensor_and_no_more)
{
    save_big("in", false);
    if (bytes_read() == 0) {
        puts("skipped: the kernel does not count I/O");
        return;
    }
    for (int i = 0; i < 2 * VERBS; i++)
        run_processes(3, false, read_a_third,
                      &(job){(verb)(i % VERBS), scratch(i < VERBS ? "in" : "dcp"),
                             scratch(i % VERBS == DIFF ? "in" : "out"), .shards = 6});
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
    j.write.dtype = casts ? FSDP_FLOAT16 : FSDP_DTYPE_INVALID;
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

static bool stop_rank_1(void *rank, uint64_t done, uint64_t total)
{
    return *(size_t *)rank != 1 || done == 0;
}

static bool stop_idle_rank(void *rank, uint64_t done, uint64_t total)
{
    return *(size_t *)rank != 0 ? count_files("out/*.h5") == 0 : true;
}

static void ask_for_more(job *mine, size_t rank)
{
    mine->shards += rank == 2;
}

static void open_another(job *mine, size_t rank)
{
    mine->input = scratch(rank == 1 ? "dcp" : "in");
}

static void touch_input(fsdp_checkpoint *input, size_t rank)
{
    const struct timespec long_ago[2] = {{1}, {1}};

    ck_assert_int_eq(utimensat(AT_FDCWD, fsdp_checkpoint_file(input, 0), long_ago, 0), 0);
}

START_TEST(trouble_on_one_rank_is_everyones_and_leaves_nothing)
{
    const job base = {RESHARD, scratch("in"), scratch("out"), .shards = 3};
    job j = base;

    save_big("in", false);
    j.progress = stop_rank_1;
    assert_fails(3, &j, FSDP_ERR_CANCELLED, "rank 1: cancelled");
    j.progress = stop_idle_rank;
    j.shards = 1;
    assert_fails(2, &j, FSDP_ERR_CANCELLED, "rank 1: cancelled");
    j = base;
    j.before = ask_for_more;
    assert_fails(3, &j, FSDP_ERR_MISMATCH, "rank 2 disagrees");
    j.before = open_another;
    assert_fails(3, &j, FSDP_ERR_MISMATCH, "rank 1 disagrees");
    j = base;
    j.input = scratch("dcp");
    j.once_open = touch_input;
    assert_fails(3, &j, FSDP_ERR_REPLACED, "replaced while being read");
    j.input = scratch("absent");
    assert_fails(3, &j, FSDP_ERR_NOT_FOUND, "absent");
}
END_TEST

static bool check_progress(void *rank, uint64_t done, uint64_t total)
{
    ck_assert(done <= total && total == BIG_BYTES + 3 * sizeof(float));
    return true;
}

START_TEST(progress_is_that_of_the_whole_job)
{
    save_big("in", false);
    for (verb v = 0; v < VERBS; v++)
        assert_sound(2, &(job){v, scratch("in"), scratch(v == DIFF ? "dcp" : "out"), .shards = 2,
                               .progress = check_progress});
}
END_TEST

static bool stop_rank_1_at_first(void *rank, uint64_t done, uint64_t total)
{
    return *(size_t *)rank != 1 || done > 0;
}

/* Rank 1 has no shard to write, but it has checksums of flat parameters to compare. */
START_TEST(a_rank_may_be_stopped_while_it_only_checks)
{
    job j = {RESHARD, path_of(TEST_DATA "/ranks-fairscale-w3/ckpt"), scratch("out"), .shards = 1,
             .progress = stop_rank_1_at_first};

    assert_fails(2, &j, FSDP_ERR_CANCELLED, "rank 1: cancelled");
}
END_TEST

static _Thread_local struct {
    fsdp_comm *comm;
    fsdp_comm_ops ops; /* its own */
    uint64_t round;    /* at the last report of progress */
} hurried;

static _Atomic size_t reports_of_rank_0;

static fsdp_status receive_patiently(void *context, size_t peer, void *data, size_t size,
                                     double timeout, fsdp_error *err)
{
    return hurried.ops.receive(context, peer, data, size, 60, err);
}

/* Makes a round due at every report of progress, without depending on the scheduler. */
static void hurry(fsdp_checkpoint *input, size_t rank)
{
    hurried.comm = input->comm;
    hurried.ops = input->comm->ops;
    input->comm->ops.receive = receive_patiently;
    input->timeout = 1e-3;
}

/* With one worker and a pause at each report, there is a report for each window. */
static bool dawdle(void *rank, uint64_t done, uint64_t total)
{
    if (done == total)
        return true;
    ck_assert_uint_gt(hurried.comm->round, hurried.round);
    hurried.round = hurried.comm->round;
    reports_of_rank_0 += *(size_t *)rank == 0;
    usleep(PAUSE_MICROSECONDS);
    return true;
}

/* That is what lets a job outlast the timeout. */
START_TEST(ranks_keep_in_touch_while_they_work)
{
    save_big("in", false);
    assert_sound(2, &(job){RESHARD, scratch("in"), scratch("out"), .shards = 2, .progress = dawdle,
                           .once_open = hurry});
    ck_assert_uint_ge(reports_of_rank_0, BIG_BYTES / 2 / FSDP_WINDOW_SIZE);
}
END_TEST

static bool stop_rank_1_when_done(void *rank, uint64_t done, uint64_t total)
{
    return *(size_t *)rank == 0 ? dawdle(rank, done, total) : done < total;
}

START_TEST(stopping_a_rank_that_waits_ends_the_others_work)
{
    job j = {RESHARD,
             scratch("in"),
             scratch("out"),
             .shards = 1,
             .progress = stop_rank_1_when_done,
             .once_open = hurry};

    save_big("in", false);
    assert_fails(2, &j, FSDP_ERR_CANCELLED, "rank 1: cancelled");
    ck_assert_uint_le(reports_of_rank_0, BIG_BYTES / 2 / FSDP_WINDOW_SIZE);
}
END_TEST

const test_entry tests[] = {
    {&random_layouts_keep_their_bytes, RANDOM_CASES(16)},
    {&every_kind_of_input_serves, COUNT_OF(inputs)},
    {&a_tensor_that_is_written_twice_counts_once, 1},
    {&a_tied_tensor_is_checked_though_diff_reads_it_twice, 1},
    {&each_rank_reads_its_share_of_one_tensor_and_no_more, 1},
    {&elements_are_counted_and_placed_across_ranks, 1},
    {&damage_is_found_whichever_rank_reads_it, 2},
    {&stored_fingerprints_are_checked_though_no_rank_reads_a_whole_tensor, 1},
    {&trouble_on_one_rank_is_everyones_and_leaves_nothing, 1},
    {&progress_is_that_of_the_whole_job, 1},
    {&a_rank_may_be_stopped_while_it_only_checks, 1},
    {&ranks_keep_in_touch_while_they_work, 1},
    {&stopping_a_rank_that_waits_ends_the_others_work, 1},
    {0}};
