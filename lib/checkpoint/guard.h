/* Keeping a job's output off its input. */
#ifndef FSDP_CHECKPOINT_GUARD_H
#define FSDP_CHECKPOINT_GUARD_H

#include "copy/format.h"

/* Refuses a `path` at which a commit would harm the source. `scheme` is NULL for one file. */
fsdp_status fsdp_check_input_is_safe(const fsdp_source *source, const char *path,
                                     const fsdp_scheme *scheme, fsdp_error *err);

/* A model's directory and files per rank have no marker to replace, and shards hide them. They may
 * be no more than a trainer's RNG files, so that is noted and not refused. */
void fsdp_note_what_is_hidden(fsdp_report *report, const char *path);

#endif
