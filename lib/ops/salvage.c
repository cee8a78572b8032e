/* Salvage: read everything, and drop from the open checkpoint whatever does not check. A writer
 * must know its tensors before the first byte moves, so this is a job of its own. */
#include "ops/operation.h"
#include "ops/partition.h"
#include "ops/stats_sink.h"
#include "tree/holders.h"
#include "tree/serialize_report.h"

typedef struct {
    uint64_t crc;
    const char *cause; /* the first damage that was found, if any */
    const char *file;
} reading;

typedef struct {
    fsdp_operation team;
    fsdp_checkpoint *checkpoint;
    fsdp_arena arena;
    reading *readings; /* by tensor id */
    fsdp_buf lost;     /* a byte for each tensor id */
    bool out_of_memory;
} salvage;

static void keep_cause(salvage *s, reading *r, const char *cause, const char *file)
{
    if (r->cause || !cause)
        return;
    r->cause = fsdp_arena_string(&s->arena, cause);
    r->file = file ? fsdp_arena_string(&s->arena, file) : NULL;
    s->out_of_memory |= !r->cause;
}

static void note_damage(void *context, const fsdp_damage *damage, const char *cause)
{
    salvage *s = context;
    const fsdp_tensor *tensor = damage->tensor;
    const char *file =
        fsdp_checkpoint_file(s->checkpoint, fsdp_layout_file(tensor->layout, damage->piece));
    fsdp_error text;

    fsdp_error_set(&text, FSDP_ERR_DAMAGED, "%s: %s", file, cause);
    keep_cause(s, &s->readings[tensor->id], text.message, file);
}

/* An account has a reading for each tensor of this rank's share. */
static void move_readings(fsdp_buf *account, salvage *s, const fsdp_sink *sink)
{
    account->failed |= s->out_of_memory;
    fsdp_buf_u64(account, sink->item_count);
    for (const fsdp_item *item = sink->items; item < sink->items + sink->item_count; item++) {
        reading *r = &s->readings[item->tensor->id];

        fsdp_buf_u64(account, item->tensor->id);
        fsdp_buf_u64(account, item->crc);
        fsdp_put_string(account, r->cause);
        fsdp_put_string(account, r->file);
        *r = (reading){0};
    }
}

static bool hear(void *context, fsdp_cursor *account)
{
    salvage *s = context;

    for (uint64_t left = fsdp_take_u64(account); left > 0; left--) {
        uint64_t id = fsdp_take_u64(account), crc = fsdp_take_u64(account);
        const char *cause = fsdp_take_string(account), *file = fsdp_take_string(account);

        if (account->failed || id >= s->checkpoint->source.catalog.tensor_count)
            return false;
        s->readings[id].crc ^= crc;
        keep_cause(s, &s->readings[id], cause, file);
    }
    return true;
}

static fsdp_status work(fsdp_buf *account, void *context, fsdp_error *err)
{
    salvage *s = context;
    const fsdp_catalog *catalog = &s->checkpoint->source.catalog;
    fsdp_stats_sink survey = {0};
    fsdp_sink_partition share;
    fsdp_status st = fsdp_stats_sink_init(&survey, catalog, err);

    for (size_t i = 0; st == FSDP_OK && i < catalog->tensor_count; i++)
        st = fsdp_stats_sink_add(&survey, catalog->tensors[i], false, err);
    if (st == FSDP_OK) {
        fsdp_partition_sink(&share, &survey.sink, &s->team.group);
        st = fsdp_operation_execute(&s->team, &share.sink, err);
        move_readings(account, s, &share.sink);
    }
    fsdp_stats_sink_free(&survey);
    return st;
}

/* Returns whether the entry is lost. */
static bool report_entry(salvage *s, const fsdp_entry *entry)
{
    const fsdp_tensor *tensor = fsdp_entry_tensor(entry);
    reading r = tensor ? s->readings[tensor->id] : (reading){0};
    fsdp_finding finding = {.type = FSDP_FOUND_DAMAGE, .name = entry->leaf.name, .file = r.file};

    if (entry->node->type == FSDP_NODE_UNREADABLE)
        r.cause = entry->node->text.data;
    if (r.cause && entry->leaf.ranks > 0)
        fsdp_report_add(&s->team.report, finding, "rank %zu's '%s' is lost: %s", entry->leaf.rank,
                        finding.name, r.cause);
    else if (r.cause)
        fsdp_report_add(&s->team.report, finding, "'%s' is lost: %s", finding.name, r.cause);
    return r.cause != NULL;
}

static fsdp_status conclude(void *context, fsdp_error *err)
{
    salvage *s = context;
    const fsdp_source *source = &s->checkpoint->source;
    const fsdp_catalog *catalog = &source->catalog;
    fsdp_report *report = &s->team.report;
    const fsdp_finding *finding;
    size_t lost = 0;

    for (size_t i = 0; i < catalog->tensor_count; i++) {
        fsdp_item item = {.tensor = catalog->tensors[i], .crc = s->readings[i].crc};
        fsdp_error cause;

        if (fsdp_check_fingerprint(source, &item, &cause) != FSDP_OK)
            keep_cause(s, &s->readings[i], cause.message, NULL);
        fsdp_buf_uint(&s->lost, s->readings[i].cause != NULL, 1);
    }
    for (size_t i = 0; i < catalog->entry_count; i++)
        lost += report_entry(s, &catalog->entries[i]);
    for (size_t i = 0; (finding = fsdp_checkpoint_note(s->checkpoint, i)); i++)
        if (finding->is_problem)
            fsdp_report_add(report, *finding, "%s", finding->message);
    fsdp_report_count(report, catalog);
    if (s->out_of_memory || s->lost.failed || report->findings.failed)
        return fsdp_fail_memory(err);
    if (lost > 0 && lost == catalog->entry_count)
        return fsdp_damaged(err, "%s: nothing that was selected can be salvaged; %s", source->path,
                            fsdp_report_finding(report, 0)->message);
    return FSDP_OK;
}

