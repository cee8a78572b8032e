/* Ranks as threads that talk through pipes. A rank that returns closes its ends, so that one which
 * gives up early costs the others no timeout. */
#ifndef TESTS_FAULTS_GROUP_H
#define TESTS_FAULTS_GROUP_H

#include "support.h"
#include "system.h"

#define MAX_RANKS 3

typedef struct {
    size_t ranks;
    fsdp_error of[MAX_RANKS];
} outcome;

typedef fsdp_status (*member_fn)(fsdp_comm *comm, const void *context, fsdp_error *err);

/* Rank r is actor r if the group is `hooked`. A single rank runs on the caller's thread with no
 * comm, and unless hooked as the actor that the caller is. */
outcome run_group(size_t ranks, bool hooked, member_fn body, const void *context);

size_t count_failures(const outcome *o);

/* The message of the first rank that failed, or "". */
const char *first_failure(const outcome *o);

#endif
