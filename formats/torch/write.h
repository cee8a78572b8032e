/* Writing one file as torch.save does. */
#ifndef FSDP_FORMATS_TORCH_WRITE_H
#define FSDP_FORMATS_TORCH_WRITE_H

#include "copy/format.h"

extern const char *const fsdp_torch_endings[];

fsdp_status fsdp_torch_create(fsdp_sink **out, const fsdp_target *target, fsdp_error *err);

#endif
