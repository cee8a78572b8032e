#include "formats/formats.h"

#include <string.h>

const fsdp_format *const fsdp_formats[] = {
    &fsdp_hdf5_format,
    &fsdp_dcp_format,
    &fsdp_safetensors_format,
    NULL,
};

const char *fsdp_guess_foreign(const fsdp_glance *glance)
{
    if (!glance->is_directory)
        return glance->contents.size >= 4 && memcmp(glance->contents.data, "PK\3\4", 4) == 0
                   ? "a zip file, as torch.save writes, which this release cannot read"
                   : NULL;
    for (const char *name = NULL; (name = fsdp_next_name(&glance->contents, name));)
        if (fsdp_ends_with(name, ".pt") || fsdp_ends_with(name, ".pth"))
            return "torch.save files, which this release cannot read; if they are flat FSDP "
                   "shards, the names and shapes of their parameters are missing too";
    return NULL;
}
