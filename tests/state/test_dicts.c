/* State dicts and saves of every kind, on MPI ranks, against the unsharded reference. A test's loop
 * index picks the strategy, and host or device memory. */
#include "mpi_main.h"
#include "toy.h"

#define EACH_TOY 8

static toy *toy_for(int index)
{
    return toy_new(world, (fsdp_strategy)(index % 4), index / 4 % 2);
}

static const fsdp_node *section(fsdp_state *dict, quantity q)
{
    const fsdp_node *root = fsdp_state_root(dict);

    return q == VALUE ? fsdp_node_find(root, "model")
                      : fsdp_node_find(fsdp_node_find(root, "optim"), "state");
}

static const fsdp_node *tensor_in(fsdp_state *dict, const char *name, quantity q)
{
    const fsdp_node *node = fsdp_node_find(section(dict, q), name);

    return q == VALUE ? node : fsdp_node_find(node, "exp_avg");
}

/* The tensor must be the given chunk of the reference, as one box. */
static void check_chunk(const fsdp_node *tensor, int p, quantity q, size_t chunk,
                        size_t chunk_count, bool on_host)
{
    const toy_param *param = &toy_params[p];
    const fsdp_part *part = fsdp_node_part(tensor, 0);
    size_t length = param->ndim > 0 ? param->shape[param->dim] : 1,
           each = (length + chunk_count - 1) / chunk_count;
    size_t stride = 1, found = 0;

    ck_assert_msg(fsdp_node_tensor(tensor) && fsdp_node_tensor(tensor)->elements == toy_elements(p),
                  "%s", param->name);
    for (size_t d = param->dim + 1; d < param->ndim; d++)
        stride *= param->shape[d];
    for (size_t i = 0; i < toy_elements(p); i++)
        if (param->ndim == 0 || i / stride % length / each == chunk)
            ck_assert_msg(part && toy_get(part->data, on_host, param->dtype, found++) ==
                                      toy_reference(p, q, i),
                          "%s[%zu]", param->name, i);
    ck_assert(part ? part->count == found && part->first == 0 && part->on_host == on_host
                   : found == 0);
    ck_assert(!part || param->ndim == 0 || part->offset[param->dim] == chunk * each);
    ck_assert_ptr_null(fsdp_node_part(tensor, 1));
}

static void check_flat(const fsdp_node *tensor, const toy_store *slice, quantity q, bool on_host,
                       bool is_alias)
{
    const fsdp_part *part = fsdp_node_part(tensor, 0);

    ck_assert(fsdp_node_tensor(tensor) && fsdp_node_tensor(tensor)->ndim == 1);
    ck_assert(!part || (part->on_host == on_host && (part->data == slice->data[q]) == is_alias));
    for (size_t i = 0; i < slice->count; i++)
        if (slice->params[i] >= 0)
            ck_assert(part && i < part->count &&
                      toy_get(part->data, on_host, slice->dtype, i) ==
                          toy_reference(slice->params[i], q, slice->indices[i]));
}

static void check_tensors(fsdp_state *dict, const toy *t, fsdp_kind kind, quantity q, bool offload)
{
    static const char *const flat_names[] = {"embed._flat_param", "blocks.0._flat_param",
                                             "blocks.0.norm._flat_param"};
    bool on_host = offload || !t->on_device;

    for (int p = 0; p < PARAMS; p++) {
        const fsdp_node *tensor = tensor_in(dict, toy_params[p].name, q);
        bool is_whole = kind == FSDP_KIND_FULL || toy_params[p].unit == NO_UNIT;

        if ((q == MOMENT && (p == FROZEN || p == MEAN)) ||
            (kind == FSDP_KIND_LOCAL && toy_params[p].unit < FLAT_UNITS))
            ck_assert_ptr_null(tensor);
        else
            check_chunk(tensor, p, q, is_whole ? 0 : t->chunk, is_whole ? 1 : t->chunk_count,
                        on_host);
    }
    for (int u = 0; kind == FSDP_KIND_LOCAL && u < FLAT_UNITS; u++)
        check_flat(tensor_in(dict, flat_names[u], q), &t->slices[u], q, on_host, !offload);
}

