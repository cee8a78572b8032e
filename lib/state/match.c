#include "state/match.h"

#include "core/repr.h"
#include "state/variables.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NAMES_IN_A_MESSAGE 5

/* Names for a message. */
typedef struct {
    size_t count;
    fsdp_buf text;
} name_list;

static void list_name(name_list *list, const char *name)
{
    if (list->count++ < NAMES_IN_A_MESSAGE)
        fsdp_buf_printf(&list->text, "%s'%s'", list->count > 1 ? ", " : "", name);
}

/* Frees the list. Unless it is empty or allowed, that is a failure. `instead` may be NULL. */
static fsdp_status judge_list(name_list *list, bool allowed, const char *what, const char *instead,
                              const char *flag, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    if (list->count > NAMES_IN_A_MESSAGE)
        fsdp_buf_printf(&list->text, " and %zu more", list->count - NAMES_IN_A_MESSAGE);
    if (instead)
        fsdp_buf_printf(&list->text, ", but has names such as '%s'", instead);
    if (list->count > 0 && !allowed)
        st =
            fsdp_fail(err, FSDP_ERR_MISMATCH, "%s %s; %sto load the rest, set %s", what,
                      fsdp_buf_string(&list->text), instead ? "use the saved keys or, " : "", flag);
    fsdp_buf_free(&list->text);
    return st;
}

static bool is_of_another_world(const fsdp_matching *m, const fsdp_leaf *leaf)
{
    return leaf->ranks > 0 && leaf->ranks != m->world_size;
}

/* Some formats have only names, so the name decides, and the path only breaks a tie. Sets *skip
 * if the name is there, but only for another world size. */
static const fsdp_entry *find(bool *skip, const fsdp_matching *m, const fsdp_entry *own)
{
    fsdp_leaf wanted = {.name = own->leaf.name, .name_size = own->leaf.name_size};
    const fsdp_entry *found = NULL;
    size_t candidates = 0;

    *skip = false;
    for (size_t i = fsdp_catalog_seek(m->stored, &wanted); i < m->stored->entry_count; i++) {
        const fsdp_entry *entry = m->stored->by_name[i];

        if (fsdp_compare_names(&entry->leaf, &wanted) != 0)
            break;
        *skip |= is_of_another_world(m, &entry->leaf);
        if (entry->leaf.ranks > 0 &&
            (entry->leaf.ranks != m->world_size || entry->leaf.rank != m->rank))
            continue;
        if (entry->path_hash == own->path_hash)
            return entry;
        found = entry;
        candidates++;
    }
    return candidates == 1 ? found : NULL;
}

static fsdp_status misfit(const fsdp_matching *m, const fsdp_entry *own, const fsdp_entry *stored,
                          fsdp_error *err)
{
    fsdp_buf text = {0};

    fsdp_repr_brief(&text, stored->node);
    fsdp_buf_printf(&text, " in the %s, but ", m->what);
    fsdp_repr_brief(&text, own->node);
    fsdp_error_set(err, FSDP_ERR_MISMATCH, "'%s' is %s in the state", own->leaf.name,
                   fsdp_buf_string(&text));
    fsdp_buf_free(&text);
    return FSDP_ERR_MISMATCH;
}

static void want(fsdp_buf *wants, const fsdp_tensor *own, const fsdp_tensor *stored)
{
    for (const fsdp_holding *held = fsdp_memory_of(own)->held->first; held; held = held->next)
        fsdp_buf_add(wants, &(fsdp_want){.tensor = stored, .region = &held->region},
                     sizeof(fsdp_want));
}

