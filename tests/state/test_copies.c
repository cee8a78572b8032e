/* Copies that differ between ranks: each is kept, and goes back to its rank. */
#include "ranks.h"

#define ELEMENTS ((size_t)3 << 17) /* 1.5 MiB, over a window and any threshold */
#define WORLD 24
#define SHARDS 4

typedef struct {
    const char *path;
    size_t shards; /* of "experts"; ranks beyond those are replicas */
    const size_t *take_rank;
    const char *const *exclude;
    size_t group; /* whose "experts" a load must give, or SIZE_MAX for the rank's own */
    const char *error;
} job;

typedef struct {
    fsdp_state *state;
    uint32_t *experts, *dense, buffer, rng, queue[WORLD];
    size_t first, count;
    int64_t position;
} trainer;

/* Groups 0 and 3 have equal experts, as do 1 and 4, and 2 and 5. */
static uint32_t expert(size_t group, size_t index)
{
    return (uint32_t)(index * 7 + group % 3 * 1000003);
}

static void put(trainer *t, const char *name, fsdp_node *node, fsdp_role role)
{
    if (role != FSDP_ROLE_UNKNOWN)
        fsdp_mark_role(t->state, node, role);
    fsdp_put(t->state, fsdp_state_root(t->state), name, node);
}

static trainer *make(size_t rank, size_t shards, size_t queue_size)
{
    trainer *t = allocate(sizeof *t);
    fsdp_state *s = t->state = fsdp_state_new();
    fsdp_node *experts = fsdp_make_sharded(s, FSDP_UINT32, 1, DIMS(ELEMENTS));

    t->count = ELEMENTS / shards;
    t->first = rank % shards * t->count;
    t->experts = allocate(t->count * sizeof(uint32_t));
    t->dense = allocate(ELEMENTS * sizeof(uint32_t));
    fsdp_hold_range(s, experts, t->first, t->count, t->experts);
    put(t, "experts", experts, FSDP_ROLE_PARAMETER);
    put(t, "tied", experts, FSDP_ROLE_PARAMETER);
    put(t, "dense", fsdp_make_whole(s, FSDP_UINT32, 1, DIMS(ELEMENTS), t->dense),
        FSDP_ROLE_PARAMETER);
    put(t, "buffer", fsdp_make_whole(s, FSDP_UINT32, 0, NULL, &t->buffer), FSDP_ROLE_BUFFER);
    put(t, "queue", fsdp_make_whole(s, FSDP_UINT32, 1, DIMS(queue_size), t->queue),
        FSDP_ROLE_BUFFER);
    put(t, "cpu_rng", fsdp_make_whole(s, FSDP_UINT32, 0, NULL, &t->rng), FSDP_ROLE_UNKNOWN);
    put(t, "position", fsdp_make_int_variable(s, &t->position), FSDP_ROLE_UNKNOWN);
    return t;
}

static void discard(trainer *t)
{
    fsdp_state_free(t->state);
    free(t->experts);
    free(t->dense);
    free(t);
}

static trainer *train(size_t rank)
{
    trainer *t = make(rank, SHARDS, rank + 1);

    for (size_t i = 0; i < t->count; i++)
        t->experts[i] = expert(rank / SHARDS, t->first + i);
    for (size_t i = 0; i < ELEMENTS; i++)
        t->dense[i] = (uint32_t)i;
    t->buffer = t->queue[rank] = 100 + (uint32_t)rank;
    t->rng = 200 + (uint32_t)rank;
    t->position = 300 + (int64_t)rank;
    return t;
}

