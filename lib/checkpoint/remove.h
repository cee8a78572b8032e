/* Removing a native checkpoint: the commit, backwards.
 *
 *  1. The caller syncs the checkpoints that stay, whose saves may not have got that far.
 *  2. Remove the marker, or the one file, if it is still the version that was listed. The marker
 *     stays on as <prefix><save id>.pruned. On a filesystem the file passes through a hidden name
 *     with its save id, and what was moved is put back if it is a save that has just committed.
 *  3. Sync, remove that save's data files, sync, and remove what is left of the marker, and the
 *     directory if it is empty.
 *
 * So nothing that has lost a file looks complete, even after a power cut, and the new name tells
 * the next call what is left to do. Several processes may remove at once. */
#ifndef FSDP_CHECKPOINT_REMOVE_H
#define FSDP_CHECKPOINT_REMOVE_H

#include "checkpoint/examine.h"

/* For one that is complete or half pruned. Clears `removed` if a save has replaced it. */
fsdp_status fsdp_remove_checkpoint(fsdp_found *found, fsdp_error *err);

/* Removes or puts back the single files whose removal was cut short. */
fsdp_status fsdp_finish_removals(const char *root, fsdp_error *err);

#endif
