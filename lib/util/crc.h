/* CRC-64/XZ and zip's CRC-32, and putting them together from parts.
 *
 * Cut a message into runs. Its CRC is the XOR, in any order, of each run's own CRC shifted by the
 * number of bytes after that run. So threads and ranks checksum only the bytes that they move. */
#ifndef FSDP_UTIL_CRC_H
#define FSDP_UTIL_CRC_H

#include "util/bytes.h"

/* Continue `crc`, which is 0 at the start. */
uint64_t fsdp_crc64(uint64_t crc, const void *data, size_t size);
uint32_t fsdp_crc32(uint32_t crc, const void *data, size_t size);

uint64_t fsdp_crc64_shift(uint64_t crc, uint64_t bytes_after);
uint32_t fsdp_crc32_shift(uint32_t crc, uint64_t bytes_after);

/* The CRC of `size` bytes, from those of its blocks: all of `block_size` but the last. */
uint64_t fsdp_crc64_join(const uint64_t *crcs, size_t block_size, size_t size);

/* For many shifts by one distance: multiply by its factor. */
uint64_t fsdp_crc64_factor(uint64_t bytes);
uint64_t fsdp_crc64_multiply(uint64_t crc, uint64_t factor);

#endif
