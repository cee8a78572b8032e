/* safetensors: a 64-bit length, a JSON header of that length, and the tensors end to end. */
#ifndef FSDP_FORMATS_SAFETENSORS_SAFETENSORS_H
#define FSDP_FORMATS_SAFETENSORS_SAFETENSORS_H

#include "copy/format.h"
#include "tree/json.h"

#define FSDP_ST_METADATA "__metadata__"

/* The reference implementation's limit. */
#define FSDP_ST_MAX_HEADER_SIZE 100000000

/* NULL, or FSDP_DTYPE_INVALID, where the format and we have no dtype in common. */
const char *fsdp_st_dtype_name(fsdp_dtype dtype);
fsdp_dtype fsdp_st_dtype_named(const fsdp_json *name);

fsdp_status fsdp_st_create(fsdp_sink **out, const fsdp_target *target, fsdp_error *err);

#endif
