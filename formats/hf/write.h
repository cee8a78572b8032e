/* Writing a directory that from_pretrained opens: numbered safetensors files, their index, and the
 * model's config and tokenizer. */
#ifndef FSDP_FORMATS_HF_WRITE_H
#define FSDP_FORMATS_HF_WRITE_H

#include "formats/hf/output.h"

fsdp_status fsdp_hf_create(fsdp_sink **out, const fsdp_target *target, fsdp_error *err);

#endif
