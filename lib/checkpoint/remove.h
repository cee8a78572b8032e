/* Removing a native checkpoint: the commit, backwards.
 *
 *  1. The caller syncs the checkpoints that stay, whose saves may not have got that far.
 *  2. Rename the marker to <prefix><save id>.pruned, or the one file to a hidden name that has its
 *     save id too. If what was renamed is another save, which has just committed, put it back.
 *  3. Sync, unlink that save's data files, sync, and remove what was renamed, and the directory if
 *     it is empty.
 *
 * So nothing that has lost a file looks complete, even after a power cut, and the new name tells
 * the next call what is left to do. Several processes may remove at once. */
#ifndef FSDP_CHECKPOINT_REMOVE_H
#define FSDP_CHECKPOINT_REMOVE_H

#include "checkpoint/examine.h"

/* For one that is complete or half pruned. Clears `removed` if a save has replaced it. */
fsdp_status fsdp_remove_checkpoint(fsdp_found *found, const char *root, fsdp_error *err);

/* Removes or puts back the single files whose removal was cut short. */
fsdp_status fsdp_finish_removals(const char *root, fsdp_error *err);

#endif
