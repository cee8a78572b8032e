/* The random name of one save, which keeps its files apart from those of any other. */
#ifndef FSDP_STORAGE_SAVE_ID_H
#define FSDP_STORAGE_SAVE_ID_H

#include "util/bytes.h"

#define FSDP_SAVE_ID_SIZE 16 /* lowercase hex digits */

typedef struct fsdp_save_id {
    char text[FSDP_SAVE_ID_SIZE + 1];
} fsdp_save_id;

fsdp_status fsdp_save_id_new(fsdp_save_id *out, fsdp_error *err);

/* Whether `name` is `before`, a save id and `after`. */
bool fsdp_save_id_parse(fsdp_save_id *out, const char *name, const char *before, const char *after);

#endif
