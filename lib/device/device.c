#include "device/device.h"

#include "core/bytes.h"

#include <stdlib.h>
#include <string.h>

#define STEP (16 * FSDP_KIB)

static fsdp_status host_allocate(void **out, const fsdp_device *device, size_t size,
                                 fsdp_error *err)
{
    *out = malloc(size);
    return *out ? FSDP_OK : fsdp_fail(err, FSDP_ERR_MEMORY, "out of memory for %zu bytes", size);
}

static void host_release(const fsdp_device *device, void *memory)
{
    free(memory);
}

/* A local state dict is the very memory that it is loaded back into. */
static fsdp_status host_copy(void *to, const fsdp_device *device, const void *from, size_t size,
                             fsdp_error *err)
{
    memmove(to, from, size);
    return FSDP_OK;
}

static const fsdp_device *or_host(const fsdp_device *device)
{
    static const fsdp_device host = {host_allocate, host_release, host_copy, host_copy};

    return device ? device : &host;
}

fsdp_status fsdp_device_allocate(void **out, const fsdp_device *device, size_t size,
                                 fsdp_error *err)
{
    return or_host(device)->allocate(out, device, size, err);
}

void fsdp_device_release(const fsdp_device *device, void *memory)
{
    or_host(device)->release(device, memory);
}

fsdp_status fsdp_device_read(void *host, const fsdp_device *device, const void *memory, size_t size,
                             fsdp_error *err)
{
    return or_host(device)->read(host, device, memory, size, err);
}

fsdp_status fsdp_device_write(void *memory, const fsdp_device *device, const void *host,
                              size_t size, fsdp_error *err)
{
    return or_host(device)->write(memory, device, host, size, err);
}

fsdp_status fsdp_device_zero(void *memory, const fsdp_device *device, size_t size, fsdp_error *err)
{
    static const char zeros[FSDP_KIB];
    fsdp_status st = FSDP_OK;

    for (size_t at = 0; st == FSDP_OK && at < size; at += sizeof zeros)
        st = fsdp_device_write((char *)memory + at, device, zeros,
                               fsdp_min(sizeof zeros, size - at), err);
    return st;
}

fsdp_status fsdp_device_compare(bool *same, const fsdp_device *device, const void *memory,
                                const void *host, size_t size, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;
    char part[STEP];

    *same = true;
    for (size_t at = 0; st == FSDP_OK && *same && at < size; at += STEP) {
        size_t count = fsdp_min(STEP, size - at);

        st = fsdp_device_read(part, device, (const char *)memory + at, count, err);
        *same = st == FSDP_OK && memcmp(part, (const char *)host + at, count) == 0;
    }
    return st;
}
