/* Loading a state dict: a load whose checkpoint is the memory of all ranks. */
#include "state/gather/exchange.h"
#include "state/load/steps.h"
#include "state/plan/replicas.h"

#include <fsdp/dict.h>

static fsdp_status snapshot_dict(fsdp_catalog *out, const fsdp_state *dict, fsdp_group *group)
{
    fsdp_error *err = &group->err;
    fsdp_status st;

    if (dict)
        return fsdp_snapshot(out, dict, false, group);
    st = fsdp_node_made(&out->root, fsdp_node_new(&out->arena, FSDP_NODE_DICT), err);
    return st == FSDP_OK ? fsdp_catalog_index(out, err) : st;
}

static fsdp_status load(fsdp_loading *l, const fsdp_catalog *given, bool is_local)
{
    fsdp_group *group = &l->group;
    fsdp_plan plan = {0};
    /* A rank that has no dict must hear from the others how to view its state. */
    fsdp_status st = fsdp_agree_any(&is_local, group);

    l->stored = &plan.source.catalog;
    if (st == FSDP_OK)
        st = fsdp_plan_update(&plan, group, given);
    if (st == FSDP_OK)
        st = fsdp_all_gather_values(&plan, group, given);
    if (st == FSDP_OK)
        st = fsdp_loading_match(l, fsdp_snapshot(&l->own, l->state, is_local, group));
    if (st == FSDP_OK)
        st = fsdp_exchange(group, FSDP_OK, &plan, &l->reads, false);
    if (st == FSDP_OK)
        st = fsdp_exchange(group, FSDP_OK, &plan, &l->tied_duplicates, true);
    if (st == FSDP_OK)
        st = fsdp_loading_finish(l);
    l->stored = NULL;
    fsdp_plan_free(&plan);
    return st;
}

fsdp_status fsdp_load_dict(fsdp_report **out, fsdp_comm *comm, const fsdp_state *dict,
                           fsdp_state *state, const fsdp_load_options *options, fsdp_error *err)
{
    fsdp_catalog given = {0};
    fsdp_loading l;
    fsdp_status st = fsdp_loading_begin(&l, comm, 0, state, options);

    if (st == FSDP_OK && l.options.selection)
        st =
            fsdp_fail(&l.group.err, FSDP_ERR_ARGUMENT,
                      "a state dict is loaded without a selection; only flags and a timeout apply");
    if (st == FSDP_OK)
        st = snapshot_dict(&given, dict, &l.group);
    st = fsdp_agree_on(&l.group, st, "load a state dict (flags %" PRIu64 ")", l.options.flags);
    if (st == FSDP_OK)
        st = load(&l, &given, dict && dict->is_local);
    fsdp_catalog_free(&given);
    return fsdp_loading_end(out, &l, st, err);
}
