/* Appending JSON to a buffer, with no tree in between. A failure stays in the buffer. */
#ifndef FSDP_FORMATS_HDF5_PRINT_H
#define FSDP_FORMATS_HDF5_PRINT_H

#include "util/bytes.h"

/* Each of these first puts the comma that a value needs after another. */

/* Text that is JSON already: a literal, a whole value, or an opening bracket. */
void fsdp_print_raw(fsdp_buf *out, const char *json);

/* A member's key, which must need no escapes. Returns `out`, for the value. */
fsdp_buf *fsdp_print_key(fsdp_buf *out, const char *key);

/* These must be UTF-8. */
void fsdp_print_string(fsdp_buf *out, const char *text);
void fsdp_print_text(fsdp_buf *out, const char *data, size_t size);

void fsdp_print_integer(fsdp_buf *out, int64_t value);
void fsdp_print_size(fsdp_buf *out, uint64_t value);
void fsdp_print_dims(fsdp_buf *out, size_t ndim, const uint64_t *dims);
void fsdp_print_real(fsdp_buf *out, double finite);

/* As strings of lowercase hex digits. */
void fsdp_print_hex64(fsdp_buf *out, uint64_t value);
void fsdp_print_hex(fsdp_buf *out, const void *data, size_t size);

#endif
