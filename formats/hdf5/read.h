/* Reading pieces from shards: pread, a checksum for each block, and no libhdf5. */
#ifndef FSDP_HDF5_READ_H
#define FSDP_HDF5_READ_H

#include "core/source.h"

fsdp_status fsdp_h5_read(fsdp_source *source, fsdp_request *request, fsdp_error *err);

#endif
