#include "state/load/match.h"

#include "state/load/advice.h"
#include "state/variables.h"
#include "tree/copies.h"
#include "tree/names.h"
#include "tree/repr.h"

#include <stdlib.h>
#include <string.h>

/* The bits of a stored entry's byte in `used`. */
enum {
    LOADED = FSDP_ENTRY_LOADED,
    SKIPPED = 4,  /* a rank has a place for it, but for its own copy alone */
    STANDS_IN = 2 /* it is the lowest rank's copy, and goes to a rank that cannot have its own */
};

static bool is_of_another_world(const fsdp_matching *m, const fsdp_leaf *leaf)
{
    return leaf->ranks > 0 && leaf->ranks != m->world_size;
}

static uint64_t held_of(const fsdp_entry *own)
{
    const fsdp_tensor *tensor = fsdp_entry_tensor(own);
    fsdp_box_sum sum = {0};

    for (size_t i = 0; tensor && i < tensor->layout->count; i++) {
        fsdp_box box = fsdp_layout_box(tensor->layout, i);

        fsdp_box_sum_add(&sum, &box);
    }
    return tensor ? fsdp_box_sum_held(&sum, tensor) : FSDP_HELD_WHOLE;
}

/* Of copies that differ, a rank gets its own only if it holds what it held. Under another layout,
 * the parts of one tensor would come from several copies. */
static bool needs_stand_in(const fsdp_matching *m, const fsdp_entry *own, const fsdp_entry *stored)
{
    uint64_t held;

    if (!fsdp_has_copies(stored->per_rank))
        return false;
    held = held_of(own);
    return is_of_another_world(m, &stored->leaf) ||
           (held != FSDP_HELD_EMPTY && held != fsdp_held_by(stored->per_rank->holders, m->rank));
}

/* Whose copy in a per-rank entry is for us, or SIZE_MAX if none is. */
static size_t rank_for(const fsdp_matching *m, const fsdp_entry *own, const fsdp_entry *stored)
{
    const fsdp_holders *holders = stored->per_rank->holders;

    if (needs_stand_in(m, own, stored))
        return own->per_rank ? SIZE_MAX : fsdp_lowest_holder(holders);
    if (is_of_another_world(m, &stored->leaf))
        return SIZE_MAX;
    /* Then we hold no element of it, and any copy will do. */
    if (fsdp_has_copies(stored->per_rank) && fsdp_held_by(holders, m->rank) == FSDP_HELD_ABSENT)
        return fsdp_lowest_holder(holders);
    return m->rank;
}

/* Some formats have only names, so the name decides, and the path only breaks a tie. Sets *skip
 * if the name is there, but only for another world size. */
