/* Loading a state dict: a load whose checkpoint is the memory of all ranks. */
#include "state/gather/exchange.h"
#include "state/load/match.h"
#include "state/plan/replicas.h"
#include "util/abi.h"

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

static fsdp_status load(fsdp_matching m, fsdp_group *group, const fsdp_state *dict,
                        const fsdp_catalog *given)
{
    fsdp_catalog own = {0};
    fsdp_plan plan = {0};
    bool is_local = dict && dict->is_local, is_matched;
    /* A rank that has no dict must hear from the others how to view its state. */
    fsdp_status st = fsdp_agree_any(&is_local, group);

    m.own = &own;
    m.stored = &plan.source.catalog;
    if (st == FSDP_OK)
        st = fsdp_plan_update(&plan, group, given);
    if (st == FSDP_OK)
        st = fsdp_all_gather_values(&plan, group, given);
    if (st == FSDP_OK)
        st = fsdp_match_together(&m, group, fsdp_snapshot(&own, m.state, is_local, group));
    is_matched = st == FSDP_OK;
    /* The rivals are compared with memory that has been filled. */
    if (st == FSDP_OK)
        st = fsdp_exchange(group, FSDP_OK, &plan, &m.wants, false);
    if (st == FSDP_OK)
        st = fsdp_exchange(group, FSDP_OK, &plan, &m.rivals, true);
    if (st == FSDP_OK)
        st = fsdp_match_finish(&m, group);
    if (st != FSDP_OK && is_matched)
        fsdp_say_overwritten(&group->err);
    fsdp_matching_free(&m);
    fsdp_plan_free(&plan);
    fsdp_catalog_free(&own);
    return st;
}

fsdp_status fsdp_load_dict(fsdp_report **out, fsdp_comm *comm, const fsdp_state *dict,
                           fsdp_state *state, const fsdp_load_options *options, fsdp_error *err)
{
    fsdp_report report = {0};
    fsdp_catalog given = {0};
    fsdp_load_options opts;
    fsdp_group group;
    fsdp_status st =
        fsdp_import_options(&opts, sizeof opts, options,
                            FSDP_LOAD_ALLOW_MISSING | FSDP_LOAD_ALLOW_UNEXPECTED, &group.err);
    fsdp_matching matching = {
        .state = state, .what = "state dict", .flags = opts.flags, .report = &report};

    st = fsdp_group_init(&group, comm, opts.timeout, st);
    if (st == FSDP_OK && opts.selection)
        st =
            fsdp_fail(&group.err, FSDP_ERR_ARGUMENT,
                      "a state dict is loaded without a selection; only flags and a timeout apply");
    if (st == FSDP_OK)
        st = snapshot_dict(&given, dict, &group);
    st = fsdp_agree_on(&group, st, "load a state dict (flags %" PRIu64 ")", opts.flags);
    if (st == FSDP_OK)
        st = load(matching, &group, dict, &given);
    fsdp_catalog_free(&given);
    return fsdp_report_deliver(out, &report, fsdp_group_result(&group, st, err), err);
}
