/* An object store in memory, for paths that begin with BUCKET. A program that links this has it as
 * the library's driver for "mem://".
 *
 * It keeps S3's rules, and fails the test if the library asks for what S3 cannot do. There is no
 * rename: an upload knows its name from the start, and shows only once it is complete. Nothing is
 * read back, written twice or left unwritten. There are no directories, only prefixes of names.
 * An object that is replaced or removed is gone at once, even for those who are reading it. */
#ifndef TESTS_STORAGE_BUCKET_H
#define TESTS_STORAGE_BUCKET_H

#include "support.h"

#define BUCKET "mem://bucket"

typedef enum {
    SERVED,
    REFUSED,
    REPLY_LOST /* it takes effect, but is reported as failed */
} request_fate;

/* Called before each request. `changes` is false for those that only look. May be NULL. */
void set_request_hook(request_fate (*hook)(bool changes));

void empty_bucket(void);

/* Those that were begun, and neither completed nor aborted. */
size_t count_uploads(void);

#endif
