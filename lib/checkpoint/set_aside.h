/* A run that resumed from an earlier step comes to the path of a damaged or abandoned checkpoint
 * again. That one is moved to <root>/set-aside, where nothing lists, counts or deletes it.
 *
 *  1. Copy each of its files into a new directory there, by a hard link, and sync.
 *  2. Remove them at the old path, the marker first.
 *
 * So it is whole in one place or the other at every instant, and what the trainer has put beside it
 * stays. Without hard links the files are renamed, and a kill can leave some in each place. */
#ifndef FSDP_CHECKPOINT_SET_ASIDE_H
#define FSDP_CHECKPOINT_SET_ASIDE_H

#include "tree/report.h"

#define FSDP_SET_ASIDE "set-aside"

/* For a trainer's save that may not overwrite, before its commit begins. Does nothing unless `path`
 * has such a checkpoint. The report says where it went. */
fsdp_status fsdp_set_aside(fsdp_report *report, const char *path, bool is_directory,
                           fsdp_error *err);

#endif
