/* A .pt file or a DCP checkpoint has a per-rank entry as a list by rank. So that a load can tell it
 * from a list that was saved as such, a dict of their names goes where torch does not look:
 *
 *   {"rng": ("rng", 8), "loader.position": ("per_rank", 8)}    each with its role and world size */
#ifndef FSDP_FORMATS_COMMON_ARCHIVE_LISTED_H
#define FSDP_FORMATS_COMMON_ARCHIVE_LISTED_H

#include "formats/common/pickle/pickle.h"
#include "formats/common/zip/zip.h"
#include "tree/node.h"

/* Of the entry in a zip, and of the attribute of DCP's Metadata. */
#define FSDP_LISTED_NAME "fsdp_ckpt_per_rank"

/* Appends the opcodes of that dict, or nothing if the tree has no per-rank entry. */
void fsdp_listed_emit(fsdp_buf *out, const fsdp_node *root);

/* Makes per-rank entries of the lists that the dict names. It may be NULL. */
fsdp_status fsdp_listed_restore(fsdp_node *root, fsdp_arena *arena, const fsdp_py *names,
                                fsdp_error *err);

/* The same for the zip's entry, which is a pickle of the dict, if it has one. */
fsdp_status fsdp_listed_restore_from(fsdp_node *root, fsdp_arena *arena, const fsdp_zip *zip,
                                     fsdp_error *err);

#endif
