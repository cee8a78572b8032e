#include "state/match.h"

#include "core/repr.h"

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

/* Frees the list. Unless it is empty or allowed, that is a failure. */
static fsdp_status judge_list(name_list *list, bool allowed, const char *what, const char *flag,
                              fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    if (list->count > NAMES_IN_A_MESSAGE)
        fsdp_buf_printf(&list->text, " and %zu more", list->count - NAMES_IN_A_MESSAGE);
    if (list->count > 0 && !allowed)
        st = fsdp_fail(err, FSDP_ERR_MISMATCH, "%s %s; to load the rest, set %s", what,
                       fsdp_buf_string(&list->text), flag);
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

static fsdp_status misfit(const fsdp_entry *own, const fsdp_entry *stored, fsdp_error *err)
{
    fsdp_buf text = {0};

    fsdp_repr_brief(&text, stored->node);
    fsdp_buf_text(&text, " in the checkpoint, but ");
    fsdp_repr_brief(&text, own->node);
    fsdp_error_set(err, FSDP_ERR_MISMATCH, "'%s' is %s in the state", own->leaf.name,
                   fsdp_buf_string(&text));
    fsdp_buf_free(&text);
    return FSDP_ERR_MISMATCH;
}

static void want(fsdp_buf *wants, const fsdp_tensor *own, const fsdp_tensor *stored)
{
    for (const fsdp_holding *held = ((const fsdp_memory *)own->stored)->holdings; held;
         held = held->next)
        fsdp_buf_add(wants, &(fsdp_want){.tensor = stored, .region = &held->region},
                     sizeof(fsdp_want));
}

/* `fillers` has, by the id of our tensor, the stored one that fills it. */
static fsdp_status pair(fsdp_matching *m, const fsdp_tensor **fillers, const fsdp_entry *own,
                        const fsdp_entry *stored, fsdp_error *err)
{
    const fsdp_tensor *ours = fsdp_entry_tensor(own), *theirs = fsdp_entry_tensor(stored);

    m->used.data[stored - m->stored->entries] = true;
    if (!ours && !theirs) {
        fsdp_assignment assignment = {own->node, fsdp_node_copy(&m->state->arena, stored->node)};

        fsdp_buf_add(&m->assignments, &assignment, sizeof assignment);
        m->report->summary.values++;
        return assignment.value ? FSDP_OK : fsdp_fail_memory(err);
    }
    if (!ours || !theirs || ours->info.dtype != theirs->info.dtype ||
        !fsdp_tensor_same_shape(ours, theirs))
        return misfit(own, stored, err);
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

/* A tied tensor is not missing if any of its names is there. */
static fsdp_status check_missing(const fsdp_matching *m, const fsdp_tensor *const *fillers,
                                 fsdp_error *err)
{
    name_list missing = {0};

    for (const fsdp_entry *own = m->own->entries; own < m->own->entries + m->own->entry_count;
         own++) {
        const fsdp_tensor *tensor = fsdp_entry_tensor(own);
        bool skip;

        if ((tensor && fillers[tensor->id]) || counterpart(&skip, m, own) || skip)
            continue;
        list_name(&missing, own->leaf.name);
        fsdp_report_add(m->report,
                        (fsdp_finding){.type = FSDP_FOUND_MISSING, .name = own->leaf.name},
                        "the checkpoint lacks '%s', which was left as it is", own->leaf.name);
    }
    return judge_list(&missing, m->allow_missing, "the checkpoint lacks", "FSDP_LOAD_ALLOW_MISSING",
                      err);
}

fsdp_status fsdp_match(fsdp_matching *matching, fsdp_error *err)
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

fsdp_status fsdp_match_leftovers(const fsdp_matching *matching, bool allow_unexpected,
                                 fsdp_error *err)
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
    return judge_list(&unexpected, allow_unexpected, "no rank's state has a place for",
                      "FSDP_LOAD_ALLOW_UNEXPECTED", err);
}

void fsdp_matching_free(fsdp_matching *matching)
{
    fsdp_buf_free(&matching->wants);
    fsdp_buf_free(&matching->rivals);
    fsdp_buf_free(&matching->assignments);
    fsdp_buf_free(&matching->used);
}
