/* The source that a conversion reads: it wraps the input, casts tensors as they are read, and picks
 * one copy where the ranks' copies differ. The input does not change, and must outlive it. */
#ifndef FSDP_COPY_CAST_SOURCE_H
#define FSDP_COPY_CAST_SOURCE_H

#include "copy/format.h"

/* Whether the format and the options call for one. `shards` is 0 for a merge. */
bool fsdp_needs_cast_source(const fsdp_source *input, const fsdp_format *format, size_t shards,
                            const fsdp_write_options *options);

/* `out` starts as {0}. Free its catalog whatever the status. */
fsdp_status fsdp_cast_source_init(fsdp_source *out, fsdp_source *input, const fsdp_format *format,
                                  size_t shards, const fsdp_write_options *options,
                                  fsdp_report *report, fsdp_error *err);

/* After a job: checks the input's fingerprints of the tensors that were cast, which the job cannot,
 * since it never saw their bytes. Those that were not read whole are left as an fsdp_partial. */
fsdp_status fsdp_check_cast_inputs(const fsdp_source *cast, fsdp_error *err);

#endif
