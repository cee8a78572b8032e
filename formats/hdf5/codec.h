/* Chunks as HDF5's shuffle filter followed by registered filter 32015 (zstd) would make them. */
#ifndef FSDP_FORMATS_HDF5_CODEC_H
#define FSDP_FORMATS_HDF5_CODEC_H

#include "util/bytes.h"

#include <zstd.h>

/* One thread's. Start from {0}. */
typedef struct fsdp_h5_codec {
    fsdp_buf packed;
    fsdp_buf planes;
    ZSTD_CCtx *compressor;
    ZSTD_DCtx *decompressor;
} fsdp_h5_codec;

/* Sets codec->packed to the chunk of `chunk_size` bytes that is `data` and then zeros. */
fsdp_status fsdp_h5_pack(fsdp_h5_codec *codec, fsdp_dtype dtype, const void *data, size_t size,
                         size_t chunk_size, fsdp_error *err);

/* Gets the first `size` bytes of the chunk in codec->packed. */
fsdp_status fsdp_h5_unpack(void *data, size_t size, fsdp_h5_codec *codec, fsdp_dtype dtype,
                           size_t chunk_size, fsdp_error *err);

/* No packed chunk is larger. */
size_t fsdp_h5_packed_bound(size_t chunk_size);

void fsdp_h5_codec_free(fsdp_h5_codec *codec);

#endif