/* `fillers` has, by the id of our tensor, the stored one that fills it. */
static fsdp_status pair(fsdp_matching *m, const fsdp_tensor **fillers, const fsdp_entry *own,
                        const fsdp_entry *stored, fsdp_error *err)
{
    const fsdp_tensor *ours = fsdp_entry_tensor(own), *theirs = fsdp_entry_tensor(stored);

    m->used.data[stored - m->stored->entries] = true;
    if (!ours && !theirs && fsdp_value_fits(own->node, stored->node)) {
        fsdp_assignment assignment = {own->node, fsdp_node_copy(&m->state->arena, stored->node)};

        fsdp_buf_add(&m->assignments, &assignment, sizeof assignment);
        m->report->summary.values++;
        return assignment.value ? FSDP_OK : fsdp_fail_memory(err);
    }
    if (!ours || !theirs || ours->info.dtype != theirs->info.dtype ||
        !fsdp_tensor_same_shape(ours, theirs))
        return misfit(m, own, stored, err);
    m->report->summary.tensors++;
    if (!fillers[ours->id]) {
        fillers[ours->id] = theirs;
        want(&m->wants, ours, theirs);
    } else if (fillers[ours->id] != theirs) {
        want(&m->rivals, ours, theirs);
    }
    return FSDP_OK;
}

static bool has_namesake(const fsdp_catalog *catalog, const fsdp_entry *entry)
{
    size_t next = fsdp_catalog_seek(catalog, &entry->leaf) + 1;

    return next < catalog->entry_count &&
           fsdp_compare_leaves(&catalog->by_name[next]->leaf, &entry->leaf) == 0;
}

/* Where two of our paths have one name, the name alone cannot say which of them is meant. */
static const fsdp_entry *counterpart(bool *skip, const fsdp_matching *m, const fsdp_entry *own)
{
    const fsdp_entry *found = find(skip, m, own);

    return found && found->path_hash != own->path_hash && has_namesake(m->own, own) ? NULL : found;
}

/* Most often, names are missing because the state has other keys than it had when saved. */
static const char *first_unused(const fsdp_matching *m)
{
    for (size_t i = 0; i < m->stored->entry_count; i++)
        if (!m->used.data[i] && m->stored->entries[i].leaf.ranks == 0)
            return m->stored->entries[i].leaf.name;
    return NULL;
}

/* A tied tensor is not missing if any of its names is there. */
static fsdp_status check_missing(const fsdp_matching *m, const fsdp_tensor *const *fillers,
                                 fsdp_error *err)
{
    name_list missing = {0};
    char what[64];

    for (const fsdp_entry *own = m->own->entries; own < m->own->entries + m->own->entry_count;
         own++) {
        const fsdp_tensor *tensor = fsdp_entry_tensor(own);
        bool skip;

        if ((tensor && fillers[tensor->id]) || counterpart(&skip, m, own) || skip)
            continue;
        list_name(&missing, own->leaf.name);
        fsdp_report_add(m->report,
                        (fsdp_finding){.type = FSDP_FOUND_MISSING, .name = own->leaf.name},
                        "the %s lacks '%s', which was left as it is", m->what, own->leaf.name);
    }
    snprintf(what, sizeof what, "the %s lacks", m->what);
    return judge_list(&missing, m->flags & FSDP_LOAD_ALLOW_MISSING, what, first_unused(m),
                      "FSDP_LOAD_ALLOW_MISSING", err);
}

static fsdp_status match(fsdp_matching *matching, fsdp_error *err)
{
    const fsdp_catalog *own = matching->own;
    const fsdp_tensor **fillers = calloc(own->tensor_count + 1, sizeof(fsdp_tensor *));
    void *used = fsdp_buf_extend(&matching->used, matching->stored->entry_count);
    fsdp_status st = FSDP_OK;

    if (!fillers || !used) {
        free(fillers);
        return fsdp_fail_memory(err);
    }
    memset(used, 0, matching->used.size);
    for (size_t i = 0; st == FSDP_OK && i < own->entry_count; i++) {
        bool skip;
        const fsdp_entry *stored = counterpart(&skip, matching, &own->entries[i]);

        if (stored)
            st = pair(matching, fillers, &own->entries[i], stored, err);
    }
    if (st == FSDP_OK)
        st = check_missing(matching, fillers, err);
    free(fillers);
    if (st == FSDP_OK &&
        (matching->wants.failed || matching->rivals.failed || matching->assignments.failed))
        return fsdp_fail_memory(err);
    return st;
}

