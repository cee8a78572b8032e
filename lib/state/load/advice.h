/* The error of a load whose names do not match, with the selection that would make them. */
#ifndef FSDP_STATE_LOAD_ADVICE_H
#define FSDP_STATE_LOAD_ADVICE_H

#include "state/load/steps.h"

/* FSDP_ERR_MISMATCH, unless no name is missing or unexpected. Each name has its NUL. */
fsdp_status fsdp_explain_mismatch(const fsdp_loading *l, const fsdp_buf *unexpected,
                                  fsdp_error *err);

#endif
