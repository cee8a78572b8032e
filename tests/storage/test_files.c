/* Many threads on more files than there are descriptors. */
#include "storage/files.h"
#include "support.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#define FILES 40
#define THREADS 4
#define ROUNDS UINT64_C(50)
#define DESCRIPTORS 24

typedef struct {
    fsdp_files *files;
    bool writes;
    uint64_t number;
    pthread_t thread;
    fsdp_error err;
} visitor;

/* Each thread has its own words in every file. */
static void *visit(void *context)
{
    visitor *v = context;
    fsdp_status st = FSDP_OK;

    for (uint64_t i = 0; st == FSDP_OK && i < ROUNDS * FILES; i++) {
        uint64_t place = i / FILES * THREADS + v->number, word = place * FILES + i % FILES;
        uint64_t found = word + 1;

        if (v->writes)
            st = fsdp_files_write(v->files, i % FILES, 8 * place, 8, &word, &v->err);
        else
            st = fsdp_files_read(v->files, i % FILES, 8 * place, 8, &found, &v->err);
        if (st == FSDP_OK && !v->writes && found != word)
            st = fsdp_damaged(&v->err, "found %" PRIu64 " for %" PRIu64, found, word);
    }
    return NULL;
}

static fsdp_status visit_all(fsdp_files *files, bool writes, fsdp_error *err)
{
    visitor visitors[THREADS];

    for (size_t i = 0; i < THREADS; i++) {
        visitors[i] = (visitor){files, writes, i};
        ck_assert_int_eq(pthread_create(&visitors[i].thread, NULL, visit, &visitors[i]), 0);
    }
    for (size_t i = 0; i < THREADS; i++) {
        pthread_join(visitors[i].thread, NULL);
        if (err->status == FSDP_OK)
            *err = visitors[i].err;
    }
    return err->status;
}

static fsdp_files *name_files(bool writable)
{
    fsdp_files *files;
    char name[16];

    ASSERT_OK(fsdp_files_new(&files, writable, &err));
    for (size_t i = 0; i < FILES; i++) {
        snprintf(name, sizeof name, "%zu", i);
        ASSERT_OK(fsdp_files_add(files, scratch_directory.text, name, &err));
        if (writable)
            ASSERT_OK(fsdp_files_create(files, i, &err));
    }
    return files;
}

START_TEST(threads_share_few_descriptors_and_notice_a_file_that_has_gone)
{
    struct rlimit before;
    fsdp_files *files;

    getrlimit(RLIMIT_NOFILE, &before);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, before.rlim_max});
    files = name_files(true);
    ASSERT_OK(visit_all(files, true, &err));
    for (size_t i = 0; i < FILES; i++)
        ASSERT_OK(fsdp_files_finish(files, i, &err));
    fsdp_files_free(files);

    files = name_files(false);
    ASSERT_OK(visit_all(files, false, &err));
    for (size_t i = 0; i < FILES; i++)
        ck_assert_int_eq(unlink(fsdp_files_path(files, i)), 0);
    ASSERT_FAILS(visit_all(files, false, &err), FSDP_ERR_REPLACED, "removed while in use");
    fsdp_files_free(files);
}
END_TEST

const test_entry tests[] = {{&threads_share_few_descriptors_and_notice_a_file_that_has_gone, 1},
                            {0}};
