#include "formats/common/pickle/numpy.h"

#include "tensor/dtype.h"
#include "util/utf8.h"

#include <string.h>

typedef struct {
    char kind;        /* as dtype.kind */
    fsdp_dtype dtype; /* of an element; for a string, of a character */
    bool is_big_endian;
} element;

/* NumPy 2 renamed numpy.core to numpy._core. */
static bool calls(const fsdp_py *py, const char *submodule, const char *name)
{
    const char *module = fsdp_py_calls(py, NULL, name) ? py->call->callee->global.module : "";
    const char *dot = strrchr(module, '.');

    return (strncmp(module, "numpy.core.", strlen("numpy.core.")) == 0 ||
            strncmp(module, "numpy._core.", strlen("numpy._core.")) == 0) &&
           strcmp(dot + 1, submodule) == 0;
}

static bool equals(const char *text, const char *expected)
{
    return text && strcmp(text, expected) == 0;
}

/* dtype(code, ...) with the state (3, byte order, subarray, names, fields, ...). The version is 4
 * if it has metadata, which can give its bytes another meaning. */
static bool read_element(element *out, const fsdp_py *py)
{
    static const struct {
        const char *code;
        fsdp_dtype dtype;
    } numbers[] = {{"b1", FSDP_BOOL},      {"u1", FSDP_UINT8},      {"i1", FSDP_INT8},
                   {"u2", FSDP_UINT16},    {"i2", FSDP_INT16},      {"u4", FSDP_UINT32},
                   {"i4", FSDP_INT32},     {"u8", FSDP_UINT64},     {"i8", FSDP_INT64},
                   {"f2", FSDP_FLOAT16},   {"f4", FSDP_FLOAT32},    {"f8", FSDP_FLOAT64},
                   {"c8", FSDP_COMPLEX64}, {"c16", FSDP_COMPLEX128}};
    const fsdp_py *state = fsdp_py_calls(py, "numpy", "dtype") ? py->call->state : NULL;
    const char *code = fsdp_py_string(fsdp_py_arg(py, 0));
    const char *order = fsdp_py_string(fsdp_py_item(state, 1));
    uint64_t version = 0;

    if (!code || !order || !fsdp_py_size(&version, fsdp_py_item(state, 0)) || version != 3 ||
        !fsdp_py_is(fsdp_py_item(state, 2), FSDP_PY_NONE) ||
        !fsdp_py_is(fsdp_py_item(state, 3), FSDP_PY_NONE))
        return false;
    *out = (element){.kind = code[0], .is_big_endian = equals(order, ">")};
    if (out->kind == 'U' || out->kind == 'S')
        out->dtype = out->kind == 'U' ? FSDP_UINT32 : FSDP_UINT8;
    for (size_t i = 0; i < FSDP_COUNT_OF(numbers); i++)
        if (equals(code, numbers[i].code))
            out->dtype = numbers[i].dtype;
    return out->dtype != FSDP_DTYPE_INVALID;
}

/* Whole elements, made little-endian. Python 2 pickled them as a string. */
static bool read_data(fsdp_buf *out, const element *e, const fsdp_py *py)
{
    size_t width = fsdp_dtype_size(fsdp_dtype_part(e->dtype));

    out->size = 0;
    if (fsdp_py_is(py, FSDP_PY_BYTES) || fsdp_py_is(py, FSDP_PY_BYTEARRAY) || fsdp_py_string(py))
        fsdp_buf_add(out, py->text.data, py->text.size);
    else if (!fsdp_py_decode_bytes(out, py))
        return false;
    if (out->failed || out->size % fsdp_dtype_size(e->dtype) != 0)
        return false;
    for (size_t at = 0; e->is_big_endian && at < out->size; at += width) {
        uint64_t bits = 0;

        memcpy(&bits, out->data + at, width);
        bits = __builtin_bswap64(bits) >> (64 - 8 * width);
        memcpy(out->data + at, &bits, width);
    }
    return true;
}

/* In place, since no character grows. Surrogates pass, as they do in a pickle. */
static bool utf32_to_utf8(fsdp_buf *text)
{
    size_t size = 0;

    for (size_t at = 0; at < text->size; at += sizeof(uint32_t)) {
        uint32_t code;

        memcpy(&code, text->data + at, sizeof code);
        if (code > 0x10ffff)
            return false;
        size += fsdp_utf8_encode(text->data + size, code);
    }
    text->size = size;
    return true;
}

