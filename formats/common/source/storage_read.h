/* Reading pieces out of storages, and checking their CRCs: begin(), read() and end() of the source
 * in storages.h. */
#ifndef FSDP_FORMATS_COMMON_SOURCE_STORAGE_READ_H
#define FSDP_FORMATS_COMMON_SOURCE_STORAGE_READ_H

#include "copy/source.h"

fsdp_status fsdp_storages_begin_tensor(void **reader, fsdp_source *source,
                                       const fsdp_tensor *tensor, fsdp_error *err);
fsdp_status fsdp_storages_read(fsdp_source *source, fsdp_request *request, fsdp_error *err);
uint64_t fsdp_storages_end_tensor(void *reader);

#endif
