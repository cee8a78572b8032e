/* Every format, in the order in which they are asked to recognise an input. */
#ifndef FSDP_FORMATS_FORMATS_H
#define FSDP_FORMATS_FORMATS_H

#include "copy/format.h"

extern const fsdp_format fsdp_hdf5_format;
extern const fsdp_format fsdp_dcp_format;
extern const fsdp_format fsdp_ranks_format;
extern const fsdp_format fsdp_hf_format;
extern const fsdp_format fsdp_torch_format;
extern const fsdp_format fsdp_safetensors_format;

/* NULL-terminated. The first is the native one. */
extern const fsdp_format *const fsdp_formats[];

/* Whether its files make a directory its own. Those of the other formats may be strays, lying
 * beside such a checkpoint. */
bool fsdp_owns_directory(const fsdp_format *format);

#endif
