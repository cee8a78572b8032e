/* Writing a DCP directory: a data file __<rank>_0.<save id>.distcp for each shard, and .metadata,
 * whose arrival is the commit. */
#ifndef FSDP_FORMATS_DCP_WRITE_H
#define FSDP_FORMATS_DCP_WRITE_H

#include "copy/format.h"

/* A .metadata that another program wrote has no save id, and is FSDP_ERR_DAMAGED to it. */
extern const fsdp_scheme fsdp_dcp_scheme;

fsdp_status fsdp_dcp_check_output(fsdp_report *report, const char *path, bool overwrite,
                                  fsdp_error *err);
fsdp_status fsdp_dcp_create(fsdp_sink **out, const fsdp_target *target, fsdp_error *err);

#endif
