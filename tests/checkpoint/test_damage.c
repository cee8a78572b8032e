/* Damage to a native checkpoint makes verify, load and merge fail, and name the file. */
#include "ranks.h"

#include <unistd.h>

enum {
    ROWS = 4,
    COLUMNS = 40,
    RANKS = 2
};

static fsdp_state *state_of(size_t rank, int32_t *rows)
{
    fsdp_state *s = fsdp_state_new();
    fsdp_node *weight = fsdp_make_sharded(s, FSDP_INT32, 2, DIMS(ROWS, COLUMNS));

    fsdp_hold_box(s, weight, DIMS(rank * ROWS / RANKS, 0), DIMS(ROWS / RANKS, COLUMNS), rows);
    fsdp_put(s, fsdp_state_root(s), "weight", weight);
    fsdp_put(s, fsdp_state_root(s), "object", fsdp_make_object(s, "set", "\x80\x04\x8f.", 4));
    return s;
}

static void save_rank(fsdp_comm *comm, size_t rank, const void *name)
{

    int32_t rows[ROWS / RANKS * COLUMNS];
    fsdp_state *s = state_of(rank, rows);

    for (size_t i = 0; i < COUNT_OF(rows); i++)
        rows[i] = (int32_t)(rank * 1000 + i);
    ASSERT_OK(fsdp_save(NULL, comm, scratch(name).text, s, NULL, &err));
    fsdp_state_free(s);
}

/* The first problem, or nothing. */
static fsdp_error verdict(const char *path)
{
    fsdp_open_options options = {sizeof options, FSDP_OPEN_KEEP_UNREADABLE};
    fsdp_checkpoint *checkpoint;
    fsdp_report *report = NULL;
    fsdp_error err = {0};

    if (fsdp_open(&checkpoint, path, &options, &err) == FSDP_OK &&
        fsdp_verify(&report, checkpoint, NULL, &err) == FSDP_OK &&
        fsdp_report_summary(report)->problems > 0) {
        err.status = FSDP_ERR_DAMAGED;
        snprintf(err.message, sizeof err.message, "%s", fsdp_report_finding(report, 0)->message);
    }
    fsdp_report_free(report);
    fsdp_close(checkpoint);
    return err;
}

static fsdp_status merge(fsdp_error *err)
{
    fsdp_checkpoint *checkpoint;
    fsdp_status st = fsdp_open(&checkpoint, scratch("ckpt").text, NULL, err);

    if (st == FSDP_OK)
        st = fsdp_merge(NULL, checkpoint, scratch("out/merged.h5").text, NULL, err);
    fsdp_close(checkpoint);
    return st;
}

static void load_fails(fsdp_comm *comm, size_t rank, const void *words)
{
    int32_t rows[ROWS / RANKS * COLUMNS];
    fsdp_state *s = state_of(rank, rows);

    ASSERT_FAILS(fsdp_load(NULL, comm, scratch("ckpt").text, s, NULL, &err), FSDP_ERR_DAMAGED,
                 words);
    fsdp_state_free(s);
}

static void all_fail(const char *words)
{
    ASSERT_FAILS(merge(&err), FSDP_ERR_DAMAGED, words);
    ck_assert_uint_eq(count_files("out"), 0);
    run_ranks(RANKS, load_fails, words);
}

START_TEST(each_kind_of_damage_is_named)
{
    static const char *const causes[] = {"checksum does not match", "the file is truncated",
                                         "the file is missing", "it is a shard of another save",
                                         "it is a copy of shard 0"};
    test_path shard, words;

    run_ranks(RANKS, save_rank, "ckpt");
    run_ranks(RANKS, save_rank, "other");
    shard = first_file("ckpt/shard-00001-*");
    if (_i == 0)
        flip_byte(shard.text, 2300);
    else if (_i == 1)
        ck_assert_int_eq(truncate(shard.text, 2300), 0);
    else
        ck_assert_int_eq(unlink(shard.text), 0);
    if (_i > 2)
        ck_assert_int_eq(
            link(first_file(_i == 3 ? "other/shard-00001-*" : "ckpt/shard-00000-*").text,
                 shard.text),
            0);

    ASSERT_FAILS((err = verdict(scratch("ckpt").text)).status, FSDP_ERR_DAMAGED, causes[_i]);
    snprintf(words.text, sizeof words.text, "%.300s: tensor 'weight' [2:4, 0:40]: %s", shard.text,
             causes[_i]);
    all_fail(words.text);
}
END_TEST

const test_entry tests[] = {{&each_kind_of_damage_is_named, 5}, {0}};
