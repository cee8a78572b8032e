/* The float tensors whose bits mean something else in another dtype, which a cast leaves alone. */
#ifndef FSDP_TREE_QUANTIZED_H
#define FSDP_TREE_QUANTIZED_H

#include "tree/catalog.h"

/* Whether it is one number that counts an optimizer's steps. bfloat16 cannot count beyond 256. */
bool fsdp_is_step_counter(const fsdp_entry *entry);

/* Sets, by tensor id, those that are quantized: float8 tensors, weights packed into a float dtype,
 * and the scales and code books that lie beside float8 or integer codes. */
fsdp_status fsdp_find_quantized(bool *found, const fsdp_catalog *catalog, fsdp_error *err);

#endif