static void save(fsdp_comm *comm, size_t rank, const void *context)
{
    const job *j = context;
    bool is_full = strchr(j->path, '.') != NULL;
    fsdp_save_options options = {sizeof options,
                                 .kind = is_full ? FSDP_KIND_FULL : FSDP_KIND_SHARDED};
    trainer *t = train(rank);
    fsdp_report *report;

    if (j->error) {
        ASSERT_FAILS(fsdp_save(NULL, comm, scratch(j->path).text, t->state, &options, &err),
                     FSDP_ERR_MISMATCH, j->error);
    } else {
        ASSERT_OK(fsdp_save(&report, comm, scratch(j->path).text, t->state, &options, &err));
        for (const char *const *name =
                 (const char *[]){"experts", "buffer", "queue", "cpu_rng", "position", NULL};
             *name; name++)
            ck_assert(find_finding(report, FSDP_FOUND_CONFLICT, *name));
        ck_assert(!find_finding(report, FSDP_FOUND_CONFLICT, "dense"));
        fsdp_report_free(report);
    }
    discard(t);
}

static void check_loaded(const trainer *t, const job *j, size_t rank, size_t from, bool has_rng)
{
    size_t group = j->group == SIZE_MAX ? rank / SHARDS : j->group;
    bool is_right = true;

    for (size_t i = 0; i < t->count; i++)
        is_right &= t->experts[i] == (j->exclude ? 0 : expert(group, t->first + i));
    for (size_t i = 0; i < ELEMENTS; i++)
        is_right &= t->dense[i] == i;
    ck_assert(is_right);
    ck_assert_uint_eq(t->buffer, 100 + from);
    ck_assert_uint_eq(t->queue[from], 100 + from);
    ck_assert_int_eq(t->position, 300 + (int64_t)from);
    ck_assert_uint_eq(t->rng, has_rng ? 200 + rank : 0);
}

static void load(fsdp_comm *comm, size_t rank, const void *context)
{
    const job *j = context;
    bool is_same_world = fsdp_comm_world_size(comm) == WORLD;
    size_t from = j->take_rank ? *j->take_rank : is_same_world ? rank : 0;
    fsdp_open_options selection = {sizeof selection, .exclude = j->exclude,
                                   .take_rank = j->take_rank};
    fsdp_load_options options = {sizeof options, j->exclude ? FSDP_LOAD_ALLOW_MISSING : 0,
                                 .selection = &selection};
    trainer *t = make(rank, j->shards, from + 1);
    fsdp_report *report;

    if (j->error) {
        ASSERT_FAILS(fsdp_load(NULL, comm, scratch(j->path).text, t->state, &options, &err),
                     FSDP_ERR_MISMATCH, j->error);
        ck_assert(t->dense[1] == 0 && t->position == 0);
    } else {
        ASSERT_OK(fsdp_load(&report, comm, scratch(j->path).text, t->state, &options, &err));
        check_loaded(t, j, rank, from, is_same_world);
        ck_assert(!find_finding(report, FSDP_FOUND_SKIPPED, "cpu_rng") == is_same_world);
        ck_assert(!find_finding(report, FSDP_FOUND_CONFLICT, "buffer") ==
                  (is_same_world || j->take_rank));
        fsdp_report_free(report);
    }
    discard(t);
}

static uint64_t stored_bytes(const char *path)
{
    fsdp_checkpoint *checkpoint;
    fsdp_report *report;
    uint64_t bytes;

    ASSERT_OK(fsdp_open(&checkpoint, scratch(path).text, NULL, &err));
    ASSERT_OK(fsdp_verify(&report, checkpoint, NULL, &err));
    ck_assert_uint_eq(fsdp_report_summary(report)->problems, 0);
    bytes = fsdp_report_summary(report)->bytes;
    fsdp_report_free(report);
    fsdp_close(checkpoint);
    return bytes;
}

START_TEST(each_rank_gets_its_own_back_and_equal_copies_are_stored_once)
{
    job j = {_i == 0 ? "ckpt" : "ckpt.h5", SHARDS, .group = SIZE_MAX};

    run_ranks(WORLD, save, &j);
    ck_assert_uint_eq(stored_bytes(j.path) / (ELEMENTS * sizeof(uint32_t)), 3 + 1);
    run_ranks(WORLD, load, &j);
}
END_TEST