/* Once `used` is that of all ranks together: reports the rest of what is stored. */
static fsdp_status check_leftovers(const fsdp_matching *matching, fsdp_error *err)
{
    const fsdp_catalog *stored = matching->stored;
    const fsdp_leaf *reported = NULL;
    name_list unexpected = {0};

    for (size_t i = 0; i < stored->entry_count; i++) {
        const fsdp_leaf *leaf = &stored->by_name[i]->leaf;

        if (matching->used.data[stored->by_name[i] - stored->entries] ||
            (reported && leaf->ranks > 0 && reported->ranks > 0 &&
             fsdp_compare_names(reported, leaf) == 0))
            continue;
        reported = leaf;
        if (is_of_another_world(matching, leaf)) {
            fsdp_report_add(matching->report,
                            (fsdp_finding){.type = FSDP_FOUND_SKIPPED, .name = leaf->name},
                            "skipped '%s', which was saved per rank by %zu ranks, not %zu",
                            leaf->name, leaf->ranks, matching->world_size);
            continue;
        }
        list_name(&unexpected, leaf->name);
        fsdp_report_add(matching->report,
                        (fsdp_finding){.type = FSDP_FOUND_UNEXPECTED, .name = leaf->name},
                        "no rank's state has a place for '%s'", leaf->name);
    }
    return judge_list(&unexpected, matching->flags & FSDP_LOAD_ALLOW_UNEXPECTED,
                      "no rank's state has a place for", NULL, "FSDP_LOAD_ALLOW_UNEXPECTED", err);
}

static fsdp_status take_used(void *context, size_t rank, fsdp_cursor payload, fsdp_error *err)
{
    fsdp_buf *used = context;

    if (payload.left != used->size)
        return fsdp_fail(err, FSDP_ERR_MISMATCH, "rank %zu sees another checkpoint than rank 0",
                         rank);
    for (size_t i = 0; i < used->size; i++)
        used->data[i] = (char)(used->data[i] || payload.at[i]);
    return FSDP_OK;
}

fsdp_status fsdp_match_together(fsdp_matching *matching, fsdp_group *group, fsdp_status mine)
{
    fsdp_buf *used = &matching->used;
    fsdp_status st;

    matching->rank = group->rank;
    matching->world_size = group->size;
    if (mine == FSDP_OK)
        mine = match(matching, &group->err);
    st = fsdp_announce(group, fsdp_collect(group, mine, used, take_used, used), used);
    /* Every rank has the same facts here, and so comes to the same status. */
    return st == FSDP_OK ? check_leftovers(matching, &group->err) : st;
}

/* Formats without ties store a tied tensor once for each name, and the copies may differ. */
static void report_rivals(const fsdp_matching *m)
{
    const fsdp_want *rivals = (const fsdp_want *)m->rivals.data;
    const fsdp_tensor *reported = NULL;

    for (size_t i = 0; i < m->rivals.size / sizeof *rivals; i++) {
        const char *name = rivals[i].tensor->info.name;

        if (!rivals[i].differs || rivals[i].tensor == reported)
            continue;
        reported = rivals[i].tensor;
        fsdp_report_add(m->report, (fsdp_finding){.type = FSDP_FOUND_CONFLICT, .name = name},
                        "'%s' was not loaded: the state ties it to an earlier name, under which "
                        "the %s has other values",
                        name, m->what);
    }
}

fsdp_status fsdp_match_finish(fsdp_matching *matching, fsdp_group *group)
{
    const fsdp_stretch *paddings = (const fsdp_stretch *)matching->state->paddings.data;
    const fsdp_assignment *assignments = (const fsdp_assignment *)matching->assignments.data;
    fsdp_status mine = FSDP_OK, st;

    report_rivals(matching);
    for (size_t i = 0; mine == FSDP_OK && i < matching->state->paddings.size / sizeof *paddings;
         i++)
        mine = fsdp_stretch_zero(&paddings[i], &group->err);
    st = fsdp_agree(group, fsdp_device_end(fsdp_snapshot_device(matching->own), mine, &group->err));
    for (size_t i = 0; st == FSDP_OK && i < matching->assignments.size / sizeof *assignments; i++)
        fsdp_value_assign(assignments[i].target, assignments[i].value);
    return st;
}

void fsdp_matching_free(fsdp_matching *matching)
{
    fsdp_buf_free(&matching->wants);
    fsdp_buf_free(&matching->rivals);
    fsdp_buf_free(&matching->assignments);
    fsdp_buf_free(&matching->used);
}
