/* A catalog's tree and tensors as bytes, for sending to another rank of the same program. This
 * is never stored, and may change with any release. */
#ifndef FSDP_STATE_WIRE_H
#define FSDP_STATE_WIRE_H

#include "core/catalog.h"

/* Appends an indexed catalog, with None for each value. A layout that tensors share is sent once.
 */
void fsdp_wire_write(fsdp_buf *out, const fsdp_catalog *catalog);

/* Fills an empty catalog. Only `root`, `tensors` and their ids are set; it is not indexed. */
fsdp_status fsdp_wire_read(fsdp_catalog *out, fsdp_cursor *in, fsdp_error *err);

/* One value by itself. */
void fsdp_wire_write_value(fsdp_buf *out, const fsdp_node *value);
fsdp_status fsdp_wire_read_value(fsdp_node **out, fsdp_arena *arena, fsdp_cursor *in,
                                 fsdp_error *err);

#endif
