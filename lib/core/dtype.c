#include "core/dtype.h"

#include <math.h>
#include <string.h>

static const struct {
    const char *name;
    size_t size;
} dtypes[FSDP_LAST_DTYPE + 1] = {
    [FSDP_BOOL] = {"bool", 1},
    [FSDP_UINT8] = {"uint8", 1},
    [FSDP_INT8] = {"int8", 1},
    [FSDP_UINT16] = {"uint16", 2},
    [FSDP_INT16] = {"int16", 2},
    [FSDP_UINT32] = {"uint32", 4},
    [FSDP_INT32] = {"int32", 4},
    [FSDP_UINT64] = {"uint64", 8},
    [FSDP_INT64] = {"int64", 8},
    [FSDP_FLOAT16] = {"float16", 2},
    [FSDP_BFLOAT16] = {"bfloat16", 2},
    [FSDP_FLOAT32] = {"float32", 4},
    [FSDP_FLOAT64] = {"float64", 8},
    [FSDP_COMPLEX32] = {"complex32", 4},
    [FSDP_COMPLEX64] = {"complex64", 8},
    [FSDP_COMPLEX128] = {"complex128", 16},
    [FSDP_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1},
    [FSDP_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1},
    [FSDP_FLOAT8_E5M2] = {"float8_e5m2", 1},
    [FSDP_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1},
    [FSDP_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1},
};

const char *fsdp_dtype_name(fsdp_dtype dtype)
{
    return (unsigned)dtype <= FSDP_LAST_DTYPE ? dtypes[dtype].name : NULL;
}

size_t fsdp_dtype_size(fsdp_dtype dtype)
{
    return (unsigned)dtype <= FSDP_LAST_DTYPE ? dtypes[dtype].size : 0;
}

fsdp_dtype fsdp_dtype_from_name(const char *name)
{
    for (unsigned dtype = FSDP_BOOL; name && dtype <= FSDP_LAST_DTYPE; dtype++)
        if (strcmp(name, dtypes[dtype].name) == 0)
            return (fsdp_dtype)dtype;
    return FSDP_DTYPE_INVALID;
}

bool fsdp_dtype_is_float(fsdp_dtype dtype)
{
    return dtype >= FSDP_FLOAT16 && dtype <= FSDP_FLOAT8_E8M0FNU;
}

bool fsdp_dtype_is_complex(fsdp_dtype dtype)
{
    return fsdp_dtype_part(dtype) != dtype;
}

fsdp_dtype fsdp_dtype_part(fsdp_dtype dtype)
{
    switch (dtype) {
    case FSDP_COMPLEX32:
        return FSDP_FLOAT16;
    case FSDP_COMPLEX64:
        return FSDP_FLOAT32;
    case FSDP_COMPLEX128:
        return FSDP_FLOAT64;
    default:
        return dtype;
    }
}