static void check_dict(fsdp_state *dict, const toy *t, fsdp_kind kind, uint64_t flags)
{
    const fsdp_node *root = fsdp_state_root(dict);
    char *groups = fsdp_node_repr(
        fsdp_node_child(fsdp_node_find(fsdp_node_find(root, "optim"), "param_groups"), 1));

    if ((flags & FSDP_DICT_RANK0_ONLY) && world_rank > 0) {
        ck_assert(fsdp_node_count(root) == 1 && fsdp_node_find(root, "seed"));
    } else {
        check_tensors(dict, t, kind, VALUE, flags & FSDP_DICT_OFFLOAD);
        check_tensors(dict, t, kind, MOMENT, flags & FSDP_DICT_OFFLOAD);
        ck_assert_uint_eq(fsdp_node_count(section(dict, VALUE)),
                          kind == FSDP_KIND_LOCAL ? PARAMS - 2 + FLAT_UNITS : PARAMS + 1);
        ck_assert_str_eq(groups, "{'params': ['embed.weight', 'bias'], 'betas': (0.9, 0.999)}");
        ck_assert(fsdp_node_tensor(tensor_in(dict, "head.weight", VALUE)) ==
                  fsdp_node_tensor(tensor_in(dict, "embed.weight", VALUE)));
    }
    free(groups);
}

START_TEST(every_kind_is_the_reference_and_loads_back)
{
    toy *t = toy_for(_i), *other = toy_for(_i + 5);

    for (fsdp_kind kind = FSDP_KIND_SHARDED; kind <= FSDP_KIND_FULL; kind++) {
        for (uint64_t flags = 0; flags <= (FSDP_DICT_RANK0_ONLY | FSDP_DICT_OFFLOAD); flags++) {
            fsdp_dict_options options = {sizeof options, flags};
            /* A local dict fits any strategy too, as long as the units are the same. */
            toy *target = kind == FSDP_KIND_LOCAL && flags == FSDP_DICT_OFFLOAD ? t : other;
            fsdp_state *dict;

            if (kind != FSDP_KIND_FULL && (flags & FSDP_DICT_RANK0_ONLY)) {
                ASSERT_FAILS(fsdp_state_dict(&dict, world, t->state, kind, &options, &err),
                             FSDP_ERR_ARGUMENT, "takes only FSDP_DICT_OFFLOAD");
                continue;
            }
            ASSERT_OK(fsdp_state_dict(&dict, world, t->state, kind, &options, &err));
            check_dict(dict, t, kind, flags);
            toy_spoil(target);
            ASSERT_OK(fsdp_load_dict(NULL, world, dict, target->state, NULL, &err));
            toy_check_loaded(target, 0);
            ck_assert_int_eq(target->seed, 100 + (int64_t)world_rank);
            fsdp_state_free(dict);
            ck_assert_int_eq(scrambler_allocations, 0);
        }
    }
    toy_free(t);
    toy_free(other);
}
END_TEST

