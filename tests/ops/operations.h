/* Running a verify, a diff or a reshard on several ranks, and noting what each got. */
#ifndef TESTS_OPS_OPERATIONS_H
#define TESTS_OPS_OPERATIONS_H

#include "ranks.h"

#include <math.h>

#define MAX_RANKS 8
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

static inline test_path path_of(const char *text)
{
    test_path path;

    snprintf(path.text, sizeof path.text, "%s", text);
    return path;
}

static inline void write_down(outcome *out, const fsdp_report *report)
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

static inline fsdp_status run_verb(fsdp_report **out, const job *j, fsdp_checkpoint *a,
                                   fsdp_checkpoint *b, size_t rank, fsdp_error *err)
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

static inline void run_rank(fsdp_comm *comm, size_t rank, const void *context)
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
static inline const outcome *run_on_all(size_t ranks, const job *j)
{
    run_ranks(ranks, run_rank, j);
    for (size_t rank = 1; rank < ranks; rank++) {
        ck_assert_int_eq(outcomes[rank].err.status, outcomes[0].err.status);
        ck_assert_str_eq(outcomes[rank].err.message, outcomes[0].err.message);
        ck_assert_str_eq(outcomes[rank].findings, outcomes[0].findings);
    }
    return &outcomes[0];
}

static inline void assert_fails(size_t ranks, const job *j, fsdp_status status, const char *words)
{
    const fsdp_error *err = &run_on_all(ranks, j)->err;

    ck_assert_msg(err->status == status && strstr(err->message, words), "status %d: %s",
                  err->status, err->message);
    ck_assert_uint_eq(count_files("out"), 0);
}

/* For where something other than one process says what is right. */
static inline const fsdp_summary *assert_sound(size_t ranks, const job *j)
{
    const outcome *got = run_on_all(ranks, j);

    ck_assert_str_eq(got->err.message, "");
    ck_assert_msg(got->summary.problems == 0 && got->summary.unchecked_bytes == 0, "%s",
                  got->findings);
    return &got->summary;
}

/* One tensor that dominates, as `name` in one shard, and as "dcp" in one zip entry. With `flawed`,
 * it has a NaN every so often. */
static inline void save_big(const char *name, bool flawed)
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

#endif
