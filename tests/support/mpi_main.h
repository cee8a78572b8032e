/* For tests that run on every process of an MPI job, sharing one scratch directory. */
#ifndef TESTS_MPI_MAIN_H
#define TESTS_MPI_MAIN_H

#include "support.h"

#include <fsdp/mpi.h>

extern fsdp_comm *world;
extern size_t world_rank, world_size;

#endif
