/* The commit: what a save leaves when it fails, is killed or meets another. */
#include "checkpoint/commit.h"
#include "formats/formats.h"
#include "sample.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static sample old, fresh;

static void save_both(void)
{
    old = sample_new(1, false);
    fresh = sample_new(2, false);
    sample_save(&old, NULL, scratch("ckpt").text, 0, FSDP_COMPRESS_NONE);
    sample_save(&fresh, NULL, scratch("source").text, 0, FSDP_COMPRESS_NONE);
}

static void free_both(void)
{
    sample_free(&old);
    sample_free(&fresh);
}

static fsdp_status overwrite(fsdp_progress_fn progress, fsdp_error *err)
{
    fsdp_resources resources = {sizeof resources, .progress = progress};
    fsdp_write_options options = {sizeof options, FSDP_WRITE_OVERWRITE, &resources};
    fsdp_checkpoint *source;
    fsdp_status st = fsdp_open(&source, scratch("source").text, NULL, err);

    if (st == FSDP_OK)
        st = fsdp_reshard(NULL, source, scratch("ckpt").text, 3, &options, err);
    fsdp_close(source);
    return st;
}

static bool cancel_at_the_end(void *context, uint64_t done, uint64_t total)
{
    return done < total;
}

START_TEST(a_failed_overwrite_leaves_the_old_checkpoint_alone)
{
    save_both();
    ASSERT_FAILS(overwrite(cancel_at_the_end, &err), FSDP_ERR_CANCELLED, "cancelled");
    ck_assert_uint_eq(count_files("ckpt/*"), 2);
    sample_check(&old, scratch("ckpt").text);
    free_both();
}
END_TEST

static bool die_at_the_end(void *context, uint64_t done, uint64_t total)
{
    if (done == total)
        _exit(9);
    return true;
}

START_TEST(the_next_save_clears_what_a_killed_one_left_and_nothing_else)
{
    int status;

    save_both();
    fclose(fopen(scratch("ckpt/shard-notes.h5").text, "w"));
    if (fork() == 0)
        _exit((int)overwrite(die_at_the_end, NULL) + 100);
    ck_assert(wait(&status) > 0 && WEXITSTATUS(status) == 9);
    ck_assert_uint_eq(count_files("ckpt/*"), 3 + 4);
    sample_check(&old, scratch("ckpt").text);

    ASSERT_OK(overwrite(NULL, &err));
    ck_assert_uint_eq(count_files("ckpt/*"), 1 + 4);
    ck_assert_uint_eq(count_files("ckpt/shard-notes.h5"), 1);
    sample_check(&fresh, scratch("ckpt").text);
    free_both();
}
END_TEST

static bool let_another_commit(void *context, uint64_t done, uint64_t total)
{
    static bool has_committed;

    if (done == total && !has_committed)
        sample_save(&old, NULL, scratch("ckpt").text, 5, FSDP_COMPRESS_ZSTD);
    has_committed |= done == total;
    return true;
}

START_TEST(of_two_saves_to_one_path_the_first_to_commit_wins_whole)
{
    save_both();
    ASSERT_FAILS(overwrite(let_another_commit, &err), FSDP_ERR_REPLACED, "removed");
    ck_assert_uint_eq(count_files("ckpt/*"), 2);
    sample_check(&old, scratch("ckpt").text);
    free_both();
}
END_TEST

START_TEST(without_overwrite_a_late_arrival_is_not_replaced)
{
    fsdp_commit commit;

    ASSERT_OK(
        fsdp_commit_begin(&commit, scratch("new").text, fsdp_hdf5_format.scheme, false, &err));
    fclose(fopen(scratch("new/manifest.json").text, "w"));
    ASSERT_FAILS(fsdp_commit_publish(&commit, &(fsdp_buf){0}, &err), FSDP_ERR_EXISTS, "meanwhile");
    fsdp_commit_end(&commit);
    ck_assert_uint_eq(count_files("new/*"), 1);
}
END_TEST

START_TEST(a_reader_tells_replacement_from_damage)
{
    fsdp_checkpoint *checkpoint;
    fsdp_report *report;

    save_both();
    ASSERT_OK(fsdp_open(&checkpoint, scratch("ckpt").text, NULL, &err));
    ASSERT_OK(overwrite(NULL, &err));
    ASSERT_FAILS(fsdp_verify(&report, checkpoint, NULL, &err), FSDP_ERR_REPLACED,
                 "replaced while being read");
    fsdp_close(checkpoint);
    free_both();
}
END_TEST

/* People do that to keep a cluster from purging old files. */
START_TEST(touching_a_shard_does_not_disturb_its_reader)
{
    const struct timespec times[] = {{1000}, {1000}};
    fsdp_checkpoint *checkpoint;
    fsdp_report *report;

    save_both();
    ASSERT_OK(fsdp_open(&checkpoint, scratch("ckpt").text, NULL, &err));
    ASSERT_OK(fsdp_verify(&report, checkpoint, NULL, &err));
    fsdp_report_free(report);
    ck_assert_int_eq(utimensat(AT_FDCWD, first_file("ckpt/shard-*").text, times, 0), 0);
    ASSERT_OK(fsdp_verify(&report, checkpoint, NULL, &err));
    ck_assert_uint_eq(fsdp_report_summary(report)->problems, 0);
    ck_assert_uint_eq(fsdp_report_summary(report)->fingerprint, old.fingerprint);
    fsdp_report_free(report);
    fsdp_close(checkpoint);
    free_both();
}
END_TEST

const test_entry tests[] = {{&touching_a_shard_does_not_disturb_its_reader, 1},
                            {&a_failed_overwrite_leaves_the_old_checkpoint_alone, 1},
                            {&the_next_save_clears_what_a_killed_one_left_and_nothing_else, 1},
                            {&of_two_saves_to_one_path_the_first_to_commit_wins_whole, 1},
                            {&without_overwrite_a_late_arrival_is_not_replaced, 1},
                            {&a_reader_tells_replacement_from_damage, 1},
                            {0}};