static bool read_number(fsdp_py *out, fsdp_buf *bytes, const element *e)
{
    size_t size = fsdp_dtype_size(e->dtype);
    uint64_t bits;

    if (bytes->size != size || e->kind == 'c')
        return false;
    if (e->kind == 'f') {
        *out = (fsdp_py){.type = FSDP_PY_FLOAT};
        fsdp_dtype_widen(&out->real, e->dtype, bytes->data, 1);
        return true;
    }
    bits = e->kind == 'i' && (bytes->data[size - 1] & 0x80) ? UINT64_MAX : 0;
    memcpy(&bits, bytes->data, size);
    if (e->kind == 'b') {
        *out = (fsdp_py){.type = FSDP_PY_BOOL, .integer = bits != 0};
    } else if (e->kind == 'i' || bits <= INT64_MAX) {
        *out = (fsdp_py){.type = FSDP_PY_INT, .integer = (int64_t)bits};
    } else {
        fsdp_buf_uint(bytes, 0, 1); /* the sign */
        *out = (fsdp_py){.type = FSDP_PY_LONG, .text = {bytes->data, bytes->size}};
    }
    return !bytes->failed;
}

/* scalar(dtype, data) */
bool fsdp_numpy_scalar(fsdp_py *out, fsdp_buf *bytes, const fsdp_py *py)
{
    element e;

    if (!calls(py, "multiarray", "scalar") || !read_element(&e, fsdp_py_arg(py, 0)) ||
        !read_data(bytes, &e, fsdp_py_arg(py, 1)))
        return false;
    if (e.kind != 'U' && e.kind != 'S')
        return read_number(out, bytes, &e);
    if (e.kind == 'U' && !utf32_to_utf8(bytes))
        return false;
    *out = (fsdp_py){.type = e.kind == 'U' ? FSDP_PY_STR : FSDP_PY_BYTES,
                     .text = {fsdp_buf_string(bytes), bytes->size}};
    return !bytes->failed;
}

/* Sets the strides, if `shape` accounts for the entry exactly. */
static bool lay_out(fsdp_view *view, const fsdp_py *shape, bool is_fortran)
{
    uint64_t size = fsdp_dtype_size(view->dtype);

    if (!fsdp_py_dims(view->shape, &view->ndim, shape))
        return false;
    for (size_t i = 0; i < view->ndim; i++) {
        size_t d = is_fortran ? i : view->ndim - 1 - i;

        view->strides[d] = size;
        if (__builtin_mul_overflow(size, view->shape[d], &size))
            return false;
    }
    return size == view->entry.size;
}

static bool transpose(fsdp_view *view, const fsdp_py *py_axes)
{
    const fsdp_view before = *view;
    bool seen[FSDP_MAX_DIMS] = {0};
    uint64_t axes[FSDP_MAX_DIMS];
    size_t count;

    if (!fsdp_py_dims(axes, &count, py_axes) || count != view->ndim)
        return false;
    for (size_t d = 0; d < count; d++) {
        if (axes[d] >= count || seen[axes[d]])
            return false;
        seen[axes[d]] = true;
        view->shape[d] = before.shape[axes[d]];
        view->strides[d] = before.strides[axes[d]];
    }
    return true;
}

static bool read_elements(fsdp_view *out, fsdp_buf *bytes, const fsdp_py *dtype,
                          const fsdp_py *data)
{
    element e;

    if (!read_element(&e, dtype) || e.kind == 'U' || e.kind == 'S' || !read_data(bytes, &e, data))
        return false;
    *out = (fsdp_view){.entry.size = bytes->size, .dtype = e.dtype};
    return true;
}

/* _reconstruct(class, ...) with the state (1, shape, dtype, is_fortran, data). A subclass other
 * than memmap is more than its elements. */
static bool read_reconstructed(fsdp_view *out, fsdp_buf *bytes, const fsdp_py *py)
{
    const char *type = fsdp_py_global(fsdp_py_arg(py, 0), "numpy");
    const fsdp_py *state = py->call->state, *is_fortran = fsdp_py_item(state, 3);

    return (equals(type, "ndarray") || equals(type, "memmap")) && fsdp_py_length(state) == 5 &&
           fsdp_py_is(is_fortran, FSDP_PY_BOOL) &&
           read_elements(out, bytes, fsdp_py_item(state, 2), fsdp_py_item(state, 4)) &&
           lay_out(out, fsdp_py_item(state, 1), is_fortran->integer);
}

/* Protocol 5: _frombuffer(data, dtype, shape, order[, axes]) */
static bool read_from_buffer(fsdp_view *out, fsdp_buf *bytes, const fsdp_py *py)
{
    const char *order = fsdp_py_string(fsdp_py_arg(py, 3));

    if (!read_elements(out, bytes, fsdp_py_arg(py, 1), fsdp_py_arg(py, 0)) ||
        !lay_out(out, fsdp_py_arg(py, 2), equals(order, "F")))
        return false;
    return equals(order, "K") ? transpose(out, fsdp_py_arg(py, 4))
                              : equals(order, "C") || equals(order, "F");
}

bool fsdp_numpy_array(fsdp_view *out, fsdp_buf *bytes, const fsdp_py *py)
{
    if (calls(py, "multiarray", "_reconstruct"))
        return read_reconstructed(out, bytes, py);
    return calls(py, "numeric", "_frombuffer") && read_from_buffer(out, bytes, py);
}
