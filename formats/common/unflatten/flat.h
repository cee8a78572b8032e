/* FSDP1's flat vectors, whose parameters' names and shapes no file of torch's records. */
#ifndef FSDP_FORMATS_COMMON_UNFLATTEN_FLAT_H
#define FSDP_FORMATS_COMMON_UNFLATTEN_FLAT_H

#include "formats/formats.h" /* declares fsdp_apply_flat_layout() */

/* Gives each flat vector under the node a note of type FSDP_FOUND_MISSING. */
void fsdp_note_flat_vectors(fsdp_source *source, const fsdp_node *node);

#endif
