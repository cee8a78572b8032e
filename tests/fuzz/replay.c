/* Gives a target its kept inputs, without libFuzzer.
 *
 * usage: replay_TARGET CORPUS [DIRECTORY]
 *
 * A corpus is one zstd frame of inputs, each after its length in 64 bits. The directory, which need
 * not exist, has an input in each file. */
#include "bundle.h"
#include "exercise.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zstd.h>

#define MAX_CORPUS_SIZE (256 * FSDP_MIB)
#define HANG_SECONDS 60

/* From a copy, so that the sanitizer knows where it ends. */
static void replay(const char *data, size_t size)
{
    uint8_t *copy = malloc(size ? size : 1);

    require(copy && data, "an input is truncated");
    memcpy(copy, data, size);
    alarm(HANG_SECONDS);
    LLVMFuzzerTestOneInput(copy, size);
    free(copy);
}

static void load(fsdp_buf *out, const char *path)
{
    fsdp_error err = {0};

    out->size = 0;
    require(fsdp_storage_read(out, path, MAX_CORPUS_SIZE, &err) == FSDP_OK, err.message);
}

static size_t replay_corpus(const char *path)
{
    fsdp_buf packed = {0}, corpus = {0};
    size_t size, count = 0;

    load(&packed, path);
    size = ZSTD_getFrameContentSize(packed.data, packed.size);

    require(size <= MAX_CORPUS_SIZE && fsdp_buf_extend(&corpus, size) &&
                ZSTD_decompress(corpus.data, size, packed.data, packed.size) == size,
            "a corpus is damaged");
    for (fsdp_cursor in = fsdp_cursor_over(corpus.data, size); in.left > 0; count++) {
        const char *input = fsdp_take_sized(&size, &in);

        replay(input, size);
    }
    fsdp_buf_free(&packed);
    fsdp_buf_free(&corpus);
    require(sound_count > 0, "no input gets past the checksums any more");
    return count;
}

static size_t replay_directory(const char *directory)
{
    fsdp_buf names = {0}, input = {0};
    fsdp_error err = {0};
    size_t count = 0;

    require(access(directory, F_OK) != 0 || fsdp_storage_list(&names, directory, &err) == FSDP_OK,
            err.message);
    for (const char *name = NULL; (name = fsdp_next_name(&names, name)); count++) {
        puts(name);
        load(&input, fsdp_path_in(directory, "%s", name).text);
        replay(fsdp_buf_string(&input), input.size);
    }
    fsdp_buf_free(&names);
    fsdp_buf_free(&input);
    return count;
}

int main(int argc, char **argv)
{
    size_t count;

    require(argc > 1, "give a corpus");
    setvbuf(stdout, NULL, _IOLBF, 0);
    count = replay_corpus(argv[1]);
    if (argc > 2)
        count += replay_directory(argv[2]);
    printf("%zu inputs, of which %zu are sound checkpoints\n", count, sound_count);
    return EXIT_SUCCESS;
}
