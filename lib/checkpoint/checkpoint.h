/* An open checkpoint: a format's source, narrowed to the selection, and what its reader had to say.
 * This is one process's part of opening; open.h has the ranks'. */
#ifndef FSDP_CHECKPOINT_CHECKPOINT_H
#define FSDP_CHECKPOINT_CHECKPOINT_H

#include "copy/format.h"

#include <fsdp/comm.h>

struct fsdp_checkpoint {
    fsdp_source source;
    fsdp_checkpoint_info info;
    fsdp_report notes; /* the source's, on what was selected */
    bool is_selection; /* it may not need all its files */

    /* Of the options, for a load's advice on what to pass instead. */
    const char *select;
    fsdp_buf exclude; /* the globs, each with its NUL */

    /* The ranks that opened it together, and divide its jobs. */
    fsdp_comm *comm;
    double timeout;
};

/* fsdp_open(), with an index that has been read already, perhaps by another rank. */
fsdp_status fsdp_open_indexed(fsdp_checkpoint **out, const char *path, const fsdp_format *format,
                              const fsdp_buf *index, const fsdp_open_options *options,
                              fsdp_error *err);

/* Makes `root`, which has only sound leaves of the checkpoint's tree, all that it holds. */
fsdp_status fsdp_checkpoint_narrow(fsdp_checkpoint *checkpoint, fsdp_node *root, fsdp_error *err);

/* The source's check_file(), if it has one, with the file named in the error. */
fsdp_status fsdp_check_file(fsdp_checkpoint *checkpoint, size_t file, bool thorough,
                            fsdp_error *err);

/* Adds the checkpoint's notes to a job's report. */
void fsdp_report_notes(fsdp_report *report, const fsdp_checkpoint *checkpoint);

/* A merge promises parameters, so it refuses flat vectors whose layout is missing. */
fsdp_status fsdp_check_mergeable(const fsdp_checkpoint *checkpoint, fsdp_error *err);

#endif
