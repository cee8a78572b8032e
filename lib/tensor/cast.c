/* The loops have no branches, so the compiler vectorises them: once for any CPU and, on x86, once
 * more for AVX2. */
#include "tensor/cast.h"

#include "util/bytes.h"

#include <float.h>
#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

/* Inlining gives each loop its constants, and the instructions of the function that it lands in. */
#define KERNEL static inline __attribute__((always_inline))

/* Elements that go through float32 at a time, which stay in the first-level cache. */
#define BATCH 2048

#define FRACTION_BITS 23
#define BIAS 127U
#define MAGNITUDE 0x7fffffffU
#define INFINITE 0x7f800000U
#define QUIET_NAN 0x7fc00000U

/* A float with a sign, subnormals, and a smaller range than float32's. */
typedef struct {
    unsigned bits, fraction_bits, bias;
    uint32_t largest;  /* the code of the largest finite value */
    uint32_t overflow; /* what anything beyond that becomes */
    uint32_t nan;      /* if this is the sign bit alone, there is no negative zero */
    bool has_infinity;
} small_float;

static const small_float half = {16, 10, 15, 0x7bff, 0x7c00, 0x7e00, true};
static const small_float e5m2 = {8, 2, 15, 0x7b, 0x7c, 0x7f, true};
static const small_float e4m3fn = {8, 3, 7, 0x7e, 0x7e, 0x7f, false};
static const small_float e5m2fnuz = {8, 2, 16, 0x7f, 0x80, 0x80, false};
static const small_float e4m3fnuz = {8, 3, 8, 0x7f, 0x80, 0x80, false};

KERNEL uint32_t bits_of(float value)
{
    uint32_t bits;

    memcpy(&bits, &value, sizeof bits);
    return bits;
}

KERNEL float float_of(uint32_t bits)
{
    float value;

    memcpy(&value, &bits, sizeof value);
    return value;
}

KERNEL uint32_t pick(bool condition, uint32_t yes, uint32_t no)
{
    uint32_t mask = -(uint32_t)condition;

    return (yes & mask) | (no & ~mask);
}

/* For numbers under 2^31: before AVX-512, vectors have only signed comparisons. */
KERNEL bool above(uint32_t a, uint32_t b)
{
    return (int32_t)a > (int32_t)b;
}

