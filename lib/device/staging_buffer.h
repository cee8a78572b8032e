/* Pinned memory that a background save copies into, in the device's staging queue. It only ever
 * grows, since pinning is slow. Start from {0}; without a device all of this does nothing. */
#ifndef FSDP_DEVICE_STAGING_BUFFER_H
#define FSDP_DEVICE_STAGING_BUFFER_H

#include "device/device.h"

typedef struct fsdp_staging_buffer {
    fsdp_device *device;
    char *data;
    size_t capacity, used;
    double timeout; /* that of the call which began the save */
    fsdp_event *filled;
    bool is_filling; /* `filled` stands for copies of the save in hand */
} fsdp_staging_buffer;

/* On the trainer's thread: empties the buffer, and orders its copies after the trainer's stream. */
fsdp_status fsdp_staging_buffer_begin(fsdp_staging_buffer *buffer, fsdp_device *device,
                                      fsdp_error *err);

/* Then, on any: make room for all, queue each copy and learn where it will be, and finish. */
fsdp_status fsdp_staging_buffer_reserve(fsdp_staging_buffer *buffer, size_t size, fsdp_error *err);
fsdp_status fsdp_staging_buffer_add(char **out, fsdp_staging_buffer *buffer, const void *memory,
                                    size_t size, fsdp_error *err);
fsdp_status fsdp_staging_buffer_finish(fsdp_staging_buffer *buffer, fsdp_error *err);

/* Once it is finished, the host or the trainer's stream can wait for the copies. */
fsdp_status fsdp_staging_buffer_await(const fsdp_staging_buffer *buffer, fsdp_error *err);
fsdp_status fsdp_staging_buffer_hold_stream(const fsdp_staging_buffer *buffer, fsdp_error *err);

void fsdp_staging_buffer_free(fsdp_staging_buffer *buffer);

#endif
