/* Moving bytes between a device and ordinary host memory, through a ring of pinned slots. A read
 * keeps one copy ahead of its reader, and a write returns once its copy is queued, so the device
 * works while the host checksums, compresses and does I/O. Every device here may be NULL. */
#ifndef FSDP_DEVICE_RING_H
#define FSDP_DEVICE_RING_H

#include "device/device.h"

#define FSDP_SLOT_SIZE FSDP_MIB

fsdp_status fsdp_ring_open(fsdp_device *device, fsdp_error *err);
void fsdp_ring_close(fsdp_device *device, bool is_idle);

/* A read in progress, of [at, end). Start from {0}. */
typedef struct fsdp_download {
    fsdp_device *device;
    const char *at, *end;
    double timeout;
    struct fsdp_slot *slots[2]; /* the one that has `at`, and the next */
} fsdp_download;

/* Reads the first `size` bytes of `rest`, which has not begun, and starts on what follows for the
 * next call. If `download` stands at just that, it goes on instead. */
fsdp_status fsdp_download_read(void *host, fsdp_download *download, fsdp_download rest, size_t size,
                               fsdp_error *err);
void fsdp_download_stop(fsdp_download *download);

/* `data` is in host memory, and `offset` bytes into the whole. */
typedef fsdp_status (*fsdp_visitor)(void *context, size_t offset, void *data, size_t size,
                                    fsdp_error *err);

/* Shows the memory, a slot's worth at a time. A device's is a copy, which the visitor may change.
 */
fsdp_status fsdp_download_visit(fsdp_download all, fsdp_visitor visit, void *context,
                                fsdp_error *err);
fsdp_status fsdp_device_visit(fsdp_device *device, const void *memory, size_t size,
                              fsdp_visitor visit, void *context, fsdp_error *err);

fsdp_status fsdp_device_read(void *host, fsdp_device *device, const void *memory, size_t size,
                             fsdp_error *err);

/* Sets *same to whether the memory has these bytes. */
fsdp_status fsdp_device_compare(bool *same, fsdp_device *device, const void *memory,
                                const void *host, size_t size, fsdp_error *err);

/* Both are done with the host's bytes on return. `rows` is FSDP_TO_DEVICE, from any host memory. */
fsdp_status fsdp_device_write(void *memory, fsdp_device *device, const void *host, size_t size,
                              fsdp_error *err);
fsdp_status fsdp_device_write_rows(fsdp_device *device, fsdp_copy rows, fsdp_error *err);

#endif