/* Drops low bits, rounding to nearest and ties to even. */
KERNEL uint32_t round_off(uint32_t bits, unsigned dropped)
{
    return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

KERNEL uint32_t encode(uint32_t bits, small_float f)
{
    unsigned dropped = FRACTION_BITS - f.fraction_bits;
    uint32_t sign_bit = 1U << (f.bits - 1), magnitude = bits & MAGNITUDE;
    uint32_t least_normal = (BIAS + 1 - f.bias) << FRACTION_BITS;
    /* The last place of this number is the least subnormal, so adding it does the rounding. */
    uint32_t anchor = least_normal + (dropped << FRACTION_BITS);
    uint32_t subnormal = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
    uint32_t normal = round_off(magnitude - ((BIAS - f.bias) << FRACTION_BITS), dropped);
    uint32_t code = pick(above(least_normal, magnitude), subnormal, normal);

    code = pick(above(code, f.largest), f.overflow, code);
    code = pick(above(magnitude, INFINITE), f.nan, code);
    return code | pick(f.nan == sign_bit && code == 0, 0, bits >> (32 - f.bits) & sign_bit);
}

KERNEL uint32_t decode(uint32_t code, small_float f)
{
    uint32_t sign_bit = 1U << (f.bits - 1), magnitude = code & (sign_bit - 1);
    float least = float_of((BIAS + 1 - f.bias - f.fraction_bits) << FRACTION_BITS);
    uint32_t subnormal = bits_of((float)(int32_t)magnitude * least);
    uint32_t normal =
        (magnitude << (FRACTION_BITS - f.fraction_bits)) + ((BIAS - f.bias) << FRACTION_BITS);
    uint32_t bits = pick(above(1U << f.fraction_bits, magnitude), subnormal, normal);

    bits = pick(f.nan == sign_bit ? code == f.nan : above(magnitude, f.largest), QUIET_NAN, bits);
    bits = pick(f.has_infinity && magnitude == f.overflow, INFINITE, bits);
    return bits | (code & sign_bit) << (32 - f.bits);
}

KERNEL uint32_t encode_bfloat16(uint32_t bits)
{
    return pick(above(bits & MAGNITUDE, INFINITE), QUIET_NAN >> 16, round_off(bits, 16));
}

/* e8m0 is an exponent alone: 2^-127 to 2^127, and NaN. A tie rounds up, except below 2^-126. */
KERNEL uint32_t encode_e8m0(uint32_t bits)
{
    uint32_t magnitude = bits & MAGNITUDE, halfway = 1U << (FRACTION_BITS - 1);

    return pick(above(INFINITE, magnitude),
                (magnitude + halfway - (magnitude == halfway)) >> FRACTION_BITS, 0xff);
}

KERNEL uint32_t decode_e8m0(uint32_t code)
{
    return code << FRACTION_BITS | pick((code == 0) | (code == 0xff), 1U << (FRACTION_BITS - 1), 0);
}

#define EACH(to_type, from_type, expression)       \
    for (size_t i = 0; i < count; i++) {           \
        from_type x;                               \
        to_type y;                                 \
        memcpy(&x, data + i * sizeof x, sizeof x); \
        y = (to_type)(expression);                 \
        memcpy(out + i * sizeof y, &y, sizeof y);  \
    }

KERNEL void to_float32(char *restrict out, const char *restrict data, fsdp_dtype from, size_t count)
{
    switch (from) {
    case FSDP_FLOAT64:
        EACH(float, double, x)
        break;
    case FSDP_BFLOAT16:
        EACH(uint32_t, uint16_t, (uint32_t)x << 16)
        break;
    case FSDP_FLOAT16:
        EACH(uint32_t, uint16_t, decode(x, half))
        break;
    case FSDP_FLOAT8_E5M2:
        EACH(uint32_t, uint8_t, decode(x, e5m2))
        break;
    case FSDP_FLOAT8_E4M3FN:
        EACH(uint32_t, uint8_t, decode(x, e4m3fn))
        break;
    case FSDP_FLOAT8_E5M2FNUZ:
        EACH(uint32_t, uint8_t, decode(x, e5m2fnuz))
        break;
    case FSDP_FLOAT8_E4M3FNUZ:
        EACH(uint32_t, uint8_t, decode(x, e4m3fnuz))
        break;
    default:
        EACH(uint32_t, uint8_t, decode_e8m0(x))
    }
}

KERNEL void from_float32(char *restrict out, const char *restrict data, fsdp_dtype to, size_t count)
{
    switch (to) {
    case FSDP_FLOAT64:
        EACH(double, float, x)
        break;
    case FSDP_BFLOAT16:
        EACH(uint16_t, uint32_t, encode_bfloat16(x))
        break;
    case FSDP_FLOAT16:
        EACH(uint16_t, uint32_t, encode(x, half))
        break;
    case FSDP_FLOAT8_E5M2:
        EACH(uint8_t, uint32_t, encode(x, e5m2))
        break;
    case FSDP_FLOAT8_E4M3FN:
        EACH(uint8_t, uint32_t, encode(x, e4m3fn))
        break;
    case FSDP_FLOAT8_E5M2FNUZ:
        EACH(uint8_t, uint32_t, encode(x, e5m2fnuz))
        break;
    case FSDP_FLOAT8_E4M3FNUZ:
        EACH(uint8_t, uint32_t, encode(x, e4m3fnuz))
        break;
    default:
        EACH(uint8_t, uint32_t, encode_e8m0(x))
    }
}

/* A cast to or from float32; `other` is the dtype at the other end. */
typedef void (*step)(char *out, const char *data, fsdp_dtype other, size_t count);

static void run(char *out, fsdp_dtype to, const char *data, fsdp_dtype from, size_t count,
                step widen, step narrow)
{
    _Alignas(64) char singles[BATCH * sizeof(float)];

    if (from == FSDP_FLOAT32) {
        narrow(out, data, to, count);
    } else if (to == FSDP_FLOAT32) {
        widen(out, data, from, count);
    } else {
        for (size_t at = 0; at < count; at += BATCH) {
            size_t some = fsdp_min(BATCH, count - at);

            widen(singles, data + at * fsdp_dtype_size(from), from, some);
            narrow(out + at * fsdp_dtype_size(to), singles, to, some);
        }
    }
}

static void widen_portably(char *out, const char *data, fsdp_dtype from, size_t count)
{
    to_float32(out, data, from, count);
}

static void narrow_portably(char *out, const char *data, fsdp_dtype to, size_t count)
{
    from_float32(out, data, to, count);
}

void fsdp_cast_portably(void *out, fsdp_dtype to, const void *data, fsdp_dtype from, size_t count)
{
    run(out, to, data, from, count, widen_portably, narrow_portably);
}

#ifdef __x86_64__
/* Every CPU with AVX2 has F16C, the instructions for float16. */
#define WITH_AVX2 __attribute__((target("avx2,f16c")))
#define LANES 8

/* Drops payloads as the portable loops do, so that a fingerprint does not depend on the CPU. */
WITH_AVX2 KERNEL __m256 plain_nans(__m256 singles)
{
    __m256 nans = _mm256_cmp_ps(singles, singles, _CMP_UNORD_Q);
    __m256 payloads = _mm256_and_ps(nans, _mm256_set1_ps(float_of(MAGNITUDE)));

    return _mm256_or_ps(_mm256_andnot_ps(payloads, singles),
                        _mm256_and_ps(nans, _mm256_set1_ps(float_of(QUIET_NAN))));
}

WITH_AVX2 static void widen_avx2(char *out, const char *data, fsdp_dtype from, size_t count)
{
    for (; from == FSDP_FLOAT16 && count >= LANES; count -= LANES) {
        __m256 singles = _mm256_cvtph_ps(_mm_loadu_si128((const void *)data));

        _mm256_storeu_ps((void *)out, plain_nans(singles));
        data += sizeof(__m128i);
        out += sizeof(__m256);
    }
    to_float32(out, data, from, count);
}

WITH_AVX2 static void narrow_avx2(char *out, const char *data, fsdp_dtype to, size_t count)
{
    for (; to == FSDP_FLOAT16 && count >= LANES; count -= LANES) {
        __m256 singles = plain_nans(_mm256_loadu_ps((const void *)data));

        _mm_storeu_si128((void *)out, _mm256_cvtps_ph(singles, _MM_FROUND_TO_NEAREST_INT));
        data += sizeof(__m256);
        out += sizeof(__m128i);
    }
    from_float32(out, data, to, count);
}
#endif

void fsdp_cast(void *out, fsdp_dtype to, const void *data, fsdp_dtype from, size_t count)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        run(out, to, data, from, count, widen_avx2, narrow_avx2);
        return;
    }
