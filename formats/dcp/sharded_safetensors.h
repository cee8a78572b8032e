/* What DCP's HuggingFaceStorageWriter leaves when every rank saves: safetensors files whose
 * metadata has each tensor's offset, and no index. */
#ifndef FSDP_FORMATS_DCP_SHARDED_SAFETENSORS_H
#define FSDP_FORMATS_DCP_SHARDED_SAFETENSORS_H

#include "copy/format.h"

#define FSDP_DCP_SAFETENSORS_GLOB "shard-[0-9]*-model-*-of-*.safetensors"

/* Appends a listing. */
fsdp_status fsdp_dcp_list_safetensors(fsdp_buf *out, const fsdp_probe *probe, fsdp_error *err);
fsdp_status fsdp_dcp_open_safetensors(fsdp_source *source, fsdp_cursor *listing, fsdp_error *err);

#endif
