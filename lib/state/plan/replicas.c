#include "state/plan/replicas.h"

#include "tree/repr.h"
#include "tree/serialize.h"
#include "util/crc.h"

#include <string.h>

#define NOT_A_PIECE UINT64_MAX

typedef struct {
    size_t rank;
    uint64_t crc;
} holder;

static fsdp_status garbled(size_t rank, fsdp_error *err)
{
    return fsdp_fail(err, FSDP_ERR_COMM, "the message from rank %zu is garbled", rank);
}

/* Sets *first to the first holder of an entry or piece, which is `now` if it is new. */
static fsdp_status first_holder(holder *first, fsdp_replicas *r, const uint64_t key[2], holder now,
                                fsdp_error *err)
{
    size_t known = r->seen.count, number;
    fsdp_status st = fsdp_intern(&number, &r->seen, key, 2 * sizeof *key, err);

    if (st == FSDP_OK && number == known) {
        fsdp_buf_add(&r->firsts, &now, sizeof now);
        st = fsdp_buf_check(&r->firsts, err);
    }
    if (st == FSDP_OK)
        *first = ((const holder *)r->firsts.data)[number];
    return st;
}

static fsdp_status refuse(const char *name, size_t first, size_t rank, const char *detail,
                          fsdp_error *err)
{
    return fsdp_fail(err, FSDP_ERR_MISMATCH,
                     "the replicas of '%s' differ between ranks %zu and %zu%s", name, first, rank,
                     detail);
}

/* The node stays in its place in the tree, with its holders. */
static void set_value(fsdp_node *node, const fsdp_node *value)
{
    struct fsdp_holders *holders = node->holders;

    *node = *value;
    node->holders = holders;
}

static void write_values(fsdp_buf *out, const fsdp_catalog *catalog, const size_t *entry_of)
{
    for (size_t i = 0; i < catalog->entry_count; i++) {
        if (fsdp_entry_tensor(&catalog->entries[i]))
            continue;
        fsdp_buf_u64(out, entry_of ? entry_of[i] : i);
        fsdp_serialize_value(out, catalog->entries[i].node);
    }
}

static fsdp_status compare_value(fsdp_replicas *r, const fsdp_entry *entry, const fsdp_node *theirs,
                                 size_t first, size_t rank, fsdp_error *err)
{
    fsdp_buf detail = {0};
    fsdp_status st;

    if (fsdp_node_equal(entry->node, theirs))
        return FSDP_OK;
    if (!r->strict) {
        fsdp_other_value other = {(size_t)(entry - r->plan->source.catalog.entries), rank,
                                  fsdp_node_copy(&r->plan->arena, theirs)};

        fsdp_buf_add(&r->other_values, &other, sizeof other);
        return other.value ? fsdp_buf_check(&r->other_values, err) : fsdp_fail_memory(err);
    }
    fsdp_buf_text(&detail, " (");
    fsdp_repr_brief(&detail, entry->node);
    fsdp_buf_text(&detail, " and ");
    fsdp_repr_brief(&detail, theirs);
    fsdp_buf_text(&detail, ")");
    st = refuse(entry->leaf.name, first, rank, fsdp_buf_string(&detail), err);
    fsdp_buf_free(&detail);
    return st;
}

static fsdp_status take_value(fsdp_replicas *r, size_t rank, fsdp_cursor *in, fsdp_arena *scratch,
                              fsdp_error *err)
{
    const fsdp_catalog *planned = &r->plan->source.catalog;
    uint64_t index = fsdp_take_u64(in);
    fsdp_node *value = NULL;
    holder first;
    fsdp_status st;

    if (index >= planned->entry_count || fsdp_entry_tensor(&planned->entries[index]))
        return garbled(rank, err);
    st = first_holder(&first, r, (uint64_t[]){index, NOT_A_PIECE}, (holder){.rank = rank}, err);
    if (st == FSDP_OK)
        st =
            fsdp_deserialize_value(&value, first.rank == rank ? &r->plan->arena : scratch, in, err);
    if (st != FSDP_OK)
        return st;
    if (first.rank != rank)
        return compare_value(r, &planned->entries[index], value, first.rank, rank, err);
    set_value(planned->entries[index].node, value);
    return FSDP_OK;
}

static fsdp_status take_values(void *context, size_t rank, fsdp_cursor in, fsdp_error *err)
{
    fsdp_arena scratch = {0};
    fsdp_status st = FSDP_OK;

    while (st == FSDP_OK && in.left > 0)
        st = take_value(context, rank, &in, &scratch, err);
    fsdp_arena_free(&scratch);
    return st;
}

