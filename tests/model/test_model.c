/* Describing a model, and taking it from one world size to another. Ranks are threads here, so
 * the leak checker sees all of it. */
#include "ranks.h"
#include "tensor/dtype.h"
#include "toy.h"

#include <math.h>

static const size_t world_sizes[] = {4, 3, 8, 1, 4};

static test_path stage_path(size_t stage)
{
    return scratch((char[]){(char)('a' + stage), '\0'});
}

static void resume_and_save(fsdp_comm *comm, size_t rank, const void *context)
{
    size_t stage = *(const size_t *)context;
    fsdp_save_options options = {sizeof options, .kind = FSDP_KIND_LOCAL};
    toy *t = toy_new(comm, FSDP_FULL_SHARD, stage % 2);
    fsdp_summoned *summoned;
    fsdp_saver *saver;
    fsdp_state *dict;

    if (stage > 0) {
        toy_spoil(t);
        ASSERT_OK(fsdp_load(NULL, comm, stage_path(stage - 1).text, t->state, NULL, &err));
        toy_check_loaded(t, 0);
    }
    ASSERT_OK(fsdp_state_dict(&dict, comm, t->state, FSDP_KIND_SHARDED, NULL, &err));
    ASSERT_OK(fsdp_load_dict(NULL, comm, dict, t->state, NULL, &err));
    ASSERT_OK(fsdp_summon(&summoned, comm, t->root, NULL, &err));
    ASSERT_OK(fsdp_release(summoned, &err));
    ASSERT_OK(fsdp_clip_grad_norm(NULL, comm, t->root, 2, 1, NULL, &err));
    ASSERT_OK(fsdp_saver_new(&saver, comm, NULL, &err));
    ASSERT_OK(fsdp_saver_start(saver, stage_path(stage).text, t->state, &options, &err));
    ASSERT_OK(fsdp_saver_wait(NULL, saver, &err));
    fsdp_saver_free(saver);
    fsdp_state_free(dict);
    toy_free(t);
}

START_TEST(local_saves_resume_at_any_world_size_and_merge_offline)
{
    for (size_t stage = 0; stage < COUNT_OF(world_sizes); stage++) {
        fsdp_write_options options = {sizeof options, FSDP_WRITE_OVERWRITE};
        fsdp_checkpoint *checkpoint;

        run_ranks(world_sizes[stage], resume_and_save, &stage);
        ASSERT_OK(fsdp_open(&checkpoint, stage_path(stage).text, NULL, &err));
        ASSERT_OK(fsdp_merge(NULL, checkpoint, scratch("merged.h5").text, &options, &err));
        fsdp_close(checkpoint);
        toy_check_checkpoint(scratch("merged.h5").text, 0);
    }
}
END_TEST

START_TEST(kinds_parse)
{
    fsdp_kind kind;

    ASSERT_OK(fsdp_kind_parse(&kind, "full", &err));
    ck_assert_int_eq(kind, FSDP_KIND_FULL);
    ASSERT_OK(fsdp_kind_parse(&kind, "LOCAL_STATE_DICT", &err));
    ck_assert_int_eq(kind, FSDP_KIND_LOCAL);
    ASSERT_OK(fsdp_kind_parse(&kind, "StateDictType.SHARDED_STATE_DICT", &err));
    ck_assert_int_eq(kind, FSDP_KIND_SHARDED);
    ASSERT_FAILS(fsdp_kind_parse(&kind, "fully", &err), FSDP_ERR_ARGUMENT,
                 "'fully' is no kind of state dict; use full, sharded or local");
}
END_TEST

START_TEST(a_mistake_in_the_description_is_named)
{
    static const char *const words[] = {
        "parameter 'unit.b': it is bfloat16, but its flat unit 'unit' is float32",
        "its unit 'unit' is bound already",
        "unit 'unit.inner': a hybrid unit",
        "groups of 2 do not divide a world of 1",
        "a scalar cannot be chunked",
        "cannot be put inside itself",
        "two things in the model are named 'unit.a'",
        "the memory of 'model.loose' is NULL"};
    fsdp_unit_options options = {sizeof options, FSDP_UNIT_PER_PARAM,
                                 _i == 2 ? FSDP_HYBRID_SHARD : FSDP_FULL_SHARD,
                                 .group_size = _i == 3 ? 2 : 0};
    fsdp_model *m = fsdp_model_new(NULL);
    fsdp_module *root = fsdp_add_module(m, NULL, NULL),
                *unit = fsdp_add_unit(m, root, "unit", NULL);
    fsdp_module *inner = fsdp_add_unit(m, unit, "inner", &options);
    fsdp_param *a = fsdp_add_param(m, unit, "a", FSDP_FLOAT32, 0, NULL, 0);
    fsdp_state *s = fsdp_state_new();
    float data[2] = {0};

    fsdp_add_param(m, unit, "b", _i == 0 ? FSDP_BFLOAT16 : FSDP_FLOAT32, 0, NULL, 0);
    fsdp_bind_unit(m, unit, data, NULL);
    if (_i == 1 || _i == 4 || _i == 7)
        fsdp_add_param(m,
                       _i == 1   ? unit
                       : _i == 4 ? inner
                                 : root,
                       "loose", FSDP_FLOAT32, 0, NULL, 0);
    if (_i == 5)
        fsdp_adopt_module(m, inner, "root", root);
    if (_i == 6)
        fsdp_tie_param(m, root, "unit._orig_mod.a", a);
    fsdp_put(s, fsdp_state_root(s), "model", fsdp_make_model(s, root));
    ASSERT_FAILS(fsdp_save(NULL, NULL, scratch("ckpt").text, s, NULL, &err), FSDP_ERR_ARGUMENT,
                 words[_i]);
    fsdp_state_free(s);
    fsdp_model_free(m);
}
END_TEST

