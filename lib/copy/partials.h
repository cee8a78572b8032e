/* Completing the checks that no rank could make alone, since a checksum covers more than any one
 * of them has read. No byte is read again: see fsdp_partial in copy/source.h. */
#ifndef FSDP_COPY_PARTIALS_H
#define FSDP_COPY_PARTIALS_H

#include "copy/executor.h"

/* `parts` has all ranks' parts of the source. Damage goes to the job's on_damage(), if it has one,
 * and what is still incomplete is added to its unchecked bytes. */
fsdp_status fsdp_check_partials(fsdp_job *job, const fsdp_source *source, fsdp_buf *parts,
                                fsdp_error *err);

#endif
