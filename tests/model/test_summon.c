/* Summoning and clipping, on MPI ranks. A test's loop index picks the strategy and the memory. */
#include "mpi_main.h"
#include "toy.h"

#include <math.h>

static toy *toy_for(int index)
{
    return toy_new(world, (fsdp_strategy)(index % 4), index / 4 % 2);
}

static fsdp_status summon(fsdp_summoned **out, fsdp_module *module, uint64_t flags, fsdp_error *err)
{
    return fsdp_summon(out, world, module,
                       &(fsdp_summon_options){sizeof(fsdp_summon_options), flags}, err);
}

/* Checks a summoned tensor against the reference, and adds 1 to it. */
static void check_and_edit(void *data, int p, quantity q, bool expected, bool on_host)
{
    ck_assert_msg((data != NULL) == (expected && toy_elements(p) > 0), "%s", toy_params[p].name);
    for (size_t i = 0; data && i < toy_elements(p); i++) {
        ck_assert(toy_get(data, on_host, toy_params[p].dtype, i) == toy_reference(p, q, i));
        toy_set(data, on_host, toy_params[p].dtype, i, toy_reference(p, q, i) + 1);
    }
}

typedef struct {
    quantity q;
    bool edited[PARAMS];
} edits;

static void expect_edits(int param, size_t index, float value, const void *context)
{
    const edits *e = context;

    ck_assert(param < 0 ? isnan(value)
                        : value == toy_reference(param, e->q, index) + (float)e->edited[param]);
}

static void summon_and_edit(toy *t, uint64_t flags)
{
    bool on_host = !t->on_device || (flags & FSDP_SUMMON_OFFLOAD),
         writes_back = !(flags & FSDP_SUMMON_NO_WRITEBACK);
    bool receives = world_rank == 0 || !(flags & FSDP_SUMMON_RANK0_ONLY),
         recurses = !(flags & FSDP_SUMMON_NO_RECURSE);
    edits values = {VALUE}, gradients = {GRADIENT};
    fsdp_summoned *summoned;

    toy_fill(t, 0);
    ASSERT_OK(summon(&summoned, recurses ? t->root : t->units[BLOCK], flags, &err));
    for (int p = 0; p < PARAMS; p++) {
        bool taken = p != MEAN && (recurses || p == W),
             has_gradient = taken && p != FROZEN && (flags & FSDP_SUMMON_WITH_GRADS);

        check_and_edit(fsdp_summoned_param(summoned, t->params[p]), p, VALUE, taken && receives,
                       on_host);
        check_and_edit(fsdp_summoned_gradient(summoned, t->params[p]), p, GRADIENT,
                       has_gradient && receives, on_host);
        values.edited[p] = taken && writes_back;
        gradients.edited[p] = has_gradient && writes_back;
    }
    toy_check(t, VALUE, 0);
    ASSERT_OK(fsdp_release(summoned, &err));
    toy_visit(t, VALUE, expect_edits, &values);
    toy_visit(t, GRADIENT, expect_edits, &gradients);
    ck_assert_int_eq(scrambler_allocations, 0);
}

START_TEST(with_any_options_the_copy_is_whole_and_edits_persist_only_with_writeback)
{
    toy *t = toy_for(_i);
    fsdp_summoned *summoned;

    for (uint64_t flags = 0; flags < 2 * FSDP_SUMMON_WITH_GRADS; flags++) {
        if ((flags & FSDP_SUMMON_RANK0_ONLY) && !(flags & FSDP_SUMMON_NO_WRITEBACK))
            ASSERT_FAILS(summon(&summoned, t->root, flags, &err), FSDP_ERR_ARGUMENT,
                         "add FSDP_SUMMON_NO_WRITEBACK");
        else
            summon_and_edit(t, flags);
    }
    ASSERT_FAILS(summon(&summoned, t->root, FSDP_SUMMON_NO_RECURSE, &err), FSDP_ERR_ARGUMENT,
                 "needs a unit");
    toy_free(t);
}
END_TEST

static void everything_is_refused(toy *t, const char *words)
{
    fsdp_summoned *summoned;
    fsdp_state *dict;
    double norm;

    ASSERT_FAILS(summon(&summoned, t->root, 0, &err), FSDP_ERR_BUSY, words);
    ASSERT_FAILS(fsdp_save(NULL, world, scratch("new").text, t->state, NULL, &err), FSDP_ERR_BUSY,
                 words);
    ASSERT_FAILS(fsdp_load(NULL, world, scratch("old").text, t->state, NULL, &err), FSDP_ERR_BUSY,
                 words);
    ASSERT_FAILS(fsdp_state_dict(&dict, world, t->state, FSDP_KIND_LOCAL, NULL, &err),
                 FSDP_ERR_BUSY, words);
    ASSERT_FAILS(fsdp_clip_grad_norm(&norm, world, t->root, 2, 1, NULL, &err), FSDP_ERR_BUSY,
                 words);
}