START_TEST(a_dict_on_rank_0_alone_is_scattered_strictly_or_with_a_report)
{
    fsdp_load_options lenient = {sizeof lenient, FSDP_LOAD_ALLOW_MISSING},
                      loose = {sizeof loose, FSDP_LOAD_ALLOW_MISSING | FSDP_LOAD_ALLOW_UNEXPECTED};
    fsdp_state *dict = world_rank == 0 ? fsdp_state_new() : NULL;
    toy *t = toy_for(_i);
    float data[PARAMS][TOY_MAX_ELEMENTS];
    fsdp_report *report;
    char name[64];

    for (int p = 0; p < PARAMS; p++) {
        for (size_t i = 0; i < toy_elements(p); i++)
            toy_set(data[p], true, toy_params[p].dtype, i, toy_reference(p, VALUE, i) + 3);
        snprintf(name, sizeof name, "model.%s", toy_params[p].name);
        fsdp_put(dict, fsdp_state_root(dict), name,
                 fsdp_make_whole(dict, toy_params[p].dtype, toy_params[p].ndim, toy_params[p].shape,
                                 data[p]));
    }
    fsdp_put(dict, fsdp_state_root(dict), "extra", fsdp_make_int(dict, 1));
    ASSERT_FAILS(fsdp_load_dict(NULL, world, dict, t->state, NULL, &err), FSDP_ERR_MISMATCH,
                 "the state dict lacks 'optim.state.");
    ASSERT_FAILS(fsdp_load_dict(NULL, world, dict, t->state, &lenient, &err), FSDP_ERR_MISMATCH,
                 "has 'extra', which your state lacks");
    toy_check(t, VALUE, 0);
    ASSERT_OK(fsdp_load_dict(&report, world, dict, t->state, &loose, &err));
    toy_check(t, VALUE, 3);
    toy_check(t, MOMENT, 0);
    ck_assert(find_finding(report, FSDP_FOUND_MISSING, "scaler.scale") &&
              find_finding(report, FSDP_FOUND_UNEXPECTED, "extra"));
    fsdp_report_free(report);
    fsdp_state_free(dict);
    toy_free(t);
}
END_TEST

START_TEST(every_kind_of_save_is_the_reference_and_loads_under_another_strategy)
{
    static const char *const names[] = {"sharded", "local", "full.h5"};
    toy *t = toy_for(_i), *other = toy_for(_i + 5);

    for (fsdp_kind kind = FSDP_KIND_SHARDED; kind <= FSDP_KIND_FULL; kind++) {
        fsdp_save_options options = {sizeof options, FSDP_SAVE_CHECK_REPLICAS, .kind = kind,
                                     .compression = (fsdp_compression)(_i % 2)};
        const fsdp_tensor_info *frozen;
        fsdp_checkpoint *checkpoint;

        ASSERT_OK(fsdp_save(NULL, world, scratch(names[kind]).text, t->state, &options, &err));
        toy_check_checkpoint(scratch(names[kind]).text, 0);
        ASSERT_OK(fsdp_open(&checkpoint, scratch(names[kind]).text, NULL, &err));
        ck_assert_uint_eq(fsdp_checkpoint_describe(checkpoint)->file_count,
                          kind == FSDP_KIND_FULL ? 1 : world_size);
        frozen = fsdp_node_tensor(fsdp_checkpoint_find(checkpoint, "model.embed.frozen")->node);
        ck_assert(kind == FSDP_KIND_LOCAL ? strcmp(frozen->unit, "model.embed._flat_param") == 0 &&
                                                frozen->unit_offset == 28
                                          : !frozen->unit);
        fsdp_close(checkpoint);
        toy_spoil(other);
        ASSERT_OK(fsdp_load(NULL, world, scratch(names[kind]).text, other->state, NULL, &err));
        toy_check_loaded(other, 0);
        ck_assert_int_eq(other->seed, 100 + (int64_t)world_rank);
    }
    toy_free(t);
    toy_free(other);
}
END_TEST

START_TEST(a_full_save_can_be_safetensors)
{
    fsdp_save_options options = {sizeof options, .kind = FSDP_KIND_FULL};
    toy *t = toy_for(0);
    fsdp_report *report;

    ASSERT_FAILS(fsdp_save(NULL, world, scratch("full").text, t->state, &options, &err),
                 FSDP_ERR_ARGUMENT, ".safetensors");
    ASSERT_OK(
        fsdp_save(&report, world, scratch("full.safetensors").text, t->state, &options, &err));
    ck_assert_ptr_nonnull(find_finding(report, FSDP_FOUND_OMITTED, "scaler.scale"));
    toy_check_checkpoint(scratch("full.safetensors").text, 0);
    fsdp_report_free(report);
    toy_free(t);
}
END_TEST

