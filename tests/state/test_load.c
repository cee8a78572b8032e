/* How a state and a checkpoint are paired. The checkpoint is the one that showcase.c makes. */
#include "ranks.h"

#define SHOWCASE TEST_DATA "/native-v1/none"

static const fsdp_load_options partial = {sizeof partial, FSDP_LOAD_ALLOW_UNEXPECTED};

static fsdp_node *put(fsdp_state *s, const char *name, fsdp_node *node)
{
    return fsdp_put(s, fsdp_state_root(s), name, node);
}

static void assert_repr(const fsdp_node *node, const char *expected)
{
    char *text = fsdp_node_repr(node);

    ck_assert_str_eq(text, expected);
    free(text);
}

START_TEST(values_keep_their_types_and_paths_tell_like_names_apart)
{
    fsdp_state *s = fsdp_state_new();
    fsdp_node *values = put(s, "values", fsdp_make_dict(s));

    fsdp_put(s, values, "25", fsdp_make_none(s));
    fsdp_put_key(s, values, fsdp_make_int(s, 25), fsdp_make_none(s));
    for (const char *const *key =
             (const char *[]){"list", "big", "inf", "tenth", "bytes", "object", NULL};
         *key; key++)
        fsdp_put(s, values, *key, fsdp_make_none(s));
    ASSERT_OK(fsdp_load(NULL, NULL, SHOWCASE, s, &partial, &err));
    assert_repr(values,
                "{'25': 'str key', 25: 'int key', 'list': [1.0, (), None], "
                "'big': -340282366920938463463374607431768211456, 'inf': -inf, 'tenth': 0.1, "
                "'bytes': b'\\x00\\xff', 'object': <set object>}");
    fsdp_state_free(s);
}
END_TEST

static void load_per_rank(fsdp_comm *comm, size_t rank, const void *context)
{
    bool same_world = fsdp_comm_world_size(comm) == 3;
    fsdp_state *s = fsdp_state_new();
    fsdp_node *loader = fsdp_make_dict(s),
              *node = fsdp_put(s, loader, "position", fsdp_make_int(s, -1));
    int64_t seed = -1, position = 0;
    fsdp_report *report;

    fsdp_put(s, loader, "seed", fsdp_make_whole(s, FSDP_INT64, 0, NULL, &seed));
    put(s, "loader", fsdp_make_per_rank(s, loader));
    ASSERT_OK(fsdp_load(&report, comm, context, s, &partial, &err));
    ck_assert(fsdp_node_int(&position, node));
    ck_assert_int_eq(seed, same_world ? 100 + (int64_t)rank : -1);
    ck_assert_int_eq(position, same_world ? 10 * (int64_t)rank : -1);
    ck_assert((find_finding(report, FSDP_FOUND_SKIPPED, "loader.seed") == NULL) == same_world);
    fsdp_report_free(report);
    fsdp_state_free(s);
}

START_TEST(per_rank_entries_belong_to_their_world_size_even_after_a_reshard)
{
    fsdp_checkpoint *checkpoint;

    ASSERT_OK(fsdp_open(&checkpoint, SHOWCASE, NULL, &err));
    ASSERT_OK(fsdp_reshard(NULL, checkpoint, scratch("two").text, 2, NULL, &err));
    fsdp_close(checkpoint);
    for (size_t world_size = 2; world_size <= 4; world_size++) {
        run_ranks(world_size, load_per_rank, SHOWCASE);
        run_ranks(world_size, load_per_rank, scratch("two").text);
    }
}
END_TEST

static void load_a_misfit(fsdp_comm *comm, size_t rank, const void *context)
{
    static const char *const words[] = {
        "rank 1: 'model.b' is <tensor float32 [3]> in the "
        "checkpoint, but <tensor bfloat16 [3]> in the state",
        "but <tensor float32 [2]> in the state",
        "lacks 'model.c'; to load the rest, pass exclude=['model.c']",
        "the checkpoint has 'model.a'"};
    int theirs = *(const int *)context, mistake = rank == 1 ? theirs : -1;
    fsdp_state *s = fsdp_state_new();
    fsdp_node *tenth = put(s, "values.tenth", fsdp_make_none(s));
    float b[3] = {0};

    put(s, mistake == 2 ? "model.c" : "model.b",
        fsdp_make_whole(s, mistake == 0 ? FSDP_BFLOAT16 : FSDP_FLOAT32, 1,
                        DIMS(mistake == 1 ? 2 : 3), b));
    ASSERT_FAILS(fsdp_load(NULL, comm, SHOWCASE, s, theirs == 3 ? NULL : &partial, &err),
                 FSDP_ERR_MISMATCH, words[theirs]);
    ck_assert(b[0] == 0 && fsdp_node_type_of(tenth) == FSDP_NODE_NONE);
    fsdp_state_free(s);
}