START_TEST(another_size_or_layout_needs_a_rank_to_be_chosen)
{
    const char *error = "copies of 'experts', 'tied' that differ";

    run_ranks(WORLD, save, &(job){"ckpt"});
    run_ranks(2, load, &(job){"ckpt", 2, .error = error});
    run_ranks(WORLD, load, &(job){"ckpt", 8, .error = "--take-rank"});
    run_ranks(2, load, &(job){"ckpt", 2, .take_rank = &(size_t){6}, .group = 1});
    run_ranks(WORLD, load, &(job){"ckpt", 8, .take_rank = &(size_t){23}, .group = 5});
    run_ranks(3, load, &(job){"ckpt", 3, .exclude = (const char *[]){"experts", "tied", NULL}});
}
END_TEST

START_TEST(conversions_follow_the_same_rules)
{
    fsdp_open_options take = {sizeof take, .take_rank = &(size_t){9}};
    fsdp_checkpoint *checkpoint;

    run_ranks(WORLD, save, &(job){"ckpt"});
    ASSERT_OK(fsdp_open(&checkpoint, scratch("ckpt").text, NULL, &err));
    ASSERT_FAILS(fsdp_reshard(NULL, checkpoint, scratch("out").text, 2, NULL, &err),
                 FSDP_ERR_MISMATCH, "'experts', 'tied' differ");
    ASSERT_FAILS(fsdp_merge(NULL, checkpoint, scratch("out.pt").text, NULL, &err),
                 FSDP_ERR_MISMATCH, "--take-rank");
    ck_assert_uint_eq(count_files("out*"), 0);
    ASSERT_OK(fsdp_reshard(NULL, checkpoint, scratch("same").text, WORLD, NULL, &err));
    fsdp_close(checkpoint);
    run_ranks(WORLD, load, &(job){"same", SHARDS, .group = SIZE_MAX});
    run_ranks(WORLD, load, &(job){"same", 8, .error = "--take-rank"});

    ASSERT_OK(fsdp_open(&checkpoint, scratch("ckpt").text, &take, &err));
    ASSERT_OK(fsdp_reshard(NULL, checkpoint, scratch("two").text, 2, NULL, &err));
    fsdp_close(checkpoint);
    run_ranks(2, load, &(job){"two", 2, .take_rank = take.take_rank, .group = 2});
    take.take_rank = &(size_t){WORLD};
    ASSERT_FAILS(fsdp_open(&checkpoint, scratch("ckpt").text, &take, &err), FSDP_ERR_ARGUMENT,
                 "ranks 0 to 23 saved them");
}
END_TEST

static void gather(fsdp_comm *comm, size_t rank, const void *context)
{
    trainer *t = make(rank, 1, 1);
    fsdp_state *dict;

    t->experts[ELEMENTS - 1] = (uint32_t)rank;
    ASSERT_FAILS(fsdp_state_dict(&dict, comm, t->state, FSDP_KIND_FULL, NULL, &err),
                 FSDP_ERR_MISMATCH, "copies of 'experts', 'tied' differ");
    t->experts[ELEMENTS - 1] = 0;
    t->position = (int64_t)rank;
    ASSERT_OK(fsdp_state_dict(&dict, comm, t->state, FSDP_KIND_FULL, NULL, &err));
    t->position = -1;
    ASSERT_OK(fsdp_load_dict(NULL, comm, dict, t->state, NULL, &err));
    ck_assert_int_eq(t->position, (int64_t)rank);
    fsdp_state_free(dict);
    discard(t);
}

START_TEST(what_has_room_for_one_copy_refuses_parameters_that_differ)
{
    run_ranks(8, save, &(job){"full.safetensors", .error = "'experts', 'tied' differ"});
    ck_assert_uint_eq(count_files("*"), 0);
    run_ranks(2, gather, NULL);
}
END_TEST

const test_entry tests[] = {{&each_rank_gets_its_own_back_and_equal_copies_are_stored_once, 2},
                            {&another_size_or_layout_needs_a_rank_to_be_chosen, 1},
                            {&conversions_follow_the_same_rules, 1},
                            {&what_has_room_for_one_copy_refuses_parameters_that_differ, 1},
                            {0}};
