/* The parts that PyTorch's wrappers add to a parameter's name. */
#ifndef FSDP_CORE_NAMES_H
#define FSDP_CORE_NAMES_H

#include "core/bytes.h"

/* Appends the dotted parts of `name` that are not a wrapper's, each after a dot unless `out` is
 * empty. Only whole parts are dropped, and never "module", which a real submodule may be called. */
void fsdp_append_clean_name(fsdp_buf *out, const char *name);

#endif