START_TEST(a_misfit_on_one_rank_changes_nothing_on_any)
{
    run_ranks(2, load_a_misfit, &_i);
}
END_TEST

START_TEST(a_selection_loads_strictly_and_what_is_missing_can_be_allowed)
{
    fsdp_open_options selection = {sizeof selection, .include = (const char *[]){"*.b", NULL}};
    fsdp_load_options options = {sizeof options, FSDP_LOAD_ALLOW_MISSING, .selection = &selection};
    fsdp_state *s = fsdp_state_new();
    float b[3] = {0}, added = 5;
    fsdp_report *report;

    put(s, "model.b", fsdp_make_whole(s, FSDP_FLOAT32, 1, DIMS(3), b));
    put(s, "added", fsdp_make_whole(s, FSDP_FLOAT32, 0, NULL, &added));
    ASSERT_OK(fsdp_load(&report, NULL, SHOWCASE, s, &options, &err));
    ck_assert(b[0] == 8 && b[2] == 10 && added == 5);
    ck_assert(find_finding(report, FSDP_FOUND_MISSING, "added") &&
              fsdp_report_summary(report)->findings == 1);
    fsdp_report_free(report);
    fsdp_state_free(s);
}
END_TEST

START_TEST(a_tied_target_reports_copies_that_differ)
{
    const char *second = _i == 0 ? "model.lm_head.weight" : "optim.state.embed.weight.exp_avg";
    fsdp_state *s = fsdp_state_new();
    float loaded[66], expected[66];
    fsdp_node *tied = fsdp_make_whole(s, FSDP_FLOAT32, 2, DIMS(11, 6), loaded);
    fsdp_checkpoint *checkpoint;
    fsdp_report *report;

    put(s, "model.embed.weight", tied);
    put(s, second, tied);
    put(s, "a name that the checkpoint lacks", tied);
    ASSERT_OK(fsdp_load(&report, NULL, TEST_DATA "/dcp-fsdp2-w3/ckpt", s, &partial, &err));
    ck_assert((find_finding(report, FSDP_FOUND_CONFLICT, second) != NULL) == (_i == 1));
    ASSERT_OK(fsdp_open(&checkpoint, TEST_DATA "/dcp-fsdp2-w3/ckpt", NULL, &err));
    ASSERT_OK(fsdp_read(expected, checkpoint,
                        fsdp_checkpoint_find(checkpoint, "model.embed.weight")->node, NULL, NULL,
                        NULL, &err));
    ck_assert_mem_eq(loaded, expected, sizeof loaded);
    fsdp_close(checkpoint);
    fsdp_report_free(report);
    fsdp_state_free(s);
}
END_TEST

/* Columns of a tensor that DCP has as a grid. */
static void load_columns(fsdp_comm *comm, size_t rank, const void *whole)
{
    fsdp_state *s = fsdp_state_new();
    fsdp_node *weight =
        put(s, "model.layers.0.down.weight", fsdp_make_sharded(s, FSDP_FLOAT32, 2, DIMS(6, 10)));
    fsdp_report *report;
    float mine[6][2];

    fsdp_hold_box(s, weight, DIMS(0, 2 * rank), DIMS(6, 2), mine);
    ASSERT_OK(fsdp_load(&report, comm, TEST_DATA "/dcp-tp-2x2/ckpt", s, &partial, &err));
    for (size_t row = 0; row < 6; row++)
        ck_assert_mem_eq(mine[row], (const float *)whole + 10 * row + 2 * rank, sizeof mine[row]);
    ck_assert_uint_eq(fsdp_report_summary(report)->unchecked_bytes, 0);
    fsdp_report_free(report);
    fsdp_state_free(s);
}

START_TEST(dcp_loads_into_another_layout)
{
    fsdp_checkpoint *checkpoint;
    const fsdp_node *weight;
    float whole[60];

    ASSERT_OK(fsdp_open(&checkpoint, TEST_DATA "/dcp-tp-2x2/ckpt", NULL, &err));
    weight = fsdp_checkpoint_find(checkpoint, "model.layers.0.down.weight")->node;
    ASSERT_FAILS(fsdp_read(whole, checkpoint, weight, DIMS(5, 0), DIMS(2, 10), NULL, &err),
                 FSDP_ERR_ARGUMENT, "outside");
    ASSERT_OK(fsdp_read(whole, checkpoint, weight, NULL, NULL, NULL, &err));
    fsdp_close(checkpoint);
    run_ranks(5, load_columns, whole);
}
END_TEST

