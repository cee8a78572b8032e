/* Picking things out of an unpickled graph. Every function takes NULL, and gives NULL or false
 * for what has another form, so lookups can be chained and checked once. */
#ifndef FSDP_FORMATS_COMMON_PICKLE_MATCH_H
#define FSDP_FORMATS_COMMON_PICKLE_MATCH_H

#include "formats/common/pickle/pickle.h"

bool fsdp_py_is(const fsdp_py *py, fsdp_py_type type);
const char *fsdp_py_string(const fsdp_py *py);

/* The name of a global from `module`. */
const char *fsdp_py_global(const fsdp_py *py, const char *module);

/* Whether it is the result of calling module.name. A NULL module is any: classes move. */
bool fsdp_py_calls(const fsdp_py *py, const char *module, const char *name);
fsdp_py *fsdp_py_arg(const fsdp_py *call, size_t index);

/* Of a tuple or list. */
size_t fsdp_py_length(const fsdp_py *sequence);
fsdp_py *fsdp_py_item(const fsdp_py *sequence, size_t index);

/* A dict itself, or the items of an OrderedDict, defaultdict or Counter. */
const fsdp_py *fsdp_py_as_dict(const fsdp_py *py);

/* These two search; they are for small dicts, and look at the first 256 keys alone. */
fsdp_py *fsdp_py_get(const fsdp_py *dict, const char *key);
fsdp_py *fsdp_py_attribute(const fsdp_py *object, const char *name);

/* An int from 0 up; and a tuple, list or torch.Size of at most FSDP_MAX_DIMS of those. */
bool fsdp_py_size(uint64_t *out, const fsdp_py *py);
bool fsdp_py_dims(uint64_t *out, size_t *ndim, const fsdp_py *py);

/* Protocol 2 spells bytes as _codecs.encode(text, 'latin1'), or as bytes() if there are none. */
bool fsdp_py_decode_bytes(fsdp_buf *out, const fsdp_py *py);

#endif
