/* Filling a caller's fsdp_error. Nothing here allocates, and `err` may always be NULL. */
#ifndef FSDP_UTIL_ERROR_H
#define FSDP_UTIL_ERROR_H

#include <fsdp/base.h>

#include <inttypes.h>

#define FSDP_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))
#define FSDP_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

FSDP_PRINTF(3, 4) void fsdp_error_set(fsdp_error *err, fsdp_status status, const char *format, ...);

/* Sets "<message>: <what errno `code` means>". */
FSDP_PRINTF(3, 4) void fsdp_error_set_errno(fsdp_error *err, int code, const char *format, ...);

/* Puts "<context>: " in front of the message. */
FSDP_PRINTF(2, 3) void fsdp_error_prefix(fsdp_error *err, const char *format, ...);

/* These evaluate to the status, in plain sight of the static analyser. */
#define fsdp_fail(err, status, ...) \
    (fsdp_error_set(err, status, __VA_ARGS__), (fsdp_status)(status))
#define fsdp_fail_errno(err, code, ...) \
    (fsdp_error_set_errno(err, code, __VA_ARGS__), (fsdp_status)FSDP_ERR_IO)
#define fsdp_fail_memory(err) fsdp_fail(err, FSDP_ERR_MEMORY, "out of memory")
#define fsdp_damaged(err, ...) fsdp_fail(err, FSDP_ERR_DAMAGED, __VA_ARGS__)

/* Hands an error that was kept elsewhere to the caller, and returns its status. */
fsdp_status fsdp_error_pass(fsdp_error *err, const fsdp_error *kept);

#endif
