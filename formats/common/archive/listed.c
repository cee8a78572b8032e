#include "formats/common/archive/listed.h"

#include "formats/common/archive/archive.h"
#include "formats/common/pickle/emit.h"
#include "tree/holders.h"
#include "tree/repr.h"

#include <string.h>

static void emit_under(fsdp_buf *out, fsdp_buf *name, const fsdp_node *node, bool is_root)
{
    if (node->type == FSDP_NODE_PER_RANK) {
        fsdp_emit_text(out, name->data, name->size);
        fsdp_emit_op(out, OP_MARK);
        fsdp_emit_string(out, fsdp_role_name(fsdp_node_role(node)));
        fsdp_emit_int(out, (int64_t)node->items.count);
        fsdp_emit_op(out, OP_TUPLE);
        return;
    }
    for (size_t i = 0; i < fsdp_node_count(node); i++) {
        size_t before;

        if (!fsdp_node_is_container(node->items.values[i]))
            continue;
        before = fsdp_name_enter(name, node, i, is_root);
        emit_under(out, name, node->items.values[i], false);
        name->size = before;
    }
}

void fsdp_listed_emit(fsdp_buf *out, const fsdp_node *root)
{
    fsdp_buf name = {0}, items = {0};

    emit_under(&items, &name, root, true);
    if (items.size > 0) {
        fsdp_buf_add(out, (unsigned char[]){OP_EMPTY_DICT, OP_MARK}, 2);
        fsdp_buf_add(out, items.data, items.size);
        fsdp_emit_op(out, OP_SETITEMS);
    }
    out->failed |= name.failed || items.failed;
    fsdp_buf_free(&name);
    fsdp_buf_free(&items);
}

typedef struct {
    fsdp_arena *arena;
    fsdp_interner names;
    fsdp_buf records; /* of fsdp_py *, by the numbers in `names` */
    fsdp_buf name;
    size_t gaps_left; /* a few bytes could claim a million ranks for each of many names */
} restorer;

static void mark_per_rank(fsdp_node *node)
{
    if (node->type == FSDP_NODE_TENSOR)
        node->tensor->info.placement = FSDP_PER_RANK;
    for (size_t i = 0; i < fsdp_node_count(node); i++)
        mark_per_rank(node->items.values[i]);
}

/* DCP drops empty dicts, which leaves a list short, or a dict by position. */
static fsdp_node *item_of(const fsdp_node *list, size_t rank)
{
    if (list->type == FSDP_NODE_DICT)
        return fsdp_dict_get(list, &(fsdp_node){.type = FSDP_NODE_INT, .integer = (int64_t)rank});
    return rank < list->items.count ? list->items.values[rank] : NULL;
}

static fsdp_status restore(fsdp_node *list, restorer *r, const fsdp_py *record, fsdp_error *err)
{
    const char *role = fsdp_py_string(fsdp_py_item(record, 0));
    fsdp_node made = {.type = FSDP_NODE_PER_RANK};
    uint64_t ranks;
    size_t found = 0;

    if (!role || !fsdp_py_size(&ranks, fsdp_py_item(record, 1)) || ranks < list->items.count ||
        ranks - list->items.count > r->gaps_left || ranks == 0)
        return fsdp_damaged(err, "the record of the per-rank entry '%s' is malformed",
                            fsdp_buf_string(&r->name));
    r->gaps_left -= ranks - list->items.count;
    for (size_t rank = 0; rank < ranks; rank++) {
        fsdp_node *item = item_of(list, rank);

        found += item != NULL;
        if (!fsdp_node_add(r->arena, &made, NULL,
                           item ? item : fsdp_node_new(r->arena, FSDP_NODE_DICT)))
            return fsdp_fail_memory(err);
    }
    if (found < list->items.count) /* a dict that has the same dotted name */
        return FSDP_OK;
    if (strcmp(role, fsdp_role_name(FSDP_ROLE_RNG)) == 0) {
        if (!fsdp_holders_add(&made.holders, r->arena,
                              (fsdp_rank_range){0, ranks, FSDP_HELD_WHOLE}))
            return fsdp_fail_memory(err);
        made.holders->role = FSDP_ROLE_RNG;
        made.holders->world_size = ranks;
    }
    *list = made;
    mark_per_rank(list);
    return FSDP_OK;
}

static fsdp_status restore_under(fsdp_node *node, restorer *r, bool is_root, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    for (size_t i = 0, number; st == FSDP_OK && i < node->items.count; i++) {
        fsdp_node *child = node->items.values[i];
        size_t before;

        if (!fsdp_node_is_container(child))
            continue;
        before = fsdp_name_enter(&r->name, node, i, is_root);
        st = fsdp_interned(&number, &r->names, r->name.data, r->name.size)
                 ? restore(child, r, ((const fsdp_py **)r->records.data)[number], err)
                 : restore_under(child, r, false, err);
        r->name.size = before;
    }
    return st;
}

fsdp_status fsdp_listed_restore(fsdp_node *root, fsdp_arena *arena, const fsdp_py *names,
                                fsdp_error *err)
{
    const fsdp_py *dict = fsdp_py_as_dict(names);
    restorer r = {.arena = arena, .gaps_left = FSDP_MAX_FILES};
    fsdp_status st = FSDP_OK;

    for (size_t i = 0, number; st == FSDP_OK && dict && i < dict->items.count; i += 2) {
        const fsdp_py *name = dict->items.at[i];
        size_t known = r.names.count;

        if (fsdp_py_string(name))
            st = fsdp_intern(&number, &r.names, name->text.data, name->text.size, err);
        if (r.names.count > known)
            fsdp_buf_add(&r.records, &dict->items.at[i + 1], sizeof(fsdp_py *));
    }
    if (st == FSDP_OK)
        st = fsdp_buf_check(&r.records, err);
    if (st == FSDP_OK && r.records.data && fsdp_node_is_container(root))
        st = restore_under(root, &r, true, err);
    if (st == FSDP_OK)
        st = fsdp_buf_check(&r.name, err);
    fsdp_interner_free(&r.names);
    fsdp_buf_free(&r.records);
    fsdp_buf_free(&r.name);
    return st;
}

fsdp_status fsdp_listed_restore_from(fsdp_node *root, fsdp_arena *arena, const fsdp_zip *zip,
                                     fsdp_error *err)
{
    fsdp_arena graph = {0};
    fsdp_buf bytes = {0};
    fsdp_zip_entry entry;
    fsdp_pickle pickle;
    fsdp_status st;

    if (!fsdp_zip_has(zip, FSDP_LISTED_NAME))
        return FSDP_OK;
    st = fsdp_zip_find(&entry, zip, FSDP_LISTED_NAME, err);
    if (st == FSDP_OK)
        st = fsdp_zip_load(&bytes, zip->range, &entry, FSDP_MAX_PICKLE_SIZE, err);
    if (st == FSDP_OK)
        st = fsdp_unpickle(&pickle, &graph, bytes.data, bytes.size, err);
    if (st == FSDP_OK)
        st = fsdp_listed_restore(root, arena, pickle.root, err);
    fsdp_arena_free(&graph);
    fsdp_buf_free(&bytes);
    return st;
}