static void describe_part(fsdp_comm *comm, size_t rank, const void *context)
{
    toy *t = toy_new(comm, FSDP_FULL_SHARD, false);
    const fsdp_param_info *weight = fsdp_param_describe(t->params[WEIGHT]),
                          *columns = fsdp_param_describe(t->params[COLUMNS]);

    /* The unit has 21 + 3 + 1 + 3 + 5 = 33 elements, so slices of 9. */
    ck_assert(weight->count == DIMS(9, 9, 3, 0)[rank] && (rank == 3 || weight->first == 9 * rank));
    ck_assert_uint_eq(fsdp_param_describe(t->params[SCALE])->flat_offset, 24);
    ck_assert(columns->offset[1] == 2 * rank && columns->extent[1] == (rank < 3 ? 2 : 1) &&
              columns->count == 3 * columns->extent[1]);
    toy_free(t);
}

START_TEST(a_parameter_says_which_part_is_ours)
{
    run_ranks(4, describe_part, NULL);
}
END_TEST

START_TEST(a_variable_or_a_group_takes_only_what_fits)
{
    static const char *const words[] = {
        "'lr' is 'fast' in the state dict",
        "'optim.param_groups.0.params' is ['bias'] in the state dict"};
    fsdp_state *dict = fsdp_state_new(), *s = fsdp_state_new();
    fsdp_load_options options = {sizeof options, FSDP_LOAD_ALLOW_MISSING};
    toy *t = toy_new(NULL, FSDP_FULL_SHARD, false);
    double lr = 0.5;

    fsdp_put(s, fsdp_state_root(s), "lr", fsdp_make_float_variable(s, &lr));
    fsdp_add_param_group(
        s, fsdp_put(s, fsdp_state_root(s), "optim", fsdp_make_optimizer(s, t->root)), NULL, 0);
    fsdp_put(dict, fsdp_state_root(dict), "lr",
             _i == 0 ? fsdp_make_string(dict, "fast", 4) : fsdp_make_int(dict, 2));
    if (_i == 1)
        fsdp_add_param_group(
            dict,
            fsdp_put(dict, fsdp_state_root(dict), "optim", fsdp_make_optimizer(dict, t->root)),
            t->params, 1);
    if (_i < 2)
        ASSERT_FAILS(fsdp_load_dict(NULL, NULL, dict, s, &options, &err), FSDP_ERR_MISMATCH,
                     words[_i]);
    else
        ASSERT_OK(fsdp_load_dict(NULL, NULL, dict, s, &options, &err));
    ck_assert(lr == (_i < 2 ? 0.5 : 2));
    fsdp_state_free(dict);
    fsdp_state_free(s);
    toy_free(t);
}
END_TEST

typedef struct {
    fsdp_model *model;
    fsdp_module *root, *unit;
    fsdp_state *state;
    float data[3], slot[3];
    int64_t extra;
} pair;

/* A flat unit of two parameters, the second frozen, under a root that has none. */
static void make_pair(pair *p, const char *first, const char *second)
{
    fsdp_state *s = p->state = fsdp_state_new();
    fsdp_node *model;

    p->model = fsdp_model_new(NULL);
    p->root = fsdp_add_module(p->model, NULL, NULL);
    p->unit = fsdp_add_unit(p->model, p->root, "u", NULL);
    fsdp_add_param(p->model, p->unit, first, FSDP_FLOAT32, 1, DIMS(2), 0);
    fsdp_add_param(p->model, p->unit, second, FSDP_FLOAT32, 1, DIMS(1), FSDP_PARAM_FROZEN);
    fsdp_bind_unit(p->model, p->unit, p->data, NULL);
    model = fsdp_put(s, fsdp_state_root(s), "model", fsdp_make_model(s, p->root));
    fsdp_put(s, model, "_extra_state", fsdp_make_int_variable(s, &p->extra));
    fsdp_add_flat_slot(s, fsdp_put(s, fsdp_state_root(s), "optim", fsdp_make_optimizer(s, p->root)),
                       p->unit, "momentum_buffer", FSDP_FLOAT32, p->slot);
}