/* These two take a container with NULL for each item that is lost, and give NULL if all is. */

/* A sequence becomes a dict keyed by position, which keeps the other items' names. */
static fsdp_node *drop_items(salvage *s, fsdp_arena *arena, const fsdp_node *node)
{
    fsdp_node *dict = fsdp_node_new(arena, FSDP_NODE_DICT);

    for (size_t i = 0; dict && i < node->items.count; i++) {
        fsdp_node *key = node->items.keys ? node->items.keys[i]
                                          : fsdp_node_new_int(arena, FSDP_NODE_INT, (int64_t)i);

        if (node->items.values[i] && !fsdp_node_add(arena, dict, key, node->items.values[i]))
            s->out_of_memory = true;
    }
    s->out_of_memory |= !dict;
    if (!dict || dict->items.count == 0)
        return NULL;
    dict->holders = node->holders;
    return dict;
}

/* A rank whose item is lost becomes one that saved nothing there. */
static fsdp_node *drop_ranks(salvage *s, fsdp_arena *arena, fsdp_node *node)
{
    fsdp_holders *left = NULL;
    bool has_any = false;

    for (size_t rank = 0; rank < node->items.count; rank++) {
        fsdp_node **item = &node->items.values[rank];
        fsdp_rank_range own = {rank, 1, fsdp_held_by(node->holders, rank)};

        if (!*item) {
            *item = fsdp_node_new(arena, FSDP_NODE_DICT);
            s->out_of_memory |= !*item;
        } else if (own.held != FSDP_HELD_ABSENT) {
            has_any = true;
            s->out_of_memory |= node->holders && !fsdp_holders_add(&left, arena, own);
        }
    }
    if (left) {
        left->role = node->holders->role;
        left->world_size = node->holders->world_size;
    }
    node->holders = left;
    return has_any ? node : NULL;
}

/* A copy of the containers, with the leaves that are sound. NULL if nothing of the node is left. */
static fsdp_node *keep_sound(salvage *s, fsdp_arena *arena, fsdp_node *node)
{
    fsdp_node *copy, **values;
    bool is_whole = true;

    if (node->type == FSDP_NODE_TENSOR)
        return s->lost.data[node->tensor->id] ? NULL : node;
    if (fsdp_node_is_leaf(node) || node->items.count == 0)
        return node->type == FSDP_NODE_UNREADABLE ? NULL : node;
    copy = fsdp_arena_copy(arena, node, sizeof *node);
    values = fsdp_arena_alloc(arena, node->items.count, sizeof(fsdp_node *));
    if (!copy || !values) {
        s->out_of_memory = true;
        return NULL;
    }
    for (size_t i = 0; i < node->items.count; i++) {
        values[i] = keep_sound(s, arena, node->items.values[i]);
        is_whole &= values[i] != NULL;
    }
    copy->items.values = values;
    if (is_whole)
        return copy;
    return node->type == FSDP_NODE_PER_RANK ? drop_ranks(s, arena, copy)
                                            : drop_items(s, arena, copy);
}

static fsdp_status drop_lost(salvage *s, fsdp_error *err)
{
    fsdp_catalog *catalog = &s->checkpoint->source.catalog;
    fsdp_node *root;

    if (s->lost.size != catalog->tensor_count)
        return fsdp_fail(err, FSDP_ERR_COMM, "the message from rank 0 is garbled");
    root = keep_sound(s, &catalog->arena, catalog->root);
    if (!root || s->out_of_memory)
        return fsdp_fail_memory(err);
    return fsdp_checkpoint_narrow(s->checkpoint, root, err);
}

fsdp_status fsdp_salvage(fsdp_report **out, fsdp_checkpoint *checkpoint,
                         const fsdp_resources *resources, fsdp_error *err)
{
    static const fsdp_operation_ops ops = {.work = work, .hear = hear, .conclude = conclude};
    const fsdp_catalog *catalog = &checkpoint->source.catalog;
    salvage s = {.checkpoint = checkpoint};
    fsdp_error *cause = &s.team.group.err;
    fsdp_status st = FSDP_OK;

    fsdp_operation_init(&s.team, checkpoint, NULL, true);
    for (size_t i = 0; i < catalog->tensor_count; i++)
        s.team.total_bytes += catalog->tensors[i]->info.bytes;
    s.team.job.checksum = true;
    s.team.job.on_damage = note_damage;
    s.team.job.context = &s;
    s.readings = fsdp_arena_alloc(&s.arena, catalog->tensor_count, sizeof *s.readings);
    if (!s.readings)
        st = fsdp_fail_memory(cause);
    else if (!out)
        st = fsdp_fail(cause, FSDP_ERR_ARGUMENT,
                       "salvage names what is lost in a report; ask for one");
    st = fsdp_operation_agree(&s.team, st, resources, "salvage", &(fsdp_buf){0});
    if (st == FSDP_OK)
        st = fsdp_operation_run(&s.team, &ops, &s);
    if (st == FSDP_OK)
        st = fsdp_broadcast(&s.team.group, st, &s.lost);
    if (st == FSDP_OK && s.team.report.summary.problems > 0)
        st = fsdp_agree(&s.team.group, drop_lost(&s, cause));
    fsdp_buf_free(&s.lost);
    fsdp_arena_free(&s.arena);
    return fsdp_operation_end(out, &s.team, st, err);
}
