/* A bit of every byte of a checkpoint is flipped in turn. Verify always reports it and names the
 * file. A load or a merge does the same or gives the right bytes, and a salvage names all that it
 * does not give. */
#include "jobs.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <unistd.h>

/* A merge reads as a load does, and takes longer. */
#define MERGE_EVERY 16

/* How many flips a load got past, and how many of the rest a salvage did. */
typedef struct {
    off_t loaded, salvaged;
} survivals;

static fsdp_status verify(fsdp_checkpoint *checkpoint, fsdp_error *err)
{
    fsdp_resources resources = {sizeof resources, .threads = 1};
    fsdp_verify_options options = {sizeof options, .resources = &resources};
    fsdp_report *report = NULL;
    fsdp_status st = fsdp_verify(&report, checkpoint, &options, err);

    if (st == FSDP_OK && fsdp_report_summary(report)->problems > 0) {
        snprintf(err->message, sizeof err->message, "%s", fsdp_report_finding(report, 0)->message);
        st = FSDP_ERR_DAMAGED;
    }
    fsdp_report_free(report);
    return st;
}

static void expect_damage(fsdp_status st, const fsdp_error *err, const char *file, off_t offset)
{
    if (st != FSDP_ERR_DAMAGED || !strstr(err->message, file))
        ck_abort_msg("byte %jd of %s: status %d: %s", (intmax_t)offset, file, st,
                     st == FSDP_OK ? "" : err->message);
}

static void try_merge(fsdp_checkpoint *checkpoint, const char *file, off_t offset)
{
    test_path merged = scratch("out/merged.h5");
    fsdp_error err;
    fsdp_status st = fsdp_merge(NULL, checkpoint, merged.text, NULL, &err);

    if (st == FSDP_OK) {
        ck_assert_int_eq(version_at(merged.text), NEW);
        ck_assert_int_eq(unlink(merged.text) + rmdir(scratch("out").text), 0);
    } else {
        expect_damage(st, &err, file, offset);
    }
    ck_assert_uint_eq(count_files("out"), 0);
}

/* Returns whether anything is left. That is as in `sound`, and each entry that is not was named. */
static bool try_salvage(const char *path, fsdp_checkpoint *sound, off_t offset)
{
    fsdp_resources resources = {sizeof resources, .threads = 1};
    fsdp_open_options options = {sizeof options, FSDP_OPEN_SALVAGE};
    fsdp_diff_options diff = {sizeof diff, .resources = &resources};
    fsdp_report *losses = NULL, *differences = NULL;
    const fsdp_finding *finding;
    fsdp_checkpoint *checkpoint;
    fsdp_error cause;
    fsdp_status st = fsdp_open(&checkpoint, path, &options, &cause);

    if (st == FSDP_OK)
        st = fsdp_salvage(&losses, checkpoint, &resources, &cause);
    if (st == FSDP_OK && fsdp_diff(&differences, sound, checkpoint, &diff, &cause) == FSDP_OK) {
        for (size_t i = 0; (finding = fsdp_report_finding(differences, i)); i++)
            if (finding->is_problem && finding->type != FSDP_FOUND_ONLY_IN_A)
                ck_abort_msg("byte %jd: %s", (intmax_t)offset, finding->message);
        if (fsdp_report_summary(differences)->problems != fsdp_report_summary(losses)->problems)
            ck_abort_msg("byte %jd: not every loss is named", (intmax_t)offset);
    } else if (st != FSDP_ERR_DAMAGED) {
        ck_abort_msg("byte %jd: %s", (intmax_t)offset, cause.message);
    }
    fsdp_report_free(losses);
    fsdp_report_free(differences);
    fsdp_close(checkpoint);
    return st == FSDP_OK;
}

static void try_all(survivals *count, const char *path, fsdp_checkpoint *sound, const char *file,
                    off_t offset)
{
    fsdp_open_options options = {sizeof options, FSDP_OPEN_KEEP_UNREADABLE};
    fsdp_checkpoint *checkpoint;
    version loaded;
    fsdp_error err;
    fsdp_status st = fsdp_open(&checkpoint, path, &options, &err);

    expect_damage(st == FSDP_OK ? verify(checkpoint, &err) : st, &err, file, offset);
    if (st == FSDP_OK && offset % MERGE_EVERY == 0)
        try_merge(checkpoint, file, offset);
    fsdp_close(checkpoint);
    st = load_version(&loaded, NULL, path, &err);
    if (st != FSDP_OK) {
        expect_damage(st, &err, file, offset);
        count->salvaged += try_salvage(path, sound, offset);
    } else if (loaded != NEW) {
        ck_abort_msg("byte %jd of %s: a load gives wrong bytes", (intmax_t)offset, file);
    }
    count->loaded += st == FSDP_OK;
}

