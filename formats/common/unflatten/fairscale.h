/* The shards of fairscale's FSDP: its local_state_dict() beside its local_metadata_dict(). */
#ifndef FSDP_FORMATS_COMMON_UNFLATTEN_FAIRSCALE_H
#define FSDP_FORMATS_COMMON_UNFLATTEN_FAIRSCALE_H

#include "formats/common/archive/distributed.h"
#include "tree/node.h"

/* Wherever one rank's tree has such a pair, puts the parameters, as sharded tensors, in the place
 * of the flat shards, and drops the metadata. If that leaves a dict with nothing else, they take
 * its place. `rank` is NULL for a file by itself. */
fsdp_status fsdp_fairscale_unflatten(fsdp_node **tree, fsdp_arena *arena, fsdp_job_facts *facts,
                                     const uint64_t *rank, fsdp_error *err);

#endif
