#include "util/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Writes the head of a message and then its cause. A long head is cut so that the cause fits. */
FSDP_PRINTF(3, 0)
static void compose(fsdp_error *err, const char *cause, const char *format, va_list args)
{
    size_t room = sizeof err->message - strnlen(cause, sizeof err->message / 2) - sizeof ": ";
    size_t used;

    vsnprintf(err->message, room, format, args);
    used = strlen(err->message);
    if (*cause)
        snprintf(err->message + used, sizeof err->message - used, ": %s", cause);
}

void fsdp_error_set(fsdp_error *err, fsdp_status status, const char *format, ...)
{
    va_list args;

    if (!err)
        return;
    err->status = status;
    va_start(args, format);
    compose(err, "", format, args);
    va_end(args);
}

void fsdp_error_set_errno(fsdp_error *err, int code, const char *format, ...)
{
    char text[128];
    va_list args;

    if (!err)
        return;
    err->status = FSDP_ERR_IO;
    va_start(args, format);
    compose(err, strerror_r(code, text, sizeof text), format, args);
    va_end(args);
}

void fsdp_error_prefix(fsdp_error *err, const char *format, ...)
{
    fsdp_error cause;
    va_list args;

    if (!err)
        return;
    cause = *err;
    va_start(args, format);
    compose(err, cause.message, format, args);
    va_end(args);
}

fsdp_status fsdp_error_pass(fsdp_error *err, const fsdp_error *kept)
{
    if (err && kept->status != FSDP_OK)
        *err = *kept;
    return kept->status;
}