static const fsdp_entry *find(bool *skip, const fsdp_matching *m, const fsdp_entry *own)
{
    fsdp_leaf wanted = {.name = own->leaf.name, .name_size = own->leaf.name_size};
    const fsdp_entry *found = NULL;
    const fsdp_node *per_rank = NULL;
    size_t candidates = 0, rank = m->rank;

    *skip = false;
    for (size_t i = fsdp_catalog_seek(m->stored, &wanted); i < m->stored->entry_count; i++) {
        const fsdp_entry *entry = m->stored->by_name[i];

        if (fsdp_compare_names(&entry->leaf, &wanted) != 0)
            break;
        if (entry->per_rank && entry->per_rank != per_rank)
            rank = rank_for(m, own, entry);
        per_rank = entry->per_rank;
        if (per_rank && rank == SIZE_MAX) {
            m->used.data[entry - m->stored->entries] |= SKIPPED;
            *skip = true;
        }
        if (per_rank && entry->leaf.rank != rank)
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
    fsdp_buf_text(&text, " in the state");
    if (m->selection)
        fsdp_buf_printf(&text, "; to load the rest, exclude '%s'", own->leaf.name);
    fsdp_error_set(err, FSDP_ERR_MISMATCH, "'%s' is %s", own->leaf.name, fsdp_buf_string(&text));
    fsdp_buf_free(&text);
    return FSDP_ERR_MISMATCH;
}

static void want(fsdp_buf *wants, const fsdp_tensor *own, const fsdp_tensor *stored)
{
    for (const fsdp_holding *held = fsdp_memory_of(own)->held->first; held; held = held->next)
        fsdp_buf_add(wants, &(fsdp_read_item){.tensor = stored, .region = &held->region},
                     sizeof(fsdp_read_item));
}

/* `fillers` has, by the id of our tensor, the stored one that fills it. */
static fsdp_status pair(fsdp_matching *m, const fsdp_tensor **fillers, const fsdp_entry *own,
                        const fsdp_entry *stored, fsdp_error *err)
{
    const fsdp_tensor *ours = fsdp_entry_tensor(own), *theirs = fsdp_entry_tensor(stored);

    m->used.data[stored - m->stored->entries] |=
        needs_stand_in(m, own, stored) ? LOADED | STANDS_IN : LOADED;
    if (needs_stand_in(m, own, stored) &&
        fsdp_role_needs_all_copies(fsdp_node_role(stored->per_rank)))
        return FSDP_OK; /* all ranks will refuse it */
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

static void add_name(fsdp_buf *names, const char *name)
{
    fsdp_buf_add(names, name, strlen(name) + 1);
}

/* A tied tensor is not missing if any of its names is there. */
static void list_missing(fsdp_matching *m, const fsdp_tensor *const *fillers)
{
    for (const fsdp_entry *own = m->own->entries; own < m->own->entries + m->own->entry_count;
         own++) {
        const fsdp_tensor *tensor = fsdp_entry_tensor(own);
        bool skip;

        if ((tensor && fillers[tensor->id]) || counterpart(&skip, m, own) || skip)
            continue;
        if (!(m->flags & FSDP_LOAD_ALLOW_MISSING))
            add_name(&m->missing, own->leaf.name);
        fsdp_report_add(m->report,
                        (fsdp_finding){.type = FSDP_FOUND_MISSING, .name = own->leaf.name},
                        "the %s lacks '%s', which was left as it is", m->what, own->leaf.name);
    }
}

/* Whether the state has a name under that of a stored entry. */
static bool has_names_under(const fsdp_catalog *own, const fsdp_leaf *leaf)
{
    for (size_t i = fsdp_catalog_seek(own, &(fsdp_leaf){leaf->name, leaf->name_size});
         i < own->entry_count; i++) {
        const fsdp_leaf *ours = &own->by_name[i]->leaf;

        if (ours->name_size < leaf->name_size ||
            memcmp(ours->name, leaf->name, leaf->name_size) != 0)
            break;
        if (ours->name[leaf->name_size] == '.' || ours->name_size == leaf->name_size)
            return true;
    }
    return false;
}

static fsdp_status check_readable(const fsdp_matching *m, fsdp_error *err)
{
    for (size_t i = 0; i < m->stored->entry_count; i++) {
        const fsdp_entry *entry = &m->stored->entries[i];

        if (entry->node->type == FSDP_NODE_UNREADABLE && has_names_under(m->own, &entry->leaf))
            return fsdp_fail(err, entry->node->text.status, "cannot read '%s': %s",
                             entry->leaf.name, entry->node->text.data);
    }
    return FSDP_OK;
}

static fsdp_status match(fsdp_matching *matching, fsdp_error *err)
{
    const fsdp_catalog *own = matching->own;
    const fsdp_tensor **fillers = calloc(own->tensor_count + 1, sizeof(fsdp_tensor *));
    void *used = fsdp_buf_extend(&matching->used, matching->stored->entry_count);
    fsdp_status st;

    if (!fillers || !used) {
        free(fillers);
        return fsdp_fail_memory(err);
    }
    memset(used, 0, matching->used.size);
    st = check_readable(matching, err);
    for (size_t i = 0; st == FSDP_OK && i < own->entry_count; i++) {
        bool skip;
        const fsdp_entry *stored = counterpart(&skip, matching, &own->entries[i]);

        if (stored)
            st = pair(matching, fillers, &own->entries[i], stored, err);
    }
    if (st == FSDP_OK)
        list_missing(matching, fillers);
    free(fillers);
    if (st == FSDP_OK && (matching->wants.failed || matching->rivals.failed ||
                          matching->assignments.failed || matching->missing.failed))
        return fsdp_fail_memory(err);
    return st;
}

/* What follows goes by `used` as it is for all ranks together. */
static bool is_used_as(const fsdp_matching *m, const fsdp_entry *entry, int bit)
{
    return m->used.data[entry - m->stored->entries] & bit;
}

static fsdp_status check_stand_ins(const fsdp_matching *m, fsdp_error *err)
{
    const fsdp_catalog *stored = m->stored;
    fsdp_name_list refused = {0};
    fsdp_status st = FSDP_OK;
    size_t ranks = 0;

    for (const fsdp_entry *entry = stored->entries; entry < stored->entries + stored->entry_count;
         entry++) {
        if (!is_used_as(m, entry, STANDS_IN))
            continue;
        if (fsdp_role_needs_all_copies(fsdp_node_role(entry->per_rank))) {
            fsdp_name_list_add(&refused, entry->leaf.name);
            ranks = entry->leaf.ranks;
        } else {
            fsdp_report_taken(m->report, entry->leaf.name, entry->per_rank->holders);
        }
    }
    if (refused.count > 0)
        st = fsdp_fail(err, FSDP_ERR_MISMATCH,
                       "%zu ranks saved copies of %s that differ, and each gets its own back only "
                       "at that world size and in the same layout; to load one rank's on all, pass "
                       "take_rank=N (in the command, --take-rank N)",
                       ranks, fsdp_name_list_text(&refused));
    fsdp_buf_free(&refused.text);
    return st;
}

/* Whether it is a copy that the lowest rank's stands in for. That one comes first of its name. */
static bool is_passed_over(const fsdp_matching *m, const fsdp_entry *entry,
                           const fsdp_entry *stand_in)
{
    return fsdp_has_copies(entry->per_rank) &&
           entry->leaf.rank != fsdp_lowest_holder(entry->per_rank->holders) &&
           (is_of_another_world(m, &entry->leaf) ||
            fsdp_held_by(entry->per_rank->holders, entry->leaf.rank) == FSDP_HELD_EMPTY ||
            (stand_in && stand_in->per_rank == entry->per_rank));
}

/* Reports the rest of what is stored. */
static void list_unexpected(fsdp_buf *names, const fsdp_matching *m)
{
    const fsdp_entry *stand_in = NULL;
    const fsdp_leaf *reported = NULL;

    for (size_t i = 0; i < m->stored->entry_count; i++) {
        const fsdp_entry *entry = m->stored->by_name[i];
        const fsdp_leaf *leaf = &entry->leaf;

        stand_in = is_used_as(m, entry, STANDS_IN) ? entry : stand_in;
        if (is_used_as(m, entry, LOADED) || is_passed_over(m, entry, stand_in) ||
            (reported && leaf->ranks > 0 && reported->ranks > 0 &&
             fsdp_compare_names(reported, leaf) == 0))
            continue;
        reported = leaf;
        if (is_used_as(m, entry, SKIPPED) ||
            (is_of_another_world(m, leaf) && !fsdp_has_copies(entry->per_rank))) {
            fsdp_report_add(m->report,
                            (fsdp_finding){.type = FSDP_FOUND_SKIPPED, .name = leaf->name},
                            "skipped '%s', which was saved per rank by %zu ranks, not %zu",
                            leaf->name, leaf->ranks, m->world_size);
            continue;
        }
        if (!(m->flags & FSDP_LOAD_ALLOW_UNEXPECTED))
            add_name(names, leaf->name);
        fsdp_report_add(m->report,
                        (fsdp_finding){.type = FSDP_FOUND_UNEXPECTED, .name = leaf->name},
                        "the %s has '%s', which is not in your state", m->what, leaf->name);
    }
}

static fsdp_status judge(fsdp_matching *m, fsdp_error *err)
{
    fsdp_mismatch mismatch = {m->stored, m->what, m->selection, m->used.data, m->missing};
    fsdp_status st;

    list_unexpected(&mismatch.unexpected, m);
    st = fsdp_explain_mismatch(&mismatch, err);
    fsdp_buf_free(&mismatch.unexpected);
    return st == FSDP_OK ? check_stand_ins(m, err) : st;
}

typedef struct {
    fsdp_matching *matching;
    fsdp_interner missing;
} merger;

/* A message is a rank's `used`, and then the names that it misses. */
static fsdp_status take_message(void *context, size_t rank, fsdp_cursor in, fsdp_error *err)
{
    merger *all = context;
    fsdp_matching *m = all->matching;
    fsdp_status st = FSDP_OK;
    size_t size;
    const char *used = fsdp_take_sized(&size, &in);

    if (!used || size != m->used.size || (in.left > 0 && in.at[in.left - 1] != '\0'))
        return fsdp_fail(err, FSDP_ERR_MISMATCH, "rank %zu sees another checkpoint than rank 0",
                         rank);
    for (size_t i = 0; i < size; i++)
        m->used.data[i] = (char)(m->used.data[i] | used[i]);
    while (st == FSDP_OK && in.left > 0) {
        const char *name = fsdp_take(&in, strlen(in.at) + 1);
        size_t known = all->missing.count, number;

        st = fsdp_intern(&number, &all->missing, name, strlen(name), err);
        if (st == FSDP_OK && number == known)
            add_name(&m->missing, name);
    }
    return st;
}

static void make_message(fsdp_buf *out, fsdp_matching *m)
{
    out->size = 0;
    fsdp_buf_sized(out, m->used.data, m->used.size);
    fsdp_buf_add(out, m->missing.data, m->missing.size);
    m->missing.size = 0;
}

fsdp_status fsdp_match_together(fsdp_matching *matching, fsdp_group *group, fsdp_status mine)
{
    merger all = {.matching = matching};
    fsdp_buf message = {0};
    fsdp_status st;

    matching->rank = group->rank;
    matching->world_size = group->size;
    if (mine == FSDP_OK)
        mine = match(matching, &group->err);
    make_message(&message, matching);
    st = fsdp_gather(group, mine, &message, take_message, &all);
    if (st == FSDP_OK && group->rank == 0)
        st = judge(matching, &group->err);
    st = fsdp_broadcast(group, st, &matching->used);
    /* Rank 0 has found nothing wrong, so this only gives the others the same report. */
    if (st == FSDP_OK && group->rank > 0)
        st = judge(matching, &group->err);
    fsdp_interner_free(&all.missing);
    fsdp_buf_free(&message);
    return st;
}

/* Formats without ties store a tied tensor once for each name, and the copies may differ. */
static void report_rivals(const fsdp_matching *m)
{
    const fsdp_read_item *rivals = (const fsdp_read_item *)m->rivals.data;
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
    const fsdp_allocation *paddings = (const fsdp_allocation *)matching->state->paddings.data;
    const fsdp_assignment *assignments = (const fsdp_assignment *)matching->assignments.data;
    fsdp_status mine = FSDP_OK, st;

    report_rivals(matching);
    for (size_t i = 0; mine == FSDP_OK && i < matching->state->paddings.size / sizeof *paddings;
         i++)
        mine = fsdp_allocation_zero(&paddings[i], &group->err);
    st = fsdp_agree(group, fsdp_device_end(fsdp_snapshot_device(matching->own), mine, &group->err));
    for (size_t i = 0; st == FSDP_OK && i < matching->assignments.size / sizeof *assignments; i++)
        fsdp_value_assign(assignments[i].target, assignments[i].value);
    return st;
}

void fsdp_say_overwritten(fsdp_error *err)
{
    fsdp_error cause = *err;

    fsdp_error_set(err, cause.status,
                   "%.1900s; the state's tensors are partly overwritten, so load again before you "
                   "use them",
                   cause.message);
}

void fsdp_matching_free(fsdp_matching *matching)
{
    fsdp_buf_free(&matching->wants);
    fsdp_buf_free(&matching->rivals);
    fsdp_buf_free(&matching->assignments);
    fsdp_buf_free(&matching->missing);
    fsdp_buf_free(&matching->used);
}
