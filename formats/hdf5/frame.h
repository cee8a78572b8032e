/* libhdf5, confined to memory.
 *
 * Our threads write a shard's data first, where they see fit. Then libhdf5 is asked to create
 * datasets, through a file driver that answers its requests for data space with those places,
 * drops its data writes, and keeps all else in two buffers: the frame. So libhdf5 never meets an
 * I/O error (it does not survive one), takes no file lock, and is never in a worker's way. */
#ifndef FSDP_FORMATS_HDF5_FRAME_H
#define FSDP_FORMATS_HDF5_FRAME_H

#include "util/bytes.h"

#include <hdf5.h>

typedef struct fsdp_frame {
    fsdp_buf head; /* the file's bytes before its data */
    fsdp_buf tail; /* and those from data_end on */
    uint64_t data_end;

    /* The next request for this much data space gets this offset, and sets the size to 0. */
    uint64_t place_offset, place_size;

    /* The data that libhdf5 last tried to read or write. */
    uint64_t touched_offset, touched_size;

    uint64_t allocated_end;
    bool writing;
} fsdp_frame;

typedef fsdp_status (*fsdp_frame_fn)(fsdp_frame *frame, hid_t file, const void *context,
                                     fsdp_error *err);

/* Runs `visit` on the file that has this frame, read-only. If `writing`, the file is new and leaves
 * its frame here; `head` must then be zeros, of its final size. */
fsdp_status fsdp_frame_visit(fsdp_frame *frame, fsdp_frame_fn visit, const void *context,
                             fsdp_error *err);

void fsdp_frame_free(fsdp_frame *frame);

#endif
