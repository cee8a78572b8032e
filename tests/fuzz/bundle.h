/* A fuzzer's input stands for a directory. A line "\n>>> NAME\n" starts a file, and NAME "@CASE"
 * links in the other files of tests/data/CASE. No lengths are stored, so any edit keeps it whole.
 */
#ifndef TESTS_FUZZ_BUNDLE_H
#define TESTS_FUZZ_BUNDLE_H

#include "storage/storage.h"

/* Each target defines this, for libFuzzer or replay.c to call. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Edits a file before it is written: supplies the lengths and checksums that a parser wants. */
typedef void (*finish_fn)(fsdp_buf *contents, const char *name);

/* Writes the files to a scratch directory, and exercises the only one, or else the directory. A
 * file "layout.json" is used as the flat layout. */
void run_bundle(const uint8_t *data, size_t size, finish_fn finish);

/* For a target that makes its own files: an empty directory, filling it, and exercising it. */
void begin_directory(void);
void put_file(const char *name, const fsdp_buf *contents);
void link_case(const char *name);
void run_directory(size_t variant);

#endif
