/* A collective save, in four rounds:
 *
 *  1. All ranks ask for the same thing.
 *  2. Rank 0 hears what each rank holds, plans the checkpoint, begins the commit, and announces
 *     the plan. Each rank then writes its shard, straight from the trainer's memory.
 *  3. All have written. This is a round of its own because it can take long: a rank that gave up
 *     waiting in it is missed in the next, before anything is committed.
 *  4. Rank 0 hears each shard's receipt and checksums, commits, and announces the fingerprint.
 *
 * Only rank 0 ever deletes: a rank that has lost touch cannot know that the commit failed. */
#include "comm/rounds.h"
#include "core/abi.h"
#include "engine/commit.h"
#include "engine/recognise.h"
#include "state/assign.h"
#include "state/snapshot.h"
#include "state/wire.h"

#include <math.h>
#include <string.h>

/* How long a new file may take to show on another node. NFS caches a directory for a minute. */
#define MAX_VISIBILITY_SECONDS 90.0

typedef struct {
    fsdp_group group;
    const char *path;
    fsdp_save_options options;
    const fsdp_format *format;
    fsdp_report report;

    fsdp_catalog own;
    fsdp_source source; /* the planned catalog, over our memory */
    fsdp_target target;
    fsdp_sink *sink;
    uint64_t *crcs;

    /* Rank 0's. */
    fsdp_union all;
    fsdp_commit commit;
    fsdp_buf receipts;
} saving;

static fsdp_status check_request(saving *s, const fsdp_state *state, fsdp_error *err)
{
    fsdp_status st;

    if (!s->path || !*s->path)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "the checkpoint's path is empty");
    if (s->options.kind != FSDP_KIND_SHARDED && s->options.kind != FSDP_KIND_LOCAL)
        return fsdp_fail(
            err, FSDP_ERR_UNSUPPORTED,
            "a save is sharded or local; for one full file, merge the saved checkpoint");
    st = fsdp_choose_writer(&s->format, NULL, s->path, true, s->options.compression, err);
    return st == FSDP_OK ? fsdp_snapshot(&s->own, state, err) : st;
}

static fsdp_status agree_on_request(saving *s, fsdp_status st)
{
    const fsdp_save_options *options = &s->options;
    fsdp_buf call = {0};

    if (st == FSDP_OK) {
        fsdp_buf_printf(&call, "save %s (%s%s%s", s->path, fsdp_kind_name(options->kind),
                        options->compression == FSDP_COMPRESS_ZSTD ? ", zstd" : "",
                        options->flags & FSDP_SAVE_OVERWRITE ? ", overwrite" : "");
        if (options->step)
            fsdp_buf_printf(&call, ", step %" PRId64, *options->step);
        fsdp_buf_text(&call, ", fsdp-ckpt " FSDP_VERSION ")");
    }
    st = fsdp_agree_on(&s->group, st, &call);
    fsdp_buf_free(&call);
    return st;
}

static fsdp_status take_tree(void *context, size_t rank, fsdp_cursor payload, fsdp_error *err)
{
    fsdp_catalog theirs = {0};
    fsdp_status st = fsdp_wire_read(&theirs, &payload, err);

    if (st == FSDP_OK)
        st = fsdp_union_add(&((saving *)context)->all, &theirs, err);
    fsdp_catalog_free(&theirs);
    return st;
}

static fsdp_status make_plan(fsdp_buf *out, saving *s, fsdp_error *err)
{
    fsdp_status st = fsdp_union_close(&s->all, err);

    if (st == FSDP_OK)
        st = fsdp_assign(&s->all, err);
    if (st == FSDP_OK)
        st = fsdp_commit_begin(&s->commit, s->path, s->format->scheme,
                               s->options.flags & FSDP_SAVE_OVERWRITE, err);
    if (st != FSDP_OK)
        return st;
    fsdp_buf_add(out, &s->commit.id, sizeof s->commit.id);
    fsdp_wire_write(out, &s->all.catalog);
    return FSDP_OK;
}

