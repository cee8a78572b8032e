/* A pickled tensor subclass that is made of inner tensors, such as a quantised weight. */
#ifndef FSDP_FORMATS_COMMON_ARCHIVE_SUBCLASS_H
#define FSDP_FORMATS_COMMON_ARCHIVE_SUBCLASS_H

#include "formats/common/pickle/match.h"

/* Sets *out to a dict of its class, shape, strides and dtype, under the keys of a native save's
 * record, and then its attributes; or to NULL, if `py` is anything else. */
fsdp_status fsdp_subclass_record(fsdp_py **out, fsdp_arena *arena, const fsdp_py *py,
                                 fsdp_error *err);

#endif
