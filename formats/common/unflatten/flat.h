/* FSDP1's flat vectors, whose parameters' names and shapes no file of torch's records. */
#ifndef FSDP_FORMATS_COMMON_UNFLATTEN_FLAT_H
#define FSDP_FORMATS_COMMON_UNFLATTEN_FLAT_H

#include "copy/source.h"

/* Gives each flat vector under the node a note of type FSDP_FOUND_MISSING. */
void fsdp_note_flat_vectors(fsdp_source *source, const fsdp_node *node);

/* Puts parameters in the place of the flat vectors that the JSON file at `path` describes (see
 * docs/formats.md). What is wrong with that file is FSDP_ERR_ARGUMENT. */
fsdp_status fsdp_apply_flat_layout(fsdp_source *source, const char *path, fsdp_error *err);

#endif
