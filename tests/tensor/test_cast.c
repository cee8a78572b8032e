/* tests/pytorch compares the casts that this CPU runs with torch's. Here the portable ones must
 * give the same bits as those, and both must agree with plain arithmetic. */
#include "support.h"
#include "tensor/cast.h"

#include <math.h>

#define PATTERNS ((size_t)1 << 16)
#define COUNT (3 * PATTERNS + 5) /* no multiple of any vector's length */

/* The widest is last. */
static const fsdp_dtype dtypes[] = {FSDP_FLOAT16,         FSDP_BFLOAT16,        FSDP_FLOAT32,
                                    FSDP_FLOAT8_E4M3FN,   FSDP_FLOAT8_E4M3FNUZ, FSDP_FLOAT8_E5M2,
                                    FSDP_FLOAT8_E5M2FNUZ, FSDP_FLOAT8_E8M0FNU,  FSDP_FLOAT64};

/* Every pattern of the top 16 bits, with zeros, ones and noise below. Unaligned, after one byte. */
static char *make_input(fsdp_dtype dtype)
{
    size_t size = fsdp_dtype_size(dtype);
    char *input = allocate(1 + COUNT * size);
    uint64_t seed = 1;

    for (uint64_t i = 0; i < COUNT; i++) {
        uint64_t low = i < PATTERNS ? 0 : i < 2 * PATTERNS ? UINT64_MAX : draw(&seed, UINT64_MAX);
        uint64_t bits = (i << 48 | low >> 16) >> (64 - 8 * size);

        memcpy(input + 1 + i * size, &bits, size);
    }
    return input;
}

START_TEST(portable_casts_give_the_same_bits)
{
    fsdp_dtype from = dtypes[_i];
    char *input = make_input(from), *fast = allocate(1 + COUNT * 8), *slow = allocate(COUNT * 8);

    for (const fsdp_dtype *to = dtypes; to < dtypes + COUNT_OF(dtypes); to++) {
        if (*to == from)
            continue;
        fsdp_cast(fast + 1, *to, input + 1, from, COUNT);
        fsdp_cast_portably(slow, *to, input + 1, from, COUNT);
        ck_assert_msg(memcmp(fast + 1, slow, COUNT * fsdp_dtype_size(*to)) == 0, "%s to %s",
                      fsdp_dtype_name(from), fsdp_dtype_name(*to));
    }
    free(input);
    free(fast);
    free(slow);
}
END_TEST

START_TEST(widening_keeps_every_value_and_narrowing_undoes_it)
{
    fsdp_dtype dtype = dtypes[_i];
    size_t size = fsdp_dtype_size(dtype), wrong = 0;
    char *input = make_input(dtype), *back = allocate(COUNT * size);
    double *expected = allocate(COUNT * sizeof(double)), *wide = allocate(COUNT * sizeof(double));

    fsdp_dtype_widen(expected, dtype, input + 1, COUNT);
    fsdp_cast_portably(wide, FSDP_FLOAT64, input + 1, dtype, COUNT);
    fsdp_cast_portably(back, dtype, wide, FSDP_FLOAT64, COUNT);
    for (size_t i = 0; i < COUNT; i++)
        if (isnan(expected[i]) ? !isnan(wide[i])
                               : wide[i] != expected[i] ||
                                     memcmp(back + i * size, input + 1 + i * size, size) != 0)
            wrong++;
    ck_assert_uint_eq(wrong, 0);
    free(input);
    free(back);
    free(expected);
    free(wide);
}
END_TEST

const test_entry tests[] = {
    {&portable_casts_give_the_same_bits, COUNT_OF(dtypes)},
    {&widening_keeps_every_value_and_narrowing_undoes_it, COUNT_OF(dtypes) - 1},
    {0}};
