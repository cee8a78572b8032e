#include "storage/save_id.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

fsdp_status fsdp_save_id_new(fsdp_save_id *out, fsdp_error *err)
{
    uint64_t bits;

    if (getentropy(&bits, sizeof bits) != 0)
        return fsdp_fail_errno(err, errno, "cannot draw a save id");
    snprintf(out->text, sizeof out->text, "%016" PRIx64, bits);
    return FSDP_OK;
}

bool fsdp_save_id_parse(fsdp_save_id *out, const char *name, const char *before, const char *after)
{
    if (strncmp(name, before, strlen(before)) != 0)
        return false;
    name += strlen(before);
    if (strspn(name, "0123456789abcdef") != FSDP_SAVE_ID_SIZE ||
        strcmp(name + FSDP_SAVE_ID_SIZE, after) != 0)
        return false;
    memcpy(out->text, name, FSDP_SAVE_ID_SIZE);
    out->text[FSDP_SAVE_ID_SIZE] = '\0';
    return true;
}