static void free_pair(pair *p)
{
    fsdp_state_free(p->state);
    fsdp_model_free(p->model);
}

START_TEST(a_local_dict_keeps_additions_and_fits_only_its_own_layout)
{
    pair from = {.data = {1, 2, 3}, .slot = {4, 5, NAN}, .extra = 6},
         same = {.slot = {NAN, NAN, NAN}}, swapped = {0};
    fsdp_state *dict;

    make_pair(&from, "w", "b");
    make_pair(&same, "w", "b");
    make_pair(&swapped, "b", "w");
    ASSERT_OK(fsdp_state_dict(&dict, NULL, from.state, FSDP_KIND_LOCAL, NULL, &err));
    ASSERT_OK(fsdp_load_dict(NULL, NULL, dict, same.state, NULL, &err));
    ck_assert(same.data[2] == 3 && same.slot[1] == 5 && same.slot[2] == 0 && same.extra == 6);
    ASSERT_FAILS(fsdp_load_dict(NULL, NULL, dict, swapped.state, NULL, &err), FSDP_ERR_MISMATCH,
                 "'model.u._flat_layout' is [('u.w', 0, (2,)), ('u.b', 2, (1,))]");
    ASSERT_FAILS(fsdp_save(NULL, NULL, scratch("ckpt").text, dict, NULL, &err), FSDP_ERR_ARGUMENT,
                 "save the state itself");
    fsdp_state_free(dict);
    free_pair(&from);
    free_pair(&same);
    free_pair(&swapped);
}
END_TEST

START_TEST(memory_that_has_moved_is_never_used_in_silence)
{
    pair p = {.data = {1, 2, 3}};
    fsdp_summoned *summoned;
    float moved[3] = {0};

    make_pair(&p, "w", "b");
    ASSERT_OK(fsdp_mark(p.root, FSDP_FORWARD, &err));
    ASSERT_OK(fsdp_mark(p.unit, FSDP_IDLE, &err));
    ASSERT_FAILS(fsdp_save(NULL, NULL, scratch("ckpt").text, p.state, NULL, &err), FSDP_ERR_BUSY,
                 "the root module is in a forward pass");
    ASSERT_OK(fsdp_mark(p.root, FSDP_IDLE, &err));
    ASSERT_OK(fsdp_summon(&summoned, NULL, p.root, NULL, &err));
    fsdp_bind_unit(p.model, p.unit, moved, NULL);
    ASSERT_OK(fsdp_release(summoned, &err));
    ck_assert_mem_eq(moved, p.data, sizeof moved);
    ASSERT_FAILS(fsdp_save(NULL, NULL, scratch("ckpt").text, p.state, NULL, &err),
                 FSDP_ERR_ARGUMENT, "make a new state");
    free_pair(&p);
}
END_TEST

/* Every finite float16, against rounding by its definition. */
START_TEST(float16_scales_to_the_nearest_even)
{
    const double factor = 0x1.554p-2;

    for (uint16_t bits = 0; bits < 0x7c00; bits++) {
        double before =
                   bits < 1024 ? ldexp(bits, -24) : ldexp(1024 + bits % 1024, bits / 1024 - 25),
               after;
        double spacing = fmax(0x1p-24, exp2(floor(log2(fmax(before * factor, 0x1p-24))) - 10));
        uint16_t scaled = bits;

        fsdp_dtype_scale(&scaled, FSDP_FLOAT16, 1, 1.0 / 3);
        fsdp_dtype_widen(&after, FSDP_FLOAT16, &scaled, 1);
        if (after != rint(before * factor / spacing) * spacing)
            ck_abort_msg("%a gives %a", before, after);
    }
}
END_TEST

const test_entry tests[] = {{&local_saves_resume_at_any_world_size_and_merge_offline, 1},
                            {&kinds_parse, 1},
                            {&a_local_dict_keeps_additions_and_fits_only_its_own_layout, 1},
                            {&memory_that_has_moved_is_never_used_in_silence, 1},
                            {&a_mistake_in_the_description_is_named, 8},
                            {&a_parameter_says_which_part_is_ours, 1},
                            {&a_variable_or_a_group_takes_only_what_fits, 3},
                            {&float16_scales_to_the_nearest_even, 1},
                            {0}};