START_TEST(replicas_that_differ_are_named_on_every_rank)
{
    fsdp_save_options strict = {sizeof strict, FSDP_SAVE_CHECK_REPLICAS};
    static float large[20000];
    toy *t = toy_for(_i);
    bool is_odd = world_rank > 0 && world_rank == world_size - 1;
    fsdp_report *report;

    large[19999] = is_odd;
    fsdp_put(t->state, fsdp_state_root(t->state), "large",
             fsdp_make_whole(t->state, FSDP_FLOAT32, 1, DIMS(20000), large));
    if (world_size > 1)
        ASSERT_FAILS(fsdp_save(NULL, world, scratch("strict").text, t->state, &strict, &err),
                     FSDP_ERR_MISMATCH, "the replicas of 'large' differ");
    ck_assert_uint_eq(count_files("strict"), 0);
    if (is_odd) {
        toy_set(t->parts[MEAN].data[VALUE], !t->on_device, FSDP_FLOAT32, 1, 0.5F);
        t->lr = 1;
    }
    ASSERT_OK(fsdp_save(&report, world, scratch("ckpt").text, t->state, NULL, &err));
    ck_assert_uint_eq(fsdp_report_summary(report)->findings, world_size > 1 ? 3 : 0);
    ck_assert(world_size == 1 ||
              (find_finding(report, FSDP_FOUND_CONFLICT, "large") &&
               find_finding(report, FSDP_FOUND_CONFLICT, "model.blocks.0.norm.mean") &&
               find_finding(report, FSDP_FOUND_CONFLICT, "optim.param_groups.0.lr")));
    toy_check_checkpoint(scratch("ckpt").text, 0);
    fsdp_report_free(report);
    toy_free(t);
}
END_TEST

START_TEST(one_ranks_failure_or_other_request_fails_all_and_leaves_the_comm_usable)
{
    fsdp_save_options full = {sizeof full, .kind = FSDP_KIND_FULL};
    bool is_last = world_rank == world_size - 1;
    toy *t = toy_for(4);
    fsdp_state *dict;
    double norm;

    if (world_size > 1) {
        ASSERT_FAILS(fsdp_state_dict(&dict, world, t->state,
                                     is_last ? FSDP_KIND_LOCAL : FSDP_KIND_FULL, NULL, &err),
                     FSDP_ERR_MISMATCH, "asks to make a local state dict");
        ASSERT_FAILS(is_last ? fsdp_grad_norm(&norm, world, t->root, 2, NULL, &err)
                             : fsdp_load_dict(NULL, world, NULL, t->state, NULL, &err),
                     FSDP_ERR_MISMATCH, "asks to measure the gradients");
    }
    scrambler_is_broken = is_last;
    ASSERT_FAILS(fsdp_state_dict(&dict, world, t->state, FSDP_KIND_FULL, NULL, &err), FSDP_ERR_IO,
                 "the device is broken");
    ASSERT_FAILS(fsdp_save(NULL, world, scratch("full.h5").text, t->state, &full, &err),
                 FSDP_ERR_IO, "the device is broken");
    scrambler_is_broken = false;
    ck_assert(!dict && scrambler_allocations == 0 && count_files("*") == 0);
    ASSERT_OK(fsdp_save(NULL, world, scratch("full.h5").text, t->state, &full, &err));
    toy_free(t);
}
END_TEST

START_TEST(units_can_be_put_under_a_new_root)
{
    toy *t = toy_for(0);
    fsdp_module *root = fsdp_add_module(t->model, NULL, "student");
    fsdp_state *s = fsdp_state_new(), *dict;
    double norm;

    ASSERT_OK(fsdp_grad_norm(&norm, world, t->root, 2, NULL, &err));
    fsdp_adopt_module(t->model, root, "encoder._fpw_module", t->units[BLOCK]);
    fsdp_put(s, fsdp_state_root(s), "model", fsdp_make_model(s, root));
    ASSERT_OK(fsdp_state_dict(&dict, world, s, FSDP_KIND_FULL, NULL, &err));
    ck_assert_uint_eq(fsdp_node_count(section(dict, VALUE)), 3);
    check_chunk(tensor_in(dict, "encoder.w", VALUE), W, VALUE, 0, 1, true);
    check_chunk(tensor_in(dict, "encoder.norm.gain", VALUE), GAIN, VALUE, 0, 1, true);
    ASSERT_OK(fsdp_mark(t->root, FSDP_FORWARD, &err));
    ASSERT_FAILS(fsdp_load_dict(NULL, world, dict, s, NULL, &err), FSDP_ERR_BUSY,
                 "unit 'encoder.norm' is in a forward pass");
    fsdp_state_free(dict);
    fsdp_state_free(s);
    toy_free(t);
}
END_TEST

