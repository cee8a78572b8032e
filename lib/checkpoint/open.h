/* Opening one save on every rank, though another job may replace it at any instant.
 *
 * Rank 0 reads the index for all. Where the format has a save id, each data file is checked against
 * that when it is read. Other formats have only their files' versions:
 *
 *  1. Every rank opens the checkpoint and pins the version of each file.
 *  2. Once all have, each checks that those versions are still there, and rank 0 that the index is.
 *
 * So at one instant the path had the index and all that the ranks pinned. Reading any other version
 * is FSDP_ERR_REPLACED. Versions are compared only on the host that took them. */
#ifndef FSDP_CHECKPOINT_OPEN_H
#define FSDP_CHECKPOINT_OPEN_H

#include "checkpoint/checkpoint.h"
#include "comm/rounds.h"

/* For the description of a call that ranks must agree on. Appends items such as "keep 'a.*', ". */
void fsdp_describe_globs(fsdp_buf *call, const char *what, const char *const *globs);

/* fsdp_open_together(), as the first rounds of the call `verb`, given this rank's status so far.
 * The error is in the group. */
fsdp_status fsdp_group_open(fsdp_checkpoint **out, fsdp_group *group, fsdp_status mine,
                            const char *verb, const char *path, const fsdp_open_options *options);

/* Collective. Compares samples of some files, since hosts that share no filesystem can each have
 * another save at the path, or a part of one. */
fsdp_status fsdp_agree_on_files(fsdp_group *group, const fsdp_checkpoint *checkpoint);

#endif
