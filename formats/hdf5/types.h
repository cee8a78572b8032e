/* Dtypes as HDF5 datatypes. */
#ifndef FSDP_FORMATS_HDF5_TYPES_H
#define FSDP_FORMATS_HDF5_TYPES_H

#include <fsdp/base.h>

#include <hdf5.h>

/* A new datatype for the caller to close; negative on failure. */
hid_t fsdp_h5_type_new(fsdp_dtype dtype);

/* Whether the datatype is only an integer that holds the bits. */
bool fsdp_h5_type_is_stand_in(fsdp_dtype dtype);

#endif