static void load_one_element(fsdp_comm *comm, size_t rank, const void *context)
{
    fsdp_state *s = fsdp_state_new();
    float mine;

    fsdp_hold_range(s, put(s, "model.frozen", fsdp_make_sharded(s, FSDP_FLOAT32, 1, DIMS(6))), rank,
                    1, &mine);
    ASSERT_FAILS(fsdp_load(NULL, comm, scratch_directory.text, s, &partial, &err), FSDP_ERR_DAMAGED,
                 "__0_0.distcp: tensor 'model.frozen' [0:3]: checksum does not match");
    fsdp_state_free(s);
}

START_TEST(a_dcp_chunk_is_checked_even_if_no_rank_wants_all_of_it)
{
    fsdp_checkpoint *checkpoint;
    float frozen[6];

    copy_to_scratch("dcp-torch-2.1/ckpt");
    ASSERT_OK(fsdp_open(&checkpoint, scratch_directory.text, NULL, &err));
    ASSERT_OK(fsdp_read(frozen, checkpoint, fsdp_checkpoint_find(checkpoint, "model.frozen")->node,
                        NULL, NULL, NULL, &err));
    fsdp_close(checkpoint);
    flip_byte(scratch("__0_0.distcp").text,
              find_bytes(scratch("__0_0.distcp").text, frozen, 3 * sizeof(float)));
    run_ranks(6, load_one_element, NULL);
}
END_TEST

static void save_number(fsdp_comm *comm, int64_t number)
{
    fsdp_save_options options = {sizeof options, FSDP_SAVE_OVERWRITE, .kind = FSDP_KIND_FULL};
    fsdp_state *s = fsdp_state_new();

    put(s, "step", fsdp_make_int(s, number));
    put(s, "w", fsdp_make_whole(s, FSDP_INT64, 0, NULL, &number));
    ASSERT_OK(fsdp_save(NULL, comm, scratch("latest.pt").text, s, &options, &err));
    fsdp_state_free(s);
}

static void load_what_is_open(fsdp_comm *comm, size_t rank, const void *context)
{
    fsdp_load_options selecting = {sizeof selecting, .selection = &(fsdp_open_options){0}};
    fsdp_state *s = fsdp_state_new();
    fsdp_checkpoint *checkpoint;
    int64_t step = 0, w = 0;

    put(s, "step", fsdp_make_int_variable(s, &step));
    put(s, "w", fsdp_make_whole(s, FSDP_INT64, 0, NULL, &w));
    save_number(comm, 1);
    ASSERT_OK(fsdp_open_together(&checkpoint, comm, 0, scratch("latest.pt").text, NULL, &err));
    ASSERT_OK(fsdp_checkpoint_check_unchanged(checkpoint, &err));
    save_number(comm, 2);
    ASSERT_FAILS(fsdp_checkpoint_check_unchanged(checkpoint, &err), FSDP_ERR_REPLACED, "latest.pt");
    ASSERT_FAILS(fsdp_load_from(NULL, checkpoint, s, rank == 1 ? &selecting : NULL, &err),
                 FSDP_ERR_ARGUMENT, "open already");
    ASSERT_OK(fsdp_load_from(NULL, checkpoint, s, NULL, &err));
    ck_assert(step == 1 && w == 1);
    fsdp_close(checkpoint);
    fsdp_state_free(s);
}

START_TEST(an_open_checkpoint_loads_the_save_that_was_opened)
{
    run_ranks(2, load_what_is_open, NULL);
}
END_TEST

const test_entry tests[] = {{&an_open_checkpoint_loads_the_save_that_was_opened, 1},
                            {&a_dcp_chunk_is_checked_even_if_no_rank_wants_all_of_it, 1},
                            {&values_keep_their_types_and_paths_tell_like_names_apart, 1},
                            {&per_rank_entries_belong_to_their_world_size_even_after_a_reshard, 1},
                            {&a_misfit_on_one_rank_changes_nothing_on_any, 4},
                            {&a_selection_loads_strictly_and_what_is_missing_can_be_allowed, 1},
                            {&a_tied_target_reports_copies_that_differ, 2},
                            {&dcp_loads_into_another_layout, 1},
                            {0}};
