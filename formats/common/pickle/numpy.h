/* NumPy's scalars and arrays, from the calls that its pickles would make to rebuild them. Both
 * functions give false for anything else, and use `bytes` for what they decode. */
#ifndef FSDP_FORMATS_COMMON_PICKLE_NUMPY_H
#define FSDP_FORMATS_COMMON_PICKLE_NUMPY_H

#include "formats/common/pickle/match.h"
#include "formats/common/source/view.h"

/* What item() would give, if that is a bool, an int, a float, a string or bytes. */
bool fsdp_numpy_scalar(fsdp_py *out, fsdp_buf *bytes, const fsdp_py *py);

/* An array of one of our dtypes, as a view of `bytes`, which are little-endian. The view's entry
 * has only its size. */
bool fsdp_numpy_array(fsdp_view *out, fsdp_buf *bytes, const fsdp_py *py);

#endif
