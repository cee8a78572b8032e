/* The native format's sink. */
#ifndef FSDP_FORMATS_HDF5_WRITE_H
#define FSDP_FORMATS_HDF5_WRITE_H

#include "copy/format.h"

/* Its job must have `checksum` set. */
fsdp_status fsdp_h5_create(fsdp_sink **out, const fsdp_target *target, fsdp_error *err);

#endif
