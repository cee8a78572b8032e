#define ZSTD_STATIC_LINKING_ONLY /* for the number of one parameter; no such function is called */
#include "formats/hdf5/codec.h"

#include "tensor/dtype.h"
#include "util/vector.h"

#include <string.h>

/* Planes smaller than this are not worth a Huffman table each. */
#define MIN_FLUSHED_PLANE 1024

/* With a constant width, the compiler turns these loops into vector shuffles. */
static inline void split(char *restrict planes, size_t plane_size, const char *restrict data,
                         size_t count, size_t width)
{
    for (size_t i = 0; i < count; i++)
        for (size_t b = 0; b < width; b++)
            planes[b * plane_size + i] = data[i * width + b];
}

static inline void join(char *restrict data, const char *restrict planes, size_t plane_size,
                        size_t count, size_t width)
{
    for (size_t i = 0; i < count; i++)
        for (size_t b = 0; b < width; b++)
            data[i * width + b] = planes[b * plane_size + i];
}

FSDP_FOR_EACH_CPU
static void shuffle(char *planes, size_t plane_size, const char *data, size_t count, size_t width)
{
    if (width == 1)
        memcpy(planes, data, count);
    else if (width == 2)
        split(planes, plane_size, data, count, 2);
    else if (width == 4)
        split(planes, plane_size, data, count, 4);
    else if (width == 8)
        split(planes, plane_size, data, count, 8);
    else
        split(planes, plane_size, data, count, width);
    for (size_t b = 0; b < width; b++)
        memset(planes + b * plane_size + count, 0, plane_size - count);
}

FSDP_FOR_EACH_CPU
static void unshuffle(char *data, const char *planes, size_t plane_size, size_t count, size_t width)
{
    if (width == 1)
        memcpy(data, planes, count);
    else if (width == 2)
        join(data, planes, plane_size, count, 2);
    else if (width == 4)
        join(data, planes, plane_size, count, 4);
    else if (width == 8)
        join(data, planes, plane_size, count, 8);
    else
        join(data, planes, plane_size, count, width);
}

size_t fsdp_h5_packed_bound(size_t chunk_size)
{
    return ZSTD_compressBound(chunk_size) + 1024;
}

/* Searching floats for matches costs time and finds none worth having, so they get entropy coding
 * alone. Integers often repeat, and get level 1. A parameter that this zstd refuses costs only
 * size or speed. */
static void configure(ZSTD_CCtx *context, fsdp_dtype dtype, size_t chunk_size)
{
    ZSTD_CCtx_reset(context, ZSTD_reset_session_and_parameters);
    ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, 1);
    if (fsdp_dtype_is_float(dtype)) {
        ZSTD_CCtx_setParameter(context, ZSTD_c_strategy, ZSTD_fast);
        ZSTD_CCtx_setParameter(context, ZSTD_c_targetLength, 4096);
        ZSTD_CCtx_setParameter(context, ZSTD_c_minMatch, 7);
        ZSTD_CCtx_setParameter(context, ZSTD_c_hashLog, 6);
        ZSTD_CCtx_setParameter(context, ZSTD_c_literalCompressionMode, 1 /* always */);
    }
    /* HDF5's filter needs the size in the frame's header. */
    ZSTD_CCtx_setPledgedSrcSize(context, chunk_size);
}

fsdp_status fsdp_h5_pack(fsdp_h5_codec *codec, fsdp_dtype dtype, const void *data, size_t size,
                         size_t chunk_size, fsdp_error *err)
{
    size_t width = fsdp_dtype_size(dtype), plane_size = chunk_size / width;
    size_t step = plane_size < MIN_FLUSHED_PLANE ? chunk_size : plane_size;
    ZSTD_outBuffer out = {.size = fsdp_h5_packed_bound(chunk_size)};
    char *planes = fsdp_buf_reuse(&codec->planes, chunk_size);

    out.dst = fsdp_buf_reuse(&codec->packed, out.size);
    if (!codec->compressor)
        codec->compressor = ZSTD_createCCtx();
    if (!planes || !out.dst || !codec->compressor)
        return fsdp_fail_memory(err);
    shuffle(planes, plane_size, data, size / width, width);
    configure(codec->compressor, dtype, chunk_size);

    /* A flush after each plane keeps its statistics apart from the next one's. */
    for (size_t at = 0; at < chunk_size; at += step) {
        ZSTD_inBuffer in = {.src = planes + at, .size = step};
        size_t left = ZSTD_compressStream2(codec->compressor, &out, &in,
                                           at + step < chunk_size ? ZSTD_e_flush : ZSTD_e_end);

        if (left != 0)
            return fsdp_fail(err, FSDP_ERR_MEMORY, "zstd cannot compress: %s",
                             ZSTD_isError(left) ? ZSTD_getErrorName(left) : "no room");
    }
    codec->packed.size = out.pos;
    return FSDP_OK;
}

fsdp_status fsdp_h5_unpack(void *data, size_t size, fsdp_h5_codec *codec, fsdp_dtype dtype,
                           size_t chunk_size, fsdp_error *err)
{
    char *planes = fsdp_buf_reuse(&codec->planes, chunk_size);
    size_t width = fsdp_dtype_size(dtype), got;

    if (!codec->decompressor)
        codec->decompressor = ZSTD_createDCtx();
    if (!planes || !codec->decompressor)
        return fsdp_fail_memory(err);
    got = ZSTD_decompressDCtx(codec->decompressor, planes, chunk_size, codec->packed.data,
                              codec->packed.size);
    if (ZSTD_isError(got))
        return fsdp_damaged(err, "a chunk does not decompress: %s", ZSTD_getErrorName(got));
    if (got != chunk_size)
        return fsdp_damaged(err, "a chunk decompresses to %zu bytes, not %zu", got, chunk_size);
    unshuffle(data, planes, chunk_size / width, size / width, width);
    return FSDP_OK;
}

void fsdp_h5_codec_free(fsdp_h5_codec *codec)
{
    fsdp_buf_free(&codec->packed);
    fsdp_buf_free(&codec->planes);
    ZSTD_freeCCtx(codec->compressor);
    ZSTD_freeDCtx(codec->decompressor);
}