static fsdp_status agree_on_plan(fsdp_buf *plan, saving *s)
{
    fsdp_buf tree = {0};
    fsdp_status st;

    fsdp_wire_write(&tree, &s->own);
    st = fsdp_collect(&s->group, FSDP_OK, &tree, take_tree, s);
    if (st == FSDP_OK && s->group.rank == 0)
        st = make_plan(plan, s, &s->group.err);
    fsdp_union_free(&s->all);
    fsdp_buf_free(&tree);
    return fsdp_announce(&s->group, st, plan);
}

/* Points the planned tensors at our memory. Our tree is part of the planned one. */
static void attach(const fsdp_node *planned, const fsdp_node *own, size_t rank)
{
    if (own->type == FSDP_NODE_TENSOR) {
        planned->tensor->layout = own->tensor->layout;
        planned->tensor->stored = own->tensor->stored;
        return;
    }
    if (fsdp_node_is_leaf(own))
        return;
    for (size_t i = 0; i < own->items.count; i++)
        attach(own->items.keys ? fsdp_dict_get(planned, own->items.keys[i])
                               : planned->items.values[own->type == FSDP_NODE_PER_RANK ? rank : i],
               own->items.values[i], rank);
}

static fsdp_status adopt_plan(saving *s, fsdp_cursor plan, fsdp_error *err)
{
    fsdp_catalog *catalog = &s->source.catalog;
    const char *id = fsdp_take(&plan, sizeof(fsdp_save_id));
    fsdp_status st = fsdp_wire_read(catalog, &plan, err);
    const fsdp_layout **layouts;

    if (st == FSDP_OK)
        st = fsdp_catalog_index(catalog, err);
    if (st != FSDP_OK)
        return st;
    layouts = fsdp_arena_alloc(&catalog->arena, catalog->tensor_count, sizeof(fsdp_layout *));
    s->crcs = fsdp_arena_alloc(&catalog->arena, catalog->tensor_count, sizeof *s->crcs);
    if (!layouts || !s->crcs)
        return fsdp_fail_memory(err);
    for (size_t i = 0; i < catalog->tensor_count; i++)
        layouts[i] = catalog->tensors[i]->layout;
    attach(catalog->root, s->own.root, s->group.rank);
    catalog->has_step = s->options.step != NULL;
    catalog->step = s->options.step ? *s->options.step : 0;
    s->target = (fsdp_target){.path = s->path,
                              .catalog = catalog,
                              .layouts = layouts,
                              .kind = s->options.kind,
                              .world_size = s->group.size,
                              .first_shard = s->group.rank,
                              .shard_count = 1,
                              .compression = s->options.compression,
                              .report = &s->report};
    memcpy(s->target.save_id.text, id, FSDP_SAVE_ID_SIZE);
    return FSDP_OK;
}

/* Appends to `account` what each tensor's CRC gets from this shard, and then the receipt. */
static fsdp_status write_shard(fsdp_buf *account, saving *s, fsdp_error *err)
{
    fsdp_job job = {.source = &s->source, .resources = s->options.resources, .checksum = true};
    fsdp_status st = fsdp_commit_await(s->path, s->format->scheme, &s->target.save_id,
                                       fmin(s->group.timeout / 2, MAX_VISIBILITY_SECONDS), err);

    if (st == FSDP_OK)
        st = s->format->create(&s->sink, &s->target, err);
    job.sink = s->sink;
    if (st == FSDP_OK)
        st = fsdp_execute(&job, err);
    if (st != FSDP_OK)
        return st;
    s->report.summary.bytes = job.bytes;
    fsdp_buf_u64(account, s->sink->item_count);
    for (size_t i = 0; i < s->sink->item_count; i++) {
        fsdp_buf_u64(account, s->sink->items[i].tensor->id);
        fsdp_buf_u64(account, s->sink->items[i].crc);
    }
    return s->sink->ops->finish(account, s->sink, NULL, err);
}

