#include "state/plan/plan.h"

#include "state/plan/assign.h"
#include "tree/serialize.h"
#include "util/crc.h"

#include <string.h>

fsdp_own_piece *fsdp_own_piece_of(const fsdp_tensor *tensor, size_t piece)
{
    const fsdp_own *own = fsdp_own_of(tensor);

    for (size_t i = 0; i < own->count; i++)
        if (own->pieces[i].piece == piece)
            return &own->pieces[i];
    return NULL;
}

static fsdp_download download_from(const fsdp_tensor *tensor, const fsdp_own_piece *own,
                                   uint64_t offset)
{
    return (fsdp_download){own->device, own->data + offset,
                           own->data + fsdp_tensor_piece_bytes(tensor, tensor->layout, own->piece),
                           fsdp_own_of(tensor)->timeout};
}

fsdp_status fsdp_own_piece_visit(const fsdp_tensor *tensor, const fsdp_own_piece *piece,
                                 fsdp_visitor visit, void *context, fsdp_error *err)
{
    return fsdp_download_visit(download_from(tensor, piece, 0), visit, context, err);
}

static const void *lend(fsdp_source *source, const fsdp_tensor *tensor, size_t piece)
{
    const fsdp_own_piece *own = fsdp_own_piece_of(tensor, piece);

    return own && !own->device ? own->data : NULL;
}

static void stop_download(void *download)
{
    fsdp_download_stop(download);
}

/* A worker's next window is on its way from the device while it deals with this one. */
static fsdp_status read_own(fsdp_source *source, fsdp_request *request, fsdp_error *err)
{
    const fsdp_tensor *tensor = request->tensor;
    const fsdp_own_piece *own = fsdp_own_piece_of(tensor, request->piece);
    fsdp_download *download;

    if (!own)
        return fsdp_fail(err, FSDP_ERR_COMM,
                         "this rank was asked for a piece that it does not have");
    if (!own->device || !request->workspace)
        return fsdp_device_read(request->data, own->device, own->data + request->offset,
                                request->size, err);
    download = fsdp_workspace_get(request->workspace, sizeof *download, stop_download);
    if (!download)
        return fsdp_fail_memory(err);
    return fsdp_download_read(request->data, download, download_from(tensor, own, request->offset),
                              request->size, err);
}

static fsdp_status take_tree(void *all, size_t rank, fsdp_cursor payload, fsdp_error *err)
{
    fsdp_catalog theirs = {0};
    fsdp_status st = fsdp_deserialize_catalog(&theirs, &payload, err);

    if (st == FSDP_OK)
        st = fsdp_union_add(all, &theirs, err);
    fsdp_catalog_free(&theirs);
    return st;
}

/* One pass over the ranks' trees. The message is left empty if another is needed. */
static fsdp_status unite(fsdp_buf *message, fsdp_interner *unlike, fsdp_group *group,
                         const fsdp_buf *signature)
{
    fsdp_union all = {.unlike = unlike};
    size_t known = unlike ? unlike->count : 0;
    fsdp_status st = fsdp_gather(group, FSDP_OK, signature, take_tree, &all);

    if (st == FSDP_OK && group->rank == 0 && (!unlike || unlike->count == known)) {
        st = fsdp_union_close(&all, &group->err);
        if (st == FSDP_OK)
            st = fsdp_assign(&all, &group->err);
        if (st == FSDP_OK)
            fsdp_serialize_catalog(message, &all.catalog);
    }
    fsdp_union_free(&all);
    return fsdp_broadcast(group, st, message);
}

static fsdp_status adopt(fsdp_plan *plan, const fsdp_buf *message, fsdp_error *err)
{
    static const fsdp_source_ops ops = {.read = read_own, .lend = lend};
    fsdp_cursor in = fsdp_cursor_over(message->data, message->size);
    fsdp_status st = fsdp_deserialize_catalog(&plan->source.catalog, &in, err);

    plan->source.ops = &ops;
    plan->source.path = "memory";
    plan->crc = fsdp_crc64(0, message->data, message->size);
    return st == FSDP_OK ? fsdp_catalog_index(&plan->source.catalog, err) : st;
}

/* The rounds' status is returned; a failure of this rank's own after them goes to *mine. */
static fsdp_status make_anew(fsdp_status *mine, fsdp_plan *plan, fsdp_group *group,
                             fsdp_buf *signature)
{
    fsdp_buf message = {0};
    fsdp_interner unlike = {0};
    fsdp_status st = FSDP_OK;

    fsdp_plan_free(plan);
    while (st == FSDP_OK && message.size == 0)
        st = unite(&message, plan->keeps_unlike ? &unlike : NULL, group, signature);
    fsdp_interner_free(&unlike);
    if (st == FSDP_OK)
        *mine = adopt(plan, &message, &group->err);
    if (st == FSDP_OK && *mine == FSDP_OK) {
        plan->signature = *signature;
        *signature = (fsdp_buf){0};
    }
    fsdp_buf_free(&message);
    return st;
}

