/* Every kind of input serves a collective load, from the index that one rank read. */
#include "checkpoint/checkpoint.h"
#include "checkpoint/detect.h"
#include "ranks.h"
#include "support.h"

#include <stdio.h>

#define ROWS 11
#define COLUMNS 6

static const struct {
    const char *path, *name;
} inputs[] = {
    {TEST_DATA "/torch-full/ckpt.pt", "model.embed.weight"},
    {TEST_DATA "/torch-legacy/ckpt.pt", "model.embed.weight"},
    {TEST_DATA "/ranks-dtensor-tp-2x2/ckpt", "embed.weight"},
    {TEST_DATA "/ranks-fairscale-w3/ckpt", "embed.weight"},
    {TEST_DATA "/dcp-rank-metadata/ckpt", "model.embed.weight"},
    {TEST_DATA "/dcp-hf-safetensors/ckpt", "embed.weight"},
    {TEST_DATA "/accelerate-fsdp2-w2/ckpt", "model.embed.weight"},
    {TEST_DATA "/safetensors-single/ckpt.safetensors", "embed.weight"},
};

typedef struct {
    const char *path, *name;
    float whole[ROWS][COLUMNS];
} expectation;

static void load_columns(fsdp_comm *comm, size_t rank, const void *context)
{
    const fsdp_load_options options = {.size = sizeof options, .flags = FSDP_LOAD_ALLOW_UNEXPECTED};
    const expectation *e = context;
    fsdp_state *s = fsdp_state_new();
    fsdp_node *weight = fsdp_make_sharded(s, FSDP_FLOAT32, 2, DIMS(ROWS, COLUMNS));
    float mine[ROWS][2];

    fsdp_hold_box(s, fsdp_put(s, fsdp_state_root(s), e->name, weight), DIMS(0, 2 * rank),
                  DIMS(ROWS, 2), mine);
    ASSERT_OK(fsdp_load(NULL, comm, e->path, s, &options, &err));
    for (size_t row = 0; row < ROWS; row++)
        ck_assert_mem_eq(mine[row], &e->whole[row][2 * rank], sizeof mine[row]);
    fsdp_state_free(s);
}

START_TEST(each_kind_of_input_loads_into_another_layout)
{
    expectation e = {.path = inputs[_i].path, .name = inputs[_i].name};
    fsdp_checkpoint *checkpoint;

    ASSERT_OK(fsdp_open(&checkpoint, e.path, NULL, &err));
    ASSERT_OK(fsdp_read(e.whole, checkpoint, fsdp_checkpoint_find(checkpoint, e.name)->node, NULL,
                        NULL, NULL, &err));
    fsdp_close(checkpoint);
    run_ranks(COLUMNS / 2, load_columns, &e);
}
END_TEST

START_TEST(a_file_replaced_after_the_index_was_read_is_noticed)
{
    const fsdp_format *format;
    fsdp_checkpoint *checkpoint;
    fsdp_buf index = {0};

    copy_to_scratch("ranks-fairscale-w3/ckpt");
    ASSERT_OK(fsdp_read_index(&format, &index, scratch_directory.text, &err));
    ck_assert_int_eq(rename(scratch("shard_0.pt").text, scratch("spare").text), 0);
    ck_assert_int_eq(rename(scratch("shard_1.pt").text, scratch("shard_0.pt").text), 0);
    ASSERT_FAILS(fsdp_open_indexed(&checkpoint, scratch_directory.text, format, &index, NULL, &err),
                 FSDP_ERR_REPLACED, "shard_0.pt was replaced");
    fsdp_buf_free(&index);
}
END_TEST

const test_entry tests[] = {{&each_kind_of_input_loads_into_another_layout, FSDP_COUNT_OF(inputs)},
                            {&a_file_replaced_after_the_index_was_read_is_noticed, 1},
                            {0}};