static double power_of_two(int exponent)
{
    uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double value;

    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A small float, leaving its NaN and infinity patterns to the caller. */
static double small_float(unsigned bits, int exponent_bits, int fraction_bits, int bias)
{
    unsigned fraction = bits & ((1U << fraction_bits) - 1);
    int exponent = (int)((bits >> fraction_bits) & ((1U << exponent_bits) - 1));
    double value = exponent == 0 ? fraction * 2 : fraction + (1U << fraction_bits);

    value *= power_of_two(exponent - bias - fraction_bits);
    return bits >> (exponent_bits + fraction_bits) ? -value : value;
}

static double from_half(unsigned bits)
{
    if ((bits & 0x7fff) > 0x7c00)
        return NAN;
    if ((bits & 0x7fff) == 0x7c00)
        return bits >> 15 ? -INFINITY : INFINITY;
    return small_float(bits, 5, 10, 15);
}

static double from_bfloat16(uint32_t bits)
{
    float value;

    bits <<= 16;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static double from_float8(fsdp_dtype dtype, unsigned bits)
{
    switch (dtype) {
    case FSDP_FLOAT8_E4M3FN:
        return (bits & 0x7f) == 0x7f ? NAN : small_float(bits, 4, 3, 7);
    case FSDP_FLOAT8_E4M3FNUZ:
        return bits == 0x80 ? NAN : small_float(bits, 4, 3, 8);
    case FSDP_FLOAT8_E5M2:
        return from_half(bits << 8);
    case FSDP_FLOAT8_E5M2FNUZ:
        return bits == 0x80 ? NAN : small_float(bits, 5, 2, 16);
    default:
        return bits == 0xff ? NAN : power_of_two((int)bits - 127);
    }
}

#define WIDEN(type, expression)                                  \
    for (size_t i = 0; i < count; i++) {                         \
        type x;                                                  \
        memcpy(&x, (const char *)data + i * sizeof x, sizeof x); \
        out[i] = (double)(expression);                           \
    }

void fsdp_dtype_widen(double *out, fsdp_dtype dtype, const void *data, size_t count)
{
    if (fsdp_dtype_is_complex(dtype))
        count *= 2;
    switch (fsdp_dtype_part(dtype)) {
    case FSDP_BOOL:
    case FSDP_UINT8:
        WIDEN(uint8_t, x)
        break;
    case FSDP_INT8:
        WIDEN(int8_t, x)
        break;
    case FSDP_UINT16:
        WIDEN(uint16_t, x)
        break;
    case FSDP_INT16:
        WIDEN(int16_t, x)
        break;
    case FSDP_UINT32:
        WIDEN(uint32_t, x)
        break;
    case FSDP_INT32:
        WIDEN(int32_t, x)
        break;
    case FSDP_UINT64:
        WIDEN(uint64_t, x)
        break;
    case FSDP_INT64:
        WIDEN(int64_t, x)
        break;
    case FSDP_FLOAT16:
        WIDEN(uint16_t, from_half(x))
        break;
    case FSDP_BFLOAT16:
        WIDEN(uint16_t, from_bfloat16(x))
        break;
    case FSDP_FLOAT32:
        WIDEN(float, x)
        break;
    case FSDP_FLOAT64:
        WIDEN(double, x)
        break;
    default:
        WIDEN(uint8_t, from_float8(dtype, x))
    }
}

static uint32_t bits_of(float value)
{
    uint32_t bits;

    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* These two round to nearest, and ties to even. */
static uint16_t to_bfloat16(float value)
{
    uint32_t bits = bits_of(value);

    return isnan(value) ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static uint16_t to_half(float value)
{
    uint32_t sign = bits_of(value) >> 16 & 0x8000, bits = bits_of(fabsf(value));

    if (isnan(value))
        return 0x7e00;
    if (fabsf(value) >= 65520.0F)
        return (uint16_t)(sign | 0x7c00);
    if (fabsf(value) < 0x1p-14F)
        return (uint16_t)(sign | (uint32_t)rintf(fabsf(value) * 0x1p24F));
    return (uint16_t)(sign | (((bits + 0xfff + (bits >> 13 & 1)) >> 13) - ((127 - 15) << 10)));
}

bool fsdp_dtype_can_scale(fsdp_dtype dtype)
{
    return dtype >= FSDP_FLOAT16 && dtype <= FSDP_FLOAT64;
}

#define REPLACE(type, expression)                          \
    for (size_t i = 0; i < count; i++) {                   \
        type x;                                            \
        memcpy(&x, (char *)data + i * sizeof x, sizeof x); \
        x = (expression);                                  \
        memcpy((char *)data + i * sizeof x, &x, sizeof x); \
    }

void fsdp_dtype_scale(void *data, fsdp_dtype dtype, size_t count, double factor)
{
    float single = (float)factor;
    double half = from_half(to_half(single)), brain = from_bfloat16(to_bfloat16(single));

    if (dtype == FSDP_FLOAT16) {
        REPLACE(uint16_t, to_half((float)(from_half(x) * half)))
    } else if (dtype == FSDP_BFLOAT16) {
        REPLACE(uint16_t, to_bfloat16((float)(from_bfloat16(x) * brain)))
    } else if (dtype == FSDP_FLOAT32) {
        REPLACE(float, single *x)
    } else {
        REPLACE(double, factor *x)
    }
}
