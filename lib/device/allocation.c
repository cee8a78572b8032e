#include "device/allocation.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define HUGE_PAGE_SIZE (2 * FSDP_MIB)

/* Pinning takes many times as long as a copy, so released memory waits for a request of its size.
 * A state dict asks in the order in which the last one released, so the first is usually right. */
typedef struct fsdp_spare {
    struct fsdp_spare *next;
    void *data;
    size_t size;
} spare;

static void *take_spare(fsdp_device *device, size_t size)
{
    spare **at = &device->spares, *found;
    void *data;

    pthread_mutex_lock(&device->lock);
    while (*at && (*at)->size != size)
        at = &(*at)->next;
    found = *at;
    if (found)
        *at = found->next;
    if (!*at)
        device->spares_end = at;
    pthread_mutex_unlock(&device->lock);
    data = found ? found->data : NULL;
    free(found);
    return data;
}

static void keep_spare(const fsdp_allocation *stretch)
{
    fsdp_device *device = stretch->device;
    spare *kept = malloc(sizeof *kept);

    if (!kept) {
        if (fsdp_device_drain(device, device->side, NULL) == FSDP_OK)
            device->ops->release(device, FSDP_STORAGE_PINNED, stretch->data);
        return;
    }
    *kept = (spare){.data = stretch->data, .size = stretch->size};
    pthread_mutex_lock(&device->lock);
    *device->spares_end = kept;
    device->spares_end = &kept->next;
    pthread_mutex_unlock(&device->lock);
}

void fsdp_spares_free(fsdp_device *device, bool is_idle)
{
    for (spare *kept = device->spares, *next; kept; kept = next) {
        next = kept->next;
        if (is_idle)
            device->ops->release(device, FSDP_STORAGE_PINNED, kept->data);
        free(kept);
    }
}

void *fsdp_allocate_large(size_t size)
{
    char *data = malloc(size);
    size_t skipped = -(uintptr_t)data % HUGE_PAGE_SIZE;

    if (data && size >= skipped + HUGE_PAGE_SIZE)
        madvise(data + skipped, (size - skipped) / HUGE_PAGE_SIZE * HUGE_PAGE_SIZE, MADV_HUGEPAGE);
    return data;
}

fsdp_status fsdp_allocation_new(fsdp_allocation *stretch, fsdp_error *err)
{
    fsdp_device *device = stretch->device;

    if (!device) {
        stretch->data = fsdp_allocate_large(stretch->size);
        return stretch->data
                   ? FSDP_OK
                   : fsdp_fail(err, FSDP_ERR_MEMORY, "out of memory for %zu bytes", stretch->size);
    }
    stretch->data = stretch->is_pinned ? take_spare(device, stretch->size) : NULL;
    if (stretch->data)
        return FSDP_OK;
    return device->ops->allocate(&stretch->data, device,
                                 stretch->is_pinned ? FSDP_STORAGE_PINNED : FSDP_STORAGE_QUEUED,
                                 stretch->size, err);
}

void fsdp_allocation_free(const fsdp_allocation *stretch)
{
    if (!stretch->device)
        free(stretch->data);
    else if (stretch->is_pinned)
        keep_spare(stretch);
    else
        stretch->device->ops->release(stretch->device, FSDP_STORAGE_QUEUED, stretch->data);
}

fsdp_status fsdp_allocation_zero(const fsdp_allocation *stretch, fsdp_error *err)
{
    fsdp_device *device = stretch->device;

    if (device)
        return device->ops->zero(device, device->side, stretch->data, stretch->size, err);
    memset(stretch->data, 0, stretch->size);
    return FSDP_OK;
}
