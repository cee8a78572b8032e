/* The device table: memory that the host may not be able to touch. Everything that reads or
 * writes a trainer's memory goes through here. A NULL device is the host itself. */
#ifndef FSDP_DEVICE_DEVICE_H
#define FSDP_DEVICE_DEVICE_H

#include "core/error.h"

typedef struct fsdp_device fsdp_device;

/* The first member of a back end's own struct. Any thread may call these; each is complete when
 * it returns. Sizes are never 0. */
struct fsdp_device {
    fsdp_status (*allocate)(void **out, const fsdp_device *device, size_t size, fsdp_error *err);
    void (*release)(const fsdp_device *device, void *memory);
    fsdp_status (*read)(void *host, const fsdp_device *device, const void *memory, size_t size,
                        fsdp_error *err);
    fsdp_status (*write)(void *memory, const fsdp_device *device, const void *host, size_t size,
                         fsdp_error *err);
};

fsdp_status fsdp_device_allocate(void **out, const fsdp_device *device, size_t size,
                                 fsdp_error *err);
void fsdp_device_release(const fsdp_device *device, void *memory);
fsdp_status fsdp_device_read(void *host, const fsdp_device *device, const void *memory, size_t size,
                             fsdp_error *err);
fsdp_status fsdp_device_write(void *memory, const fsdp_device *device, const void *host,
                              size_t size, fsdp_error *err);
fsdp_status fsdp_device_zero(void *memory, const fsdp_device *device, size_t size, fsdp_error *err);

/* Sets *same to whether the memory has these bytes. */
fsdp_status fsdp_device_compare(bool *same, const fsdp_device *device, const void *memory,
                                const void *host, size_t size, fsdp_error *err);

#endif
