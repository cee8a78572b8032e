#include "device/staging_buffer.h"

/* A failed save may have left copies queued, and then the memory is better lost than freed. */
static void release_memory(fsdp_staging_buffer *buffer)
{
    fsdp_device *device = buffer->device;

    if (buffer->data && fsdp_device_drain(device, device->staging, NULL) == FSDP_OK)
        device->ops->release(device, FSDP_STORAGE_PINNED, buffer->data);
    buffer->data = NULL;
    buffer->capacity = 0;
}

void fsdp_staging_buffer_free(fsdp_staging_buffer *buffer)
{
    release_memory(buffer);
    if (buffer->filled)
        buffer->device->ops->free_event(buffer->device, buffer->filled);
    fsdp_device_free(buffer->device);
    *buffer = (fsdp_staging_buffer){0};
}

fsdp_status fsdp_staging_buffer_begin(fsdp_staging_buffer *buffer, fsdp_device *device,
                                      fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    buffer->used = 0;
    buffer->is_filling = false;
    if (!device)
        return FSDP_OK;
    if (buffer->device != device) {
        fsdp_staging_buffer_free(buffer);
        buffer->device = fsdp_device_retain(device);
    }
    buffer->timeout = device->timeout;
    if (!buffer->filled)
        st = device->ops->new_event(&buffer->filled, device, err);
    return st == FSDP_OK ? fsdp_device_order(device, device->staging, device->stream, err) : st;
}

fsdp_status fsdp_staging_buffer_reserve(fsdp_staging_buffer *buffer, size_t size, fsdp_error *err)
{
    void *memory = NULL;
    fsdp_status st;

    if (size <= buffer->capacity)
        return FSDP_OK;
    release_memory(buffer);
    st = buffer->device->ops->allocate(&memory, buffer->device, FSDP_STORAGE_PINNED, size, err);
    if (st != FSDP_OK) {
        fsdp_error_prefix(err, "cannot pin a staging pool of %zu bytes; give it a smaller size",
                          size);
        return st;
    }
    buffer->data = memory;
    buffer->capacity = size;
    return FSDP_OK;
}

fsdp_status fsdp_staging_buffer_add(char **out, fsdp_staging_buffer *buffer, const void *memory,
                                    size_t size, fsdp_error *err)
{
    fsdp_device *device = buffer->device;

    *out = buffer->data + buffer->used;
    buffer->used += size;
    return device->ops->copy(device, device->staging,
                             &(fsdp_copy){FSDP_TO_HOST, *out, memory, size, 1}, err);
}

fsdp_status fsdp_staging_buffer_finish(fsdp_staging_buffer *buffer, fsdp_error *err)
{
    fsdp_device *device = buffer->device;
    fsdp_status st;

    if (buffer->used == 0)
        return FSDP_OK;
    st = device->ops->record(device, device->staging, buffer->filled, err);
    buffer->is_filling = st == FSDP_OK;
    return st;
}

fsdp_status fsdp_staging_buffer_await(const fsdp_staging_buffer *buffer, fsdp_error *err)
{
    return buffer->is_filling
               ? fsdp_device_await(buffer->device, buffer->filled, buffer->timeout, err)
               : FSDP_OK;
}

fsdp_status fsdp_staging_buffer_hold_stream(const fsdp_staging_buffer *buffer, fsdp_error *err)
{
    fsdp_device *device = buffer->device;

    if (!buffer->is_filling ||
        device->ops->hold(device, device->stream, buffer->filled, NULL) == FSDP_OK)
        return FSDP_OK;
    return fsdp_staging_buffer_await(buffer, err);
}