fsdp_status fsdp_gather_values(fsdp_replicas *replicas, fsdp_group *group, const fsdp_catalog *own)
{
    fsdp_buf values = {0};
    fsdp_status st;

    write_values(&values, own, replicas->plan->entry_of);
    st = fsdp_gather(group, FSDP_OK, &values, take_values, replicas);
    fsdp_buf_free(&values);
    return st;
}

fsdp_status fsdp_all_gather_values(fsdp_plan *plan, fsdp_group *group, const fsdp_catalog *own)
{
    fsdp_replicas replicas = {.plan = plan};
    fsdp_status st = fsdp_gather_values(&replicas, group, own);
    fsdp_buf values = {0};

    if (st == FSDP_OK && group->rank == 0)
        write_values(&values, &plan->source.catalog, NULL);
    st = fsdp_broadcast(group, st, &values);
    if (st == FSDP_OK)
        st = fsdp_agree(group,
                        group->rank == 0
                            ? FSDP_OK
                            : take_values(&replicas, 0, fsdp_cursor_over(values.data, values.size),
                                          &group->err));
    for (size_t i = 0; st == FSDP_OK && i < own->entry_count; i++)
        if (!fsdp_entry_tensor(&own->entries[i]))
            set_value(plan->source.catalog.entries[plan->entry_of[i]].node, own->entries[i].node);
    fsdp_buf_free(&values);
    fsdp_replicas_free(&replicas);
    return st;
}

static fsdp_status add_to_crc(void *crc, size_t offset, void *data, size_t size, fsdp_error *err)
{
    *(uint64_t *)crc = fsdp_crc64(*(uint64_t *)crc, data, size);
    return FSDP_OK;
}

static fsdp_status sum_replicas(fsdp_replicas *replicas, fsdp_error *err)
{
    const fsdp_catalog *planned = &replicas->plan->source.catalog;
    fsdp_status st = FSDP_OK;

    for (size_t id = 0; id < planned->tensor_count; id++) {
        const fsdp_tensor *tensor = planned->tensors[id];
        const fsdp_own *own = fsdp_own_of(tensor);

        for (size_t i = 0; st == FSDP_OK && tensor->has_replicas && i < own->count; i++) {
            fsdp_piece_sum sum = {id, own->pieces[i].piece};

            st = fsdp_own_piece_visit(tensor, &own->pieces[i], add_to_crc, &sum.crc, err);
            fsdp_buf_add(&replicas->sums, &sum, sizeof sum);
        }
    }
    return st;
}

static fsdp_status note_difference(fsdp_replicas *r, size_t id, fsdp_error *err)
{
    size_t count = r->plan->source.catalog.tensor_count;

    if (r->differing.size == 0 && fsdp_buf_extend(&r->differing, count))
        memset(r->differing.data, 0, count);
    if (r->differing.failed)
        return fsdp_fail_memory(err);
    r->differing.data[id] = true;
    return FSDP_OK;
}

static fsdp_status take_sums(void *context, size_t rank, fsdp_cursor sums, fsdp_error *err)
{
    fsdp_replicas *r = context;
    const fsdp_catalog *planned = &r->plan->source.catalog;
    fsdp_status st = FSDP_OK;

    while (st == FSDP_OK && sums.left > 0) {
        uint64_t id = fsdp_take_u64(&sums), piece = fsdp_take_u64(&sums),
                 crc = fsdp_take_u64(&sums);
        holder first;

        if (sums.failed || id >= planned->tensor_count)
            return garbled(rank, err);
        st = first_holder(&first, r, (uint64_t[]){id, piece}, (holder){rank, crc}, err);
        if (st == FSDP_OK && first.crc != crc)
            st = r->strict ? refuse(planned->tensors[id]->info.name, first.rank, rank, "", err)
                           : note_difference(r, id, err);
    }
    return st;
}

fsdp_status fsdp_compare_replicas(fsdp_replicas *replicas, fsdp_group *group, fsdp_status mine)
{
    const fsdp_catalog *planned = &replicas->plan->source.catalog;
    bool has_replicas = false;

    for (size_t id = 0; id < planned->tensor_count; id++)
        has_replicas |= planned->tensors[id]->has_replicas;
    if (!has_replicas)
        return mine;
    if (mine == FSDP_OK)
        mine = sum_replicas(replicas, &group->err);
    return fsdp_broadcast(group, fsdp_gather(group, mine, &replicas->sums, take_sums, replicas),
                          &replicas->differing);
}

void fsdp_replicas_free(fsdp_replicas *replicas)
{
    fsdp_buf_free(&replicas->sums);
    fsdp_buf_free(&replicas->differing);
    fsdp_buf_free(&replicas->other_values);
    fsdp_interner_free(&replicas->seen);
    fsdp_buf_free(&replicas->firsts);
}
