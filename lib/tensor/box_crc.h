/* The checksum of a whole tensor, from those of its boxes. */
#ifndef FSDP_TENSOR_BOX_CRC_H
#define FSDP_TENSOR_BOX_CRC_H

#include "tensor/box.h"
#include "util/crc.h"

/* What the row-major contents of `box` contribute to the CRC of the tensor `whole`. */
uint64_t fsdp_crc64_box(const fsdp_box *whole, const fsdp_box *box, size_t element_size,
                        const void *data);

#endif
