/* Every format, in the order in which they are asked to recognise an input. */
#ifndef FSDP_FORMATS_H
#define FSDP_FORMATS_H

#include "core/format.h"

extern const fsdp_format fsdp_hdf5_format;
extern const fsdp_format fsdp_dcp_format;
extern const fsdp_format fsdp_safetensors_format;

/* NULL-terminated. The first is the native one. */
extern const fsdp_format *const fsdp_formats[];

/* For an input that no format recognises: what it seems to be and lacks, or NULL. */
const char *fsdp_guess_foreign(const fsdp_glance *glance);

#endif