/* Every box that a rank holds is, exactly, one of the planned pieces. */
static size_t piece_for(const fsdp_tensor *planned, const fsdp_box *box)
{
    fsdp_box whole = fsdp_tensor_box(planned);
    uint64_t begin = fsdp_box_begin(&whole, box);
    fsdp_search search = fsdp_layout_search(planned->layout, begin, begin + 1);
    size_t piece = 0;

    while (fsdp_search_next(&piece, &search))
        if (memcmp(fsdp_layout_offset(planned->layout, piece), box->offset,
                   box->ndim * sizeof(uint64_t)) == 0)
            break;
    return piece;
}

static bool attach_tensor(fsdp_arena *arena, const fsdp_tensor *planned, const fsdp_tensor *ours)
{
    const fsdp_memory *memory = fsdp_memory_of(ours);
    fsdp_own *own = fsdp_own_of(planned);

    own->held = memory->held;
    own->pieces = fsdp_arena_alloc(arena, ours->layout->count, sizeof *own->pieces);
    for (size_t i = 0; own->pieces && i < ours->layout->count; i++) {
        fsdp_box box = fsdp_layout_box(ours->layout, i);
        size_t piece = piece_for(planned, &box);

        if (!fsdp_own_piece_of(planned, piece))
            own->pieces[own->count++] =
                (fsdp_own_piece){piece, memory->held->device, memory->pieces[i]};
    }
    return own->pieces != NULL;
}

/* Our tree is part of the planned one, though that may have made an entry of ours per-rank. */
static const fsdp_entry *entry_for(const fsdp_catalog *planned, const fsdp_entry *ours, size_t rank)
{
    fsdp_leaf wanted = ours->leaf;
    size_t at;

    wanted.rank = rank;
    at = fsdp_catalog_seek(planned, &wanted);
    while (planned->by_name[at]->path_hash != ours->path_hash &&
           planned->by_name[at]->leaf.ranks == wanted.ranks)
        at++;
    if (planned->by_name[at]->leaf.ranks > wanted.ranks) {
        wanted.ranks = 1;
        at = fsdp_catalog_seek(planned, &wanted);
    }
    while (planned->by_name[at]->path_hash != ours->path_hash)
        at++;
    return planned->by_name[at];
}

static fsdp_status attach(fsdp_plan *plan, const fsdp_catalog *own, fsdp_group *group)
{
    fsdp_error *err = &group->err;
    fsdp_catalog *planned = &plan->source.catalog;
    fsdp_own *owns;

    fsdp_arena_free(&plan->arena);
    owns = fsdp_arena_alloc(&plan->arena, planned->tensor_count, sizeof *owns);
    plan->entry_of = fsdp_arena_alloc(&plan->arena, own->entry_count, sizeof *plan->entry_of);
    if (!owns || !plan->entry_of)
        return fsdp_fail_memory(err);
    for (size_t i = 0; i < planned->tensor_count; i++) {
        owns[i].timeout = group->timeout;
        planned->tensors[i]->stored = &owns[i];
    }
    for (size_t i = 0; i < own->entry_count; i++) {
        const fsdp_entry *entry = entry_for(planned, &own->entries[i], group->rank);
        const fsdp_tensor *ours = fsdp_entry_tensor(&own->entries[i]);

        plan->entry_of[i] = (size_t)(entry - planned->entries);
        if (ours && !fsdp_own_of(entry->node->tensor)->held &&
            !attach_tensor(&plan->arena, entry->node->tensor, ours))
            return fsdp_fail_memory(err);
    }
    return FSDP_OK;
}

fsdp_status fsdp_plan_update(fsdp_plan *plan, fsdp_group *group, const fsdp_catalog *own)
{
    fsdp_status st, mine = FSDP_OK;
    fsdp_buf signature = {0};
    bool has_changed;

    fsdp_serialize_catalog(&signature, own);
    fsdp_buf_u64(&signature, group->rank);
    fsdp_buf_u64(&signature, group->size);
    fsdp_buf_uint(&signature, plan->keeps_unlike, 1);
    has_changed = signature.failed || signature.size != plan->signature.size ||
                  memcmp(signature.data, plan->signature.data, signature.size) != 0;
    st = fsdp_agree_any(&has_changed, group);
    plan->was_reused = !has_changed;
    if (st == FSDP_OK && !plan->was_reused)
        st = make_anew(&mine, plan, group, &signature);
    fsdp_buf_free(&signature);
    if (st != FSDP_OK)
        return st;
    if (mine == FSDP_OK)
        mine = attach(plan, own, group);
    return fsdp_agree_on(group, mine, "follow the plan %016" PRIx64, plan->crc);
}

void fsdp_plan_free(fsdp_plan *plan)
{
    fsdp_catalog_free(&plan->source.catalog);
    fsdp_buf_free(&plan->signature);
    fsdp_arena_free(&plan->arena);
    *plan = (fsdp_plan){.keeps_unlike = plan->keeps_unlike};
}
