/* Picking files out of a directory by their names. */
#ifndef FSDP_FORMATS_GLANCE_H
#define FSDP_FORMATS_GLANCE_H

#include "core/format.h"

/* Puts an array of strings in the order of the numbers in them: "rank2" before "rank10". */
void fsdp_sort_file_names(fsdp_buf *names);

/* Whether a directory has an entry that matches the glob. */
bool fsdp_glance_has(const fsdp_glance *glance, const char *glob);

/* Sets `out` to those entries, as a sorted array of strings. */
fsdp_status fsdp_glance_match(fsdp_buf *out, const fsdp_glance *glance, const char *glob,
                              fsdp_error *err);

#endif
