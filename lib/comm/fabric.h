/* A fabric gathers from GPU to GPU, as NCCL does, instead of through the host. It works on a
 * buffer of its own, the window, which has a slot for each rank. It never touches the trainer's
 * memory or holds up a queue of the device's, so an operation that is stuck harms nothing else. */
#ifndef FSDP_COMM_FABRIC_H
#define FSDP_COMM_FABRIC_H

#include "device/device.h"

/* A slot's size is a multiple of this, and so of every element's size. */
#define FSDP_SLOT_UNIT ((size_t)16)

typedef struct fsdp_fabric fsdp_fabric;

/* The first member of a back end's own struct. */
struct fsdp_fabric {
    fsdp_device *device;
    size_t slot_size;

    /* Local. Gives the window, in the device's memory; it is allocated at its first use. */
    fsdp_status (*window)(char **out, fsdp_fabric *fabric, fsdp_error *err);

    /* Collective. Each rank r has put sizes[r] bytes at r * stride in the window, where the stride
     * is at most a slot. They reach the same place on all ranks, or on rank 0 alone. It follows
     * the device's side queue, and is complete on return. A failure is final. */
    fsdp_status (*gather)(fsdp_fabric *fabric, const size_t *sizes, size_t stride, bool everywhere,
                          double timeout, fsdp_error *err);

    void (*release)(fsdp_fabric *fabric);
};

#endif
