/* For tests that run once on each driver, and so touch files only through the storage table. */
#ifndef TESTS_STORAGE_BOTH_H
#define TESTS_STORAGE_BOTH_H

#include "../faults/jobs.h"
#include "bucket.h"
#include "storage/storage.h"

#define DRIVERS 2

/* Makes scratch() give paths in the bucket if `run` is odd, and returns run / DRIVERS. */
int choose_driver(int run);

/* The files under a directory, at any depth. */
size_t count_stored(const char *directory);

/* Copies a file or a directory, from either driver to either. */
void copy_stored(const char *from, const char *to);

void write_stored(const char *path, const char *text);

/* The first path in the directory whose name has `part` in it. */
test_path find_stored(const char *directory, const char *part);

/* The job must end with this status on every rank. */
void expect_job(const job *j, const char *path, version v, bool overwrite, fsdp_status expected);

#endif
