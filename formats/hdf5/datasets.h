/* A shard as other HDF5 programs see it: a dataset for each piece of its table. */
#ifndef FSDP_FORMATS_HDF5_DATASETS_H
#define FSDP_FORMATS_HDF5_DATASETS_H

#include "formats/hdf5/frame.h"
#include "formats/hdf5/table.h"

typedef struct fsdp_h5_contents {
    const fsdp_h5_table *table;
    const fsdp_h5_tensor *tensors;
    const fsdp_h5_record *record;
    /* Only for writing a single file: its ties become hard links, and its manifest a dataset. */
    const fsdp_catalog *catalog;
    uint64_t manifest_offset;
} fsdp_h5_contents;

/* If the frame is `writing`, makes it around data that is in the file already. Otherwise checks
 * that libhdf5 finds each piece under its name, with its type and shape, at its place. */
fsdp_status fsdp_h5_visit_datasets(fsdp_frame *frame, const fsdp_h5_contents *contents,
                                   fsdp_error *err);

#endif
