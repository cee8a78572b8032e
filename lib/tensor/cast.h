/* Casts between the real float dtypes, with the bits that torch gives on a CPU, NaN payloads aside.
 *
 * Like torch, they go through float32, so a float64 is rounded twice. */
#ifndef FSDP_TENSOR_CAST_H
#define FSDP_TENSOR_CAST_H

#include "tensor/dtype.h"

/* Whether it is a float dtype and not a complex one. */
bool fsdp_dtype_can_cast(fsdp_dtype dtype);

/* The dtypes differ. The buffers need no alignment, and do not overlap. */
void fsdp_cast(void *out, fsdp_dtype to, const void *data, fsdp_dtype from, size_t count);

/* Whether every finite element is within the range of `to`, once it is rounded. */
bool fsdp_cast_fits(fsdp_dtype to, const void *data, fsdp_dtype from, size_t count);

/* fsdp_cast(), with only the instructions that every CPU of this architecture has. */
void fsdp_cast_portably(void *out, fsdp_dtype to, const void *data, fsdp_dtype from, size_t count);

#endif
