/* The files that from_pretrained needs beside the weights: configs, the tokenizer, custom code. */
#ifndef FSDP_FORMATS_HF_ASSETS_H
#define FSDP_FORMATS_HF_ASSETS_H

#include "copy/format.h"

/* Start from {0}. */
typedef struct fsdp_hf_assets {
    fsdp_path directory;
    fsdp_buf names; /* each with its NUL */
} fsdp_hf_assets;

/* Looks where the target says, or else around its source, and reports what it found. */
fsdp_status fsdp_hf_find_assets(fsdp_hf_assets *assets, const fsdp_target *target, fsdp_error *err);

/* Creates `file` as a copy of one of them. After a cast, config.json gets the new dtype, since
 * from_pretrained casts the weights to the one it finds there. */
fsdp_status fsdp_hf_copy_asset(fsdp_files *files, size_t file, const fsdp_hf_assets *assets,
                               const char *name, const fsdp_target *target, fsdp_error *err);

void fsdp_hf_assets_free(fsdp_hf_assets *assets);

#endif
