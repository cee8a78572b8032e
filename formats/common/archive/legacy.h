/* What torch.save wrote before it wrote zips: five pickles, then the storages end to end. */
#ifndef FSDP_FORMATS_COMMON_ARCHIVE_LEGACY_H
#define FSDP_FORMATS_COMMON_ARCHIVE_LEGACY_H

#include "formats/common/archive/archive.h"

/* From a file's first bytes. */
bool fsdp_legacy_resembles(const void *start, size_t size);

/* Like fsdp_archive_open(). The storages become entries of the archive's zip. */
fsdp_status fsdp_legacy_open(fsdp_archive *archive, fsdp_range *range, fsdp_error *err);

#endif
