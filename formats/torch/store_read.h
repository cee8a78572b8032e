/* The source functions that read pieces out of stores. */
#ifndef FSDP_TORCH_STORE_READ_H
#define FSDP_TORCH_STORE_READ_H

#include "core/source.h"

fsdp_status fsdp_stores_begin_tensor(void **reader, fsdp_source *source, const fsdp_tensor *tensor,
                                     fsdp_error *err);
fsdp_status fsdp_stores_read(fsdp_source *source, fsdp_request *request, fsdp_error *err);
uint64_t fsdp_stores_end_tensor(void *reader);

#endif