static fsdp_status take_account(void *context, size_t rank, fsdp_cursor payload, fsdp_error *err)
{
    saving *s = context;

    for (uint64_t count = fsdp_take_u64(&payload); count > 0; count--) {
        uint64_t id = fsdp_take_u64(&payload), crc = fsdp_take_u64(&payload);

        if (payload.failed || id >= s->source.catalog.tensor_count)
            return fsdp_fail(err, FSDP_ERR_COMM, "the message from rank %zu is garbled", rank);
        s->crcs[id] ^= crc;
    }
    fsdp_buf_add(&s->receipts, payload.at, payload.left);
    return fsdp_buf_check(&s->receipts, err);
}

static fsdp_status commit(fsdp_buf *outcome, saving *s, fsdp_error *err)
{
    fsdp_buf marker = {0};
    uint64_t fingerprint;
    fsdp_status st;

    fsdp_catalog_fingerprint(&fingerprint, &s->source.catalog, s->crcs);
    fsdp_buf_u64(outcome, fingerprint);
    st = fsdp_buf_check(outcome, err);
    if (st == FSDP_OK)
        st = s->sink->ops->seal(&marker, s->sink, s->crcs, &s->receipts, err);
    if (st == FSDP_OK)
        st = fsdp_commit_publish(&s->commit, &marker, err);
    fsdp_buf_free(&marker);
    return st;
}

/* A failed save is cleared away before anyone hears of it, and perhaps tries again. */
static fsdp_status announce_outcome(saving *s, fsdp_status st, fsdp_buf *payload)
{
    if (st != FSDP_OK)
        fsdp_commit_end(&s->commit);
    return fsdp_announce(&s->group, st, payload);
}

static fsdp_status write_and_commit(saving *s, const fsdp_buf *plan)
{
    fsdp_buf account = {0}, outcome = {0};
    fsdp_status st = adopt_plan(s, fsdp_cursor_over(plan->data, plan->size), &s->group.err);
    fsdp_cursor result;

    if (st == FSDP_OK)
        st = write_shard(&account, s, &s->group.err);
    st = announce_outcome(s, fsdp_collect(&s->group, st, NULL, NULL, NULL), NULL);
    if (st == FSDP_OK) {
        st = fsdp_collect(&s->group, FSDP_OK, &account, take_account, s);
        if (st == FSDP_OK && s->group.rank == 0)
            st = commit(&outcome, s, &s->group.err);
        st = announce_outcome(s, st, &outcome);
    }

    result = fsdp_cursor_over(outcome.data, outcome.size);
    s->report.summary.has_fingerprint = true;
    s->report.summary.fingerprint = fsdp_take_u64(&result);
    fsdp_report_count(&s->report, &s->source.catalog);
    fsdp_buf_free(&account);
    fsdp_buf_free(&outcome);
    return st;
}

fsdp_status fsdp_save(fsdp_report **out, fsdp_comm *comm, const char *path, const fsdp_state *state,
                      const fsdp_save_options *options, fsdp_error *err)
{
    saving s = {
        .path = path, .source = {.ops = &fsdp_memory_ops, .path = path}, .all.report = &s.report};
    fsdp_buf plan = {0};
    fsdp_status st = fsdp_import_options(&s.options, sizeof s.options, options, FSDP_SAVE_OVERWRITE,
                                         &s.group.err);

    st = fsdp_group_init(&s.group, comm, s.options.timeout, st);
    if (st == FSDP_OK)
        st = check_request(&s, state, &s.group.err);
    st = agree_on_request(&s, st);
    if (st == FSDP_OK)
        st = agree_on_plan(&plan, &s);
    if (st == FSDP_OK)
        st = write_and_commit(&s, &plan);

    if (s.sink)
        s.sink->ops->release(s.sink);
    fsdp_commit_end(&s.commit);
    fsdp_buf_free(&s.receipts);
    fsdp_buf_free(&plan);
    fsdp_catalog_free(&s.source.catalog);
    fsdp_catalog_free(&s.own);
    if (st != FSDP_OK)
        fsdp_error_set(err, st, "%s", s.group.err.message);
    return fsdp_report_deliver(out, &s.report, st, err);
}
