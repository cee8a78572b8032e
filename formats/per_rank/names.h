/* What the name of one rank's file says. */
#ifndef FSDP_FORMATS_PER_RANK_NAMES_H
#define FSDP_FORMATS_PER_RANK_NAMES_H

#include "util/bytes.h"

#include <limits.h>

typedef struct fsdp_rank_name {
    char family[NAME_MAX + 1]; /* the name without its rank, world size and ending */
    bool has_number;
    bool says_rank; /* the number follows "rank" or "shard"; else it is just the last one */
    uint64_t rank;
    uint64_t world_size; /* or 0 */
} fsdp_rank_name;

fsdp_rank_name fsdp_parse_rank_name(const char *name);

/* Whether it ends as torch.save files usually do. */
bool fsdp_has_torch_ending(const char *name);

#endif