#endif
    fsdp_cast_portably(out, to, data, from, count);
}

static uint32_t limit_of_small(small_float f)
{
    /* Halfway to the next code, where a tie goes to the even one. */
    return decode(f.largest, f) + (1U << (FRACTION_BITS - f.fraction_bits - 1)) + !(f.largest & 1);
}

/* The bits of the least float32 that is too large for the dtype. */
static uint32_t limit_of(fsdp_dtype dtype)
{
    switch (dtype) {
    case FSDP_BFLOAT16:
        return INFINITE - (1U << 15);
    case FSDP_FLOAT16:
        return limit_of_small(half);
    case FSDP_FLOAT8_E5M2:
        return limit_of_small(e5m2);
    case FSDP_FLOAT8_E4M3FN:
        return limit_of_small(e4m3fn);
    case FSDP_FLOAT8_E5M2FNUZ:
        return limit_of_small(e5m2fnuz);
    case FSDP_FLOAT8_E4M3FNUZ:
        return limit_of_small(e4m3fnuz);
    case FSDP_FLOAT8_E8M0FNU:
        return INFINITE - (1U << (FRACTION_BITS - 1));
    default:
        return INFINITE;
    }
}

static bool singles_fit(const char *data, size_t count, uint32_t limit)
{
    uint32_t too_large = 0;

    for (size_t i = 0; i < count; i++) {
        uint32_t bits;

        memcpy(&bits, data + i * sizeof bits, sizeof bits);
        too_large |= above(bits & MAGNITUDE, limit - 1) & above(INFINITE, bits & MAGNITUDE);
    }
    return !too_large;
}

static bool doubles_fit(const char *data, size_t count, uint32_t limit)
{
    uint32_t too_large = 0;

    for (size_t i = 0; i < count; i++) {
        double value;

        memcpy(&value, data + i * sizeof value, sizeof value);
        too_large |= (fabs(value) <= DBL_MAX) & (fabsf((float)value) >= float_of(limit));
    }
    return !too_large;
}

bool fsdp_cast_fits(fsdp_dtype to, const void *data, fsdp_dtype from, size_t count)
{
    _Alignas(64) char singles[BATCH * sizeof(float)];
    uint32_t limit = limit_of(to);
    bool fits = true;

    if (from == FSDP_FLOAT64)
        return doubles_fit(data, count, limit);
    if (limit >= limit_of(from))
        return true;
    if (from == FSDP_FLOAT32)
        return singles_fit(data, count, limit);
    for (size_t at = 0; fits && at < count; at += BATCH) {
        size_t some = fsdp_min(BATCH, count - at);

        fsdp_cast(singles, FSDP_FLOAT32, (const char *)data + at * fsdp_dtype_size(from), from,
                  some);
        fits = singles_fit(singles, some, limit);
    }
    return fits;
}

bool fsdp_dtype_can_cast(fsdp_dtype dtype)
{
    return fsdp_dtype_is_float(dtype) && !fsdp_dtype_is_complex(dtype);
}