static void flip(int fd, off_t offset)
{
    unsigned char byte;

    if (pread(fd, &byte, 1, offset) != 1)
        abort();
    byte ^= (unsigned char)(1U << offset % 8);
    if (pwrite(fd, &byte, 1, offset) != 1)
        abort();
}

START_TEST(every_byte_is_under_a_checksum)
{
    job j = {.operation = _i / 2 ? SAVE_FULL : SAVE,
             .ranks = 2,
             .compression = (fsdp_compression)(_i % 2)};
    test_path path = scratch(_i / 2 ? "ckpt.h5" : "ckpt");
    size_t resources = count_resources();
    survivals count = {0};
    fsdp_checkpoint *sound;
    off_t flips = 0;
    glob_t files;

    write_version(&j, scratch(_i / 2 ? "sound.h5" : "sound").text, NEW);
    ASSERT_OK(fsdp_open(&sound, scratch(_i / 2 ? "sound.h5" : "sound").text, NULL, &err));
    write_version(&j, path.text, NEW);
    ck_assert_int_eq(glob(_i / 2 ? path.text : scratch("ckpt/*").text, 0, NULL, &files), 0);
    ck_assert_uint_eq(files.gl_pathc, _i / 2 ? 1 : 3);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        int fd = open(files.gl_pathv[i], O_RDWR);
        off_t size = lseek(fd, 0, SEEK_END);

        ck_assert_int_gt(size, 0);
        for (off_t offset = 0; offset < size; offset += SANITIZED ? 7 : 1, flips++) {
            flip(fd, offset);
            try_all(&count, path.text, sound, files.gl_pathv[i], offset);
            flip(fd, offset);
        }
        close(fd);
    }
    globfree(&files);
    fsdp_close(sound);
    ck_assert_int_gt(count.loaded,
                     flips / 2); /* most of so small a checkpoint is HDF5's metadata */
    ck_assert_int_gt(count.salvaged, 0);
    ck_assert_int_eq(version_at(path.text), NEW);
    ck_assert_uint_eq(count_resources(), resources);
    printf("%s, %s: %jd flips, %jd loaded, %jd more salvaged\n", basename(path.text),
           _i % 2 ? "zstd" : "plain", (intmax_t)flips, (intmax_t)count.loaded,
           (intmax_t)count.salvaged);
    fflush(stdout);
}
END_TEST

static size_t reads, bad_read;
static int read_error;

static fate fail_one_read(const system_call *call)
{
    return (fate){call->kind == CALL_READ && ++reads == bad_read ? read_error : 0};
}

static fsdp_status salvage_watched(fsdp_report **losses, const char *path, fsdp_error *err)
{
    fsdp_resources resources = {sizeof resources, .threads = 1};
    fsdp_open_options options = {sizeof options, FSDP_OPEN_SALVAGE};
    fsdp_checkpoint *checkpoint;
    fsdp_status st = fsdp_open(&checkpoint, path, &options, err);

    reads = 0;
    act_as(0);
    if (st == FSDP_OK)
        st = fsdp_salvage(losses, checkpoint, &resources, err);
    act_as(NOBODY);
    fsdp_close(checkpoint);
    return st;
}

START_TEST(a_salvage_reads_past_a_bad_sector_but_no_other_failure)
{
    test_path path = scratch("ckpt");
    fsdp_report *losses = NULL;

    write_version(&jobs[JOB_SAVE], path.text, NEW);
    set_hook(fail_one_read);
    ASSERT_OK(salvage_watched(&losses, path.text, &err));
    ck_assert_uint_eq(fsdp_report_summary(losses)->problems, 0);
    fsdp_report_free(losses);

    bad_read = reads; /* the last one */
    read_error = ESTALE;
    ASSERT_FAILS(salvage_watched(&losses, path.text, &err), FSDP_ERR_IO, "Stale file handle");
    read_error = EIO;
    ASSERT_OK(salvage_watched(&losses, path.text, &err));
    ck_assert_uint_eq(fsdp_report_summary(losses)->problems, 1);
    ck_assert_ptr_nonnull(strstr(fsdp_report_finding(losses, 0)->message, "Input/output error"));
    fsdp_report_free(losses);
}
END_TEST

const test_entry tests[] = {{&every_byte_is_under_a_checksum, 4},
                            {&a_salvage_reads_past_a_bad_sector_but_no_other_failure, 1},
                            {0}};