/* One unit over all ranks, one over consecutive pairs where the world divides, and one ignored. */
START_TEST(each_unit_has_its_own_group)
{
    enum {
        LENGTH = 60,
        KINDS = 3
    };
    static const char *const names[KINDS] = {"all.w", "pairs.w", "pairs.ignored"};
    const size_t groups[KINDS] = {world_size, world_size % 2 == 0 ? 2 : 1, 1};
    fsdp_unit_options hybrid = {sizeof hybrid, .strategy = FSDP_HYBRID_SHARD,
                                .group_size = groups[1]};
    fsdp_model *m = fsdp_model_new(world);
    fsdp_module *root = fsdp_add_module(m, NULL, NULL), *all = fsdp_add_unit(m, root, "all", NULL);
    fsdp_module *pairs = fsdp_add_unit(m, root, "pairs", &hybrid);
    fsdp_state *s = fsdp_state_new(), *dict;
    float whole[KINDS][LENGTH], *mine[KINDS];
    double norm;

    for (size_t k = 0; k < KINDS; k++) {
        size_t count = LENGTH / groups[k], first = world_rank % groups[k] * count;

        mine[k] = allocate(count * sizeof(float));
        for (size_t i = 0; i < LENGTH; i++)
            whole[k][i] = (float)(k * LENGTH + i);
        memcpy(mine[k], &whole[k][first], count * sizeof(float));
    }
    fsdp_add_param(m, all, "w", FSDP_FLOAT32, 1, DIMS(LENGTH), 0);
    fsdp_add_param(m, pairs, "w", FSDP_FLOAT32, 1, DIMS(LENGTH), 0);
    fsdp_bind_param(
        m, fsdp_add_param(m, pairs, "ignored", FSDP_FLOAT32, 1, DIMS(LENGTH), FSDP_PARAM_IGNORED),
        mine[2], mine[2]);
    fsdp_bind_unit(m, all, mine[0], mine[0]);
    fsdp_bind_unit(m, pairs, mine[1], mine[1]);
    fsdp_put(s, fsdp_state_root(s), "model", fsdp_make_model(s, root));

    ASSERT_OK(fsdp_state_dict(&dict, world, s, FSDP_KIND_FULL, NULL, &err));
    ASSERT_OK(fsdp_grad_norm(&norm, world, root, 1, NULL, &err));
    ck_assert_double_eq_tol(norm, 179 * 180 / 2.0, 1e-8);
    for (size_t k = 0; k < KINDS; k++) {
        ck_assert_mem_eq(fsdp_node_part(tensor_in(dict, names[k], VALUE), 0)->data, whole[k],
                         sizeof whole[k]);
        free(mine[k]);
    }
    fsdp_state_free(dict);
    fsdp_state_free(s);
    fsdp_model_free(m);
}
END_TEST

const test_entry tests[] = {
    {&each_unit_has_its_own_group, 1},
    {&every_kind_is_the_reference_and_loads_back, EACH_TOY},
    {&a_dict_on_rank_0_alone_is_scattered_strictly_or_with_a_report, EACH_TOY},
    {&every_kind_of_save_is_the_reference_and_loads_under_another_strategy, EACH_TOY},
    {&a_full_save_can_be_safetensors, 1},
    {&replicas_that_differ_are_named_on_every_rank, EACH_TOY},
    {&one_ranks_failure_or_other_request_fails_all_and_leaves_the_comm_usable, 1},
    {&units_can_be_put_under_a_new_root, 1},
    {0}};
