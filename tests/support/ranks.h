/* Ranks as threads of one process, over the comm table's callbacks. */
#ifndef TESTS_RANKS_H
#define TESTS_RANKS_H

#include "support.h"

typedef void (*rank_fn)(fsdp_comm *comm, size_t rank, const void *context);

void run_ranks(size_t world_size, rank_fn body, const void *context);

#endif
