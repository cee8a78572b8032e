/* The steps of a collective save, for fsdp_save() to take in a row and a saver to spread out.
 *
 *   fsdp_saving_begin()          collective: agree, plan, collect the values, begin the commit
 *   fsdp_saving_compare()        collective: compare the replicas, and plan for those that differ
 *   fsdp_saving_start_heartbeat()          local: keep in touch with the other ranks while writing
 *   fsdp_saving_open()           local: create this rank's shard
 *   fsdp_saving_write()          local: write some of the sink's items
 *   fsdp_saving_close()          local: make the shard durable
 *   fsdp_saving_commit()         collective: hear how each rank fared, and commit
 *   fsdp_saving_end()            local, in any case
 *
 * A full save has fsdp_saving_stream() in place of open, write and close. Errors are in the group.
 * Only rank 0 ever deletes: a rank that has lost touch cannot know that the commit failed. */
#ifndef FSDP_STATE_SAVE_STEPS_H
#define FSDP_STATE_SAVE_STEPS_H

#include "checkpoint/commit.h"
#include "comm/heartbeat.h"
#include "state/plan/replicas.h"

typedef struct fsdp_saving {
    fsdp_group group;
    fsdp_plan *plan; /* the caller's, or `revised` */
    fsdp_plan revised;
    bool is_compared;
    fsdp_device *device; /* the state's; a saver's pool keeps it */
    fsdp_arena arena;
    const char *name; /* the path as it was given */
    const char *path;
    fsdp_save_options options;
    fsdp_resources resources;
    const fsdp_format *format;
    fsdp_report report;
    fsdp_replicas replicas;
    fsdp_heartbeat heartbeat;

    fsdp_target target;
    fsdp_sink *sink;
    fsdp_buf receipt;

    /* Rank 0's. */
    fsdp_commit commit;
    uint64_t *crcs;
    fsdp_buf receipts;
} fsdp_saving;

/* `s` must then stay where it is. Afterwards it needs the state's memory but not the state. */
fsdp_status fsdp_saving_begin(fsdp_saving *s, fsdp_plan *plan, fsdp_comm *comm, const char *path,
                              const fsdp_state *state, const fsdp_save_options *options,
                              bool in_background);

/* Given this rank's status so far. A failure may be its own, which the commit tells the others. */
fsdp_status fsdp_saving_compare(fsdp_saving *s, fsdp_status mine);

/* If `writer_ticks`, the thread that writes may use the comm. */
void fsdp_saving_start_heartbeat(fsdp_saving *s, bool writer_ticks);
fsdp_status fsdp_saving_open(fsdp_saving *s);
fsdp_status fsdp_saving_write(fsdp_saving *s, size_t first_item, size_t item_count);
fsdp_status fsdp_saving_close(fsdp_saving *s);
fsdp_status fsdp_saving_stream(fsdp_saving *s, fsdp_status mine);
fsdp_status fsdp_saving_commit(fsdp_saving *s, fsdp_status mine);
fsdp_status fsdp_saving_end(fsdp_report **out, fsdp_saving *s, fsdp_status st, fsdp_error *err);

#endif
