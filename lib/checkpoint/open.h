/* Opening one checkpoint on every rank. Rank 0 reads the index for all, so that all open the same
 * save, and they then compare what they made of it. */
#ifndef FSDP_CHECKPOINT_OPEN_H
#define FSDP_CHECKPOINT_OPEN_H

#include "checkpoint/checkpoint.h"
#include "comm/rounds.h"

/* For the words that ranks must agree on. Each appends items such as "include 'a.*', ". */
void fsdp_describe_globs(fsdp_buf *call, const char *what, const char *const *globs);
void fsdp_describe_selection(fsdp_buf *call, const fsdp_open_options *options);

/* Collective, for ranks that have agreed on the path and the options. The error is in the group. */
fsdp_status fsdp_group_open(fsdp_checkpoint **out, fsdp_group *group, const char *path,
                            const fsdp_open_options *options);

/* On rank 0, at the end of a job. One process notices a file that changes while it reads. Several
 * may each have read another version from start to end, and only this tells. */
fsdp_status fsdp_check_unchanged(const fsdp_checkpoint *checkpoint, fsdp_error *err);

#endif
