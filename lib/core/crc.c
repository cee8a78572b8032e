#include "core/crc.h"

#include <isa-l/crc.h>
#include <isa-l/crc64.h>

/* Polynomials over GF(2) modulo the CRC's own, bit-reflected: the top bit is x^0. */
typedef struct {
    uint64_t modulus;
    uint64_t one;
} field;

static const field field64 = {UINT64_C(0xc96c5795d7870f42), UINT64_C(1) << 63};
static const field field32 = {UINT64_C(0xedb88320), UINT64_C(1) << 31};

static uint64_t multiply(const field *f, uint64_t a, uint64_t b)
{
    uint64_t product = 0;

    for (uint64_t bit = f->one; bit != 0; bit >>= 1) {
        product ^= b & -(uint64_t)((a & bit) != 0);
        b = (b >> 1) ^ (f->modulus & -(b & 1));
    }
    return product;
}

/* x^(8 * bytes): multiplying by it shifts a CRC over that many bytes. */
static uint64_t factor_for(const field *f, uint64_t bytes)
{
    uint64_t factor = f->one;

    for (uint64_t square = f->one >> 8; bytes != 0; bytes >>= 1) {
        if (bytes & 1)
            factor = multiply(f, factor, square);
        square = multiply(f, square, square);
    }
    return factor;
}

uint64_t fsdp_crc64(uint64_t crc, const void *data, size_t size)
{
    return size == 0 ? crc : crc64_ecma_refl(crc, data, size);
}

uint32_t fsdp_crc32(uint32_t crc, const void *data, size_t size)
{
    return size == 0 ? crc : crc32_gzip_refl(crc, data, size);
}

uint64_t fsdp_crc64_shift(uint64_t crc, uint64_t bytes_after)
{
    return multiply(&field64, crc, factor_for(&field64, bytes_after));
}

uint32_t fsdp_crc32_shift(uint32_t crc, uint64_t bytes_after)
{
    return (uint32_t)multiply(&field32, crc, factor_for(&field32, bytes_after));
}

uint64_t fsdp_crc64_join(const uint64_t *crcs, size_t block_size, size_t size)
{
    size_t whole = size / block_size, rest = size % block_size;
    uint64_t factor, crc = 0;

    if (size <= block_size)
        return size == 0 ? 0 : crcs[0];
    factor = factor_for(&field64, block_size);
    for (size_t i = 0; i < whole; i++)
        crc = multiply(&field64, crc, factor) ^ crcs[i];
    return rest == 0 ? crc : fsdp_crc64_shift(crc, rest) ^ crcs[whole];
}

typedef struct {
    const fsdp_box *box;
    size_t run_dim; /* the box is contiguous from this dimension on */
    size_t run_size;
    uint64_t factors[FSDP_MAX_DIMS]; /* for one step along each dimension before it */
    const char *data;
} box_walk;

/* Horner's rule along `dim`. The result stands at the end of the last run taken. */
static uint64_t walk_box(box_walk *walk, size_t dim)
{
    uint64_t crc = 0;

    if (dim == walk->run_dim) {
        walk->data += walk->run_size;
        return fsdp_crc64(0, walk->data - walk->run_size, walk->run_size);
    }
    for (uint64_t i = 0; i < walk->box->extent[dim]; i++)
        crc = multiply(&field64, crc, walk->factors[dim]) ^ walk_box(walk, dim + 1);
    return crc;
}

uint64_t fsdp_crc64_box(const fsdp_box *whole, const fsdp_box *box, size_t element_size,
                        const void *data)
{
    box_walk walk = {.box = box, .run_dim = box->ndim, .run_size = element_size, .data = data};
    uint64_t strides[FSDP_MAX_DIMS];

    if (fsdp_box_volume(box) == 0)
        return 0;
    while (walk.run_dim > 0) {
        walk.run_size *= box->extent[--walk.run_dim];
        if (box->extent[walk.run_dim] != whole->extent[walk.run_dim])
            break;
    }
    fsdp_box_strides(strides, whole, element_size);
    for (size_t dim = 0; dim < walk.run_dim; dim++)
        walk.factors[dim] = factor_for(&field64, strides[dim]);
    return fsdp_crc64_shift(walk_box(&walk, 0),
                            (fsdp_box_volume(whole) - fsdp_box_end(whole, box)) * element_size);
}
