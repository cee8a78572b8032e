/* Saves a checkpoint with every feature of the format, for tests in other languages:
 *
 *     showcase DIRECTORY none|zstd
 *
 * tests/support/showcase.py says, by itself, what that must contain. */
#include "ranks.h"

#include <math.h>

#define WORLD_SIZE 3
#define LONG_SIZE 5000

typedef struct {
    int32_t grid[5 * 70];
    uint16_t patterns[300];
    float flat[4];
    uint8_t bytes[256];
    int64_t seed;
} memory;

static fsdp_node *text(fsdp_state *s, const char *string)
{
    return fsdp_make_string(s, string, strlen(string));
}

static void add_values(fsdp_state *s, fsdp_node *values)
{
    fsdp_node *pair = fsdp_make_tuple(s), *list = fsdp_put(s, values, "list", fsdp_make_list(s));
    char long_text[LONG_SIZE];

    memset(long_text, 'x', sizeof long_text);
    fsdp_append(s, pair, fsdp_make_int(s, 1));
    fsdp_append(s, pair, text(s, "a"));
    fsdp_put_key(s, values, pair, fsdp_make_bool(s, true));
    fsdp_put_key(s, values, fsdp_make_int(s, 25), text(s, "int key"));
    fsdp_put(s, values, "25", text(s, "str key"));
    fsdp_append(s, list, fsdp_make_float(s, 1.0));
    fsdp_append(s, list, fsdp_make_tuple(s));
    fsdp_append(s, list, fsdp_make_none(s));
    fsdp_put(s, values, "empty", fsdp_make_dict(s));
    fsdp_put(s, values, "big", fsdp_make_big_int(s, "-340282366920938463463374607431768211456"));
    fsdp_put(s, values, "inf", fsdp_make_float(s, -INFINITY));
    fsdp_put(s, values, "tenth", fsdp_make_float(s, 0.1));
    fsdp_put(s, values, "bytes", fsdp_make_bytes(s, "\0\377", 2));
    fsdp_put(s, values, "odd text", fsdp_make_string(s, "a\0\355\240\200", 5));
    fsdp_put(s, values, "long", fsdp_make_string(s, long_text, sizeof long_text));
    fsdp_put(s, values, "object", fsdp_make_object(s, "set", "\x80\x04\x8f.", 4));
}

static void add_tensors(fsdp_state *s, fsdp_node *root, size_t rank, memory *m)
{
    fsdp_node *model = fsdp_put(s, root, "model", fsdp_make_dict(s));
    fsdp_node *grid = fsdp_put(s, model, "grid", fsdp_make_sharded(s, FSDP_INT32, 2, DIMS(5, 210)));
    fsdp_node *patterns = fsdp_make_sharded(s, FSDP_BFLOAT16, 2, DIMS(4, 225));
    fsdp_flat flat = {sizeof flat, "unit", 12, 4 * rank, 4, m->flat};

    for (size_t i = 0; i < COUNT_OF(m->grid); i++)
        m->grid[i] = (int32_t)(i / 70 * 210 + rank * 70 + i % 70);
    for (size_t i = 0; i < COUNT_OF(m->patterns); i++)
        m->patterns[i] = (uint16_t)((rank * 300 + i) * 73);
    for (size_t i = 0; i < COUNT_OF(m->flat); i++)
        m->flat[i] = (float)(rank * 4 + i);
    for (size_t i = 0; i < COUNT_OF(m->bytes); i++)
        m->bytes[i] = (uint8_t)i;
    fsdp_hold_box(s, grid, DIMS(0, 70 * rank), DIMS(5, 70), m->grid);
    fsdp_hold_range(s, fsdp_put(s, model, "patterns", patterns), 300 * rank, 300, m->patterns);
    fsdp_put(s, model, "tied", grid);
    fsdp_hold_flat(s, fsdp_put(s, model, "a", fsdp_make_sharded(s, FSDP_FLOAT32, 2, DIMS(2, 3))),
                   &flat, 0);
    fsdp_hold_flat(s, fsdp_put(s, model, "b", fsdp_make_sharded(s, FSDP_FLOAT32, 1, DIMS(3))),
                   &flat, 8);
    fsdp_put(s, model, "fp8", fsdp_make_whole(s, FSDP_FLOAT8_E4M3FN, 1, DIMS(256), m->bytes));
    fsdp_put(s, model, "empty", fsdp_make_whole(s, FSDP_FLOAT16, 2, DIMS(0, 4), NULL));
    fsdp_put(s, model, "a/b\t\\#é", fsdp_make_whole(s, FSDP_BOOL, 0, NULL, &m->bytes[1]));
    fsdp_put(s, root, "model.a", fsdp_make_whole(s, FSDP_UINT8, 1, DIMS(2), m->bytes));
}

static void save(fsdp_comm *comm, size_t rank, const void *context)
{
    char *const *argv = context;
    fsdp_save_options options = {sizeof options, .step = &(int64_t){7}, .kind = FSDP_KIND_LOCAL,
                                 .compression = strcmp(argv[2], "zstd") == 0 ? FSDP_COMPRESS_ZSTD
                                                                             : FSDP_COMPRESS_NONE};
    memory m = {.seed = 100 + (int64_t)rank};
    fsdp_state *s = fsdp_state_new();
    fsdp_node *root = fsdp_state_root(s), *loader = fsdp_make_dict(s);

    add_tensors(s, root, rank, &m);
    add_values(s, fsdp_put(s, root, "values", fsdp_make_dict(s)));
    fsdp_put(s, loader, "seed", fsdp_make_whole(s, FSDP_INT64, 0, NULL, &m.seed));
    fsdp_put(s, loader, "position", fsdp_make_int(s, 10 * (int64_t)rank));
    fsdp_put(s, root, "loader", fsdp_make_per_rank(s, loader));
    ASSERT_OK(fsdp_save(NULL, comm, argv[1], s, &options, &err));
    fsdp_state_free(s);
}

static char **arguments;

START_TEST(saves)
{
    run_ranks(WORLD_SIZE, save, arguments);
}
END_TEST

int main(int argc, char **argv)
{
    Suite *suite = suite_create("showcase");
    TCase *one = tcase_create("save");
    SRunner *runner = srunner_create(suite);
    bool saved;

    arguments = argv;
    tcase_set_timeout(one, 60);
    if (argc == 3)
        tcase_add_test(one, saves);
    suite_add_tcase(suite, one);
    srunner_run_all(runner, CK_NORMAL);
    saved = argc == 3 && srunner_ntests_failed(runner) == 0;
    srunner_free(runner);
    return saved ? EXIT_SUCCESS : EXIT_FAILURE;
}
