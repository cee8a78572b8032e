#include "device/staging_buffer.h"

/* A failed save may have left copies queued, and then the memory is better lost than freed. */
static void release_memory(fsdp_staging_buffer *stash)
{
    fsdp_device *device = stash->device;

    if (stash->data && fsdp_device_drain(device, device->staging, NULL) == FSDP_OK)
        device->ops->release(device, FSDP_STORAGE_PINNED, stash->data);
    stash->data = NULL;
    stash->capacity = 0;
}

void fsdp_staging_buffer_free(fsdp_staging_buffer *stash)
{
    release_memory(stash);
    if (stash->filled)
        stash->device->ops->free_event(stash->device, stash->filled);
    fsdp_device_free(stash->device);
    *stash = (fsdp_staging_buffer){0};
}

fsdp_status fsdp_staging_buffer_begin(fsdp_staging_buffer *stash, fsdp_device *device,
                                      fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    stash->used = 0;
    stash->is_filling = false;
    if (!device)
        return FSDP_OK;
    if (stash->device != device) {
        fsdp_staging_buffer_free(stash);
        stash->device = fsdp_device_retain(device);
    }
    stash->patience = device->patience;
    if (!stash->filled)
        st = device->ops->new_event(&stash->filled, device, err);
    return st == FSDP_OK ? fsdp_device_order(device, device->staging, device->stream, err) : st;
}

fsdp_status fsdp_staging_buffer_reserve(fsdp_staging_buffer *stash, size_t size, fsdp_error *err)
{
    void *memory = NULL;
    fsdp_status st;

    if (size <= stash->capacity)
        return FSDP_OK;
    release_memory(stash);
    st = stash->device->ops->allocate(&memory, stash->device, FSDP_STORAGE_PINNED, size, err);
    if (st != FSDP_OK) {
        fsdp_error_prefix(err, "cannot pin a staging pool of %zu bytes; give it a smaller size",
                          size);
        return st;
    }
    stash->data = memory;
    stash->capacity = size;
    return FSDP_OK;
}

fsdp_status fsdp_staging_buffer_add(char **out, fsdp_staging_buffer *stash, const void *memory,
                                    size_t size, fsdp_error *err)
{
    fsdp_device *device = stash->device;

    *out = stash->data + stash->used;
    stash->used += size;
    return device->ops->copy(device, device->staging,
                             &(fsdp_copy){FSDP_TO_HOST, *out, memory, size, 1}, err);
}

fsdp_status fsdp_staging_buffer_finish(fsdp_staging_buffer *stash, fsdp_error *err)
{
    fsdp_device *device = stash->device;
    fsdp_status st;

    if (stash->used == 0)
        return FSDP_OK;
    st = device->ops->record(device, device->staging, stash->filled, err);
    stash->is_filling = st == FSDP_OK;
    return st;
}

fsdp_status fsdp_staging_buffer_await(const fsdp_staging_buffer *stash, fsdp_error *err)
{
    return stash->is_filling ? fsdp_device_await(stash->device, stash->filled, stash->patience, err)
                             : FSDP_OK;
}

fsdp_status fsdp_staging_buffer_hold_stream(const fsdp_staging_buffer *stash, fsdp_error *err)
{
    fsdp_device *device = stash->device;

    if (!stash->is_filling ||
        device->ops->hold(device, device->stream, stash->filled, NULL) == FSDP_OK)
        return FSDP_OK;
    return fsdp_staging_buffer_await(stash, err);
}
