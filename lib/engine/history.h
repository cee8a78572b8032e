/* What is known of the checkpoints in a directory, beyond what the public header shows. */
#ifndef FSDP_ENGINE_HISTORY_H
#define FSDP_ENGINE_HISTORY_H

#include "core/arena.h"
#include "core/format.h"

#include <fsdp/retention.h>

/* A marker is called <prefix><save id>.pruned while the data files of its save are removed. */
#define FSDP_PRUNED_ENDING ".pruned"

typedef struct fsdp_found {
    fsdp_saved saved;
    const fsdp_format *format;
    bool is_directory, is_link;
    bool is_pinned;      /* a link in the root leads to it */
    bool is_half_pruned; /* it has such a marker */
    int64_t number;      /* in its name, or -1 */
    struct stat info;
    struct stat commit; /* of its marker or its one file, from before that was read */
    fsdp_save_id id;    /* if it is native and complete */
} fsdp_found;

struct fsdp_history {
    fsdp_arena arena;
    fsdp_found *entries; /* oldest first */
    size_t count;
};

#endif