START_TEST(a_unit_in_a_pass_or_summoned_is_named)
{
    toy *t = toy_for(0);
    fsdp_summoned *block, *norm;

    ASSERT_OK(fsdp_save(NULL, world, scratch("old").text, t->state, NULL, &err));
    ASSERT_OK(fsdp_mark(t->units[EMBED], FSDP_FORWARD, &err));
    everything_is_refused(t, "unit 'embed' is in a forward pass");
    ASSERT_OK(fsdp_mark(t->root, FSDP_IDLE, &err));
    if (world_rank == world_size - 1)
        ASSERT_OK(fsdp_mark(t->units[NORM], FSDP_BACKWARD, &err));
    everything_is_refused(t, "unit 'blocks.0.norm' is in a backward pass");
    ASSERT_OK(fsdp_mark(t->root, FSDP_IDLE, &err));

    if (world_size > 1)
        ASSERT_FAILS(summon(&block, t->units[world_rank == 0 ? BLOCK : NORM], 0, &err),
                     FSDP_ERR_MISMATCH, "asks to summon");
    ASSERT_OK(summon(&block, t->units[BLOCK], FSDP_SUMMON_NO_RECURSE, &err));
    everything_is_refused(t, "unit 'blocks.0' is summoned");
    ASSERT_FAILS(fsdp_mark(t->root, FSDP_FORWARD, &err), FSDP_ERR_BUSY,
                 "unit 'blocks.0' is summoned");
    ASSERT_OK(summon(&norm, t->units[NORM], 0, &err));
    ASSERT_OK(fsdp_release(block, &err));
    ASSERT_OK(fsdp_release(norm, &err));
    ASSERT_OK(fsdp_save(NULL, world, scratch("new").text, t->state, NULL, &err));
    toy_free(t);
}
END_TEST

static double reference_norm(double order)
{
    long double total = 0;

    for (int p = 0; p < PARAMS; p++) {
        for (size_t i = 0; p != FROZEN && p != MEAN && i < toy_elements(p); i++) {
            long double x = fabsl(toy_reference(p, GRADIENT, i));

            total = isinf(order) ? fmaxl(total, x) : total + powl(x, order);
        }
    }
    return (double)(isinf(order) ? total : powl(total, 1 / (long double)order));
}

/* To 8 significant bits, ties to even. */
static float as_bfloat16(float x)
{
    int exponent;
    float fraction = frexpf(x, &exponent);

    return ldexpf(rintf(fraction * 256), exponent - 8);
}

static void expect_scaled(int param, size_t index, float value, const void *context)
{
    float factor = *(const float *)context,
          before = param < 0 ? 0 : toy_reference(param, GRADIENT, index);

    if (param < 0)
        ck_assert(isnan(value));
    else
        ck_assert(value == (toy_params[param].dtype == FSDP_BFLOAT16
                                ? as_bfloat16(before * as_bfloat16(factor))
                                : before * factor));
}

START_TEST(the_norm_and_the_clipped_gradients_are_the_unsharded_models)
{
    static const double orders[] = {2, 1, 0.5, 3.7, 400, INFINITY};
    toy *t = toy_for(_i);

    for (size_t k = 0; k < COUNT_OF(orders); k++) {
        double expected = reference_norm(orders[k]), norm, again, first;

        toy_fill(t, 0);
        ASSERT_OK(fsdp_grad_norm(&norm, world, t->root, orders[k], NULL, &err));
        ck_assert_double_eq_tol(norm, expected, 1e-12 * expected);
        first = norm;
        MPI_Bcast(&first, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        ASSERT_OK(fsdp_clip_grad_norm(&again, world, t->root, orders[k], 2 * expected, NULL, &err));
        ck_assert(norm == first && again == first);
        toy_check(t, GRADIENT, 0);
        ASSERT_OK(fsdp_clip_grad_norm(&norm, world, t->root, orders[k], 1.5, NULL, &err));
        toy_visit(t, GRADIENT, expect_scaled, &(float){(float)(1.5 / (expected + 1e-6))});
        toy_check(t, VALUE, 0);
    }
    toy_free(t);
}
END_TEST

START_TEST(a_bad_order_or_gradient_clips_nothing)
{
    toy *t = toy_for(0);
    double norm;

    for (const double *order = (const double[]){0, -1, -INFINITY, NAN, 1}; *order != 1; order++)
        ASSERT_FAILS(fsdp_clip_grad_norm(&norm, world, t->root, *order, 1, NULL, &err),
                     FSDP_ERR_ARGUMENT, "above 0, or INFINITY");
    if (world_rank == 0)
        toy_set(t->parts[SIX].data[GRADIENT], true, FSDP_FLOAT32, 0, _i == 0 ? NAN : -INFINITY);
    ASSERT_FAILS(fsdp_clip_grad_norm(&norm, world, t->root, 2, 1, NULL, &err), FSDP_ERR_NOT_FINITE,
                 "not clipped");
    ck_assert(_i == 0 ? isnan(norm) : norm == INFINITY);
    if (world_rank == 0)
        toy_set(t->parts[SIX].data[GRADIENT], true, FSDP_FLOAT32, 0,
                toy_reference(SIX, GRADIENT, 0));
    toy_check(t, GRADIENT, 0);

    fsdp_bind_unit(t->model, t->units[NORM], t->slices[NORM].data[VALUE], NULL);
    ASSERT_OK(fsdp_clip_grad_norm(&norm, world, t->units[NORM], 2, 1, NULL, &err));
    ck_assert(norm == 0);
    toy_free(t);
}
END_TEST

const test_entry tests[] = {
    {&with_any_options_the_copy_is_whole_and_edits_persist_only_with_writeback, 8},
    {&a_unit_in_a_pass_or_summoned_is_named, 1},
    {&the_norm_and_the_clipped_gradients_are_the_unsharded_models, 8},
    {&a_bad_order_or_gradient_clips_nothing, 2},
    {0}};
