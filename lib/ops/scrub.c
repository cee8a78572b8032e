#include "ops/scrub.h"

#include "ops/partition.h"
#include "ops/stats_sink.h"
#include "tensor/dtype.h"
#include "tree/serialize_report.h"

#include <stdlib.h>

/* Makes `a` cover `b` too, if the two are one range with one cause. */
static bool absorb(fsdp_damaged_range *a, const fsdp_damaged_range *b)
{
    if (a->where.tensor != b->where.tensor || a->where.piece != b->where.piece ||
        a->cause != b->cause || b->where.begin > a->where.end || a->where.begin > b->where.end)
        return false;
    a->where.begin = fsdp_min(a->where.begin, b->where.begin);
    a->where.end = fsdp_max(a->where.end, b->where.end);
    return true;
}

static void note_damage(void *context, const fsdp_damage *damage, const char *cause)
{
    fsdp_scrub *s = context;
    size_t count = s->ranges.size / sizeof(fsdp_damaged_range);
    fsdp_damaged_range found = {.where = *damage};

    s->is_damaged[damage->tensor->id] = true;
    if (fsdp_intern(&found.cause, &s->causes, cause, strlen(cause), NULL) != FSDP_OK)
        s->ranges.failed = true;
    else if (count == 0 || !absorb((fsdp_damaged_range *)s->ranges.data + count - 1, &found))
        fsdp_buf_add(&s->ranges, &found, sizeof found);
}

static int by_place(const void *left, const void *right)
{
    const fsdp_damage *a = &((const fsdp_damaged_range *)left)->where,
                      *b = &((const fsdp_damaged_range *)right)->where;

    if (a->tensor != b->tensor)
        return fsdp_order(a->tensor->id, b->tensor->id);
    return a->piece != b->piece ? fsdp_order(a->piece, b->piece) : fsdp_order(a->begin, b->begin);
}

fsdp_status fsdp_scrub_sort(size_t *count, fsdp_scrub *scrub, fsdp_error *err)
{
    fsdp_damaged_range *ranges = (fsdp_damaged_range *)scrub->ranges.data;
    size_t found = scrub->ranges.size / sizeof *ranges;

    *count = 0;
    if (found > 0)
        qsort(ranges, found, sizeof *ranges, by_place);
    for (size_t i = 0; i < found; i++)
        if (*count == 0 || !absorb(&ranges[*count - 1], &ranges[i]))
            ranges[(*count)++] = ranges[i];
    return fsdp_buf_check(&scrub->ranges, err);
}

fsdp_status fsdp_scrub_init(fsdp_scrub *scrub, fsdp_checkpoint *checkpoint)
{
    size_t count = checkpoint->source.catalog.tensor_count;

    fsdp_operation_init(&scrub->op, checkpoint, NULL, true);
    scrub->checkpoint = checkpoint;
    for (size_t i = 0; i < count; i++)
        scrub->op.total_bytes += checkpoint->source.catalog.tensors[i]->info.bytes;
    scrub->op.job.checksum = true;
    scrub->op.job.on_damage = note_damage;
    scrub->op.job.context = scrub;
    scrub->tensors = fsdp_arena_alloc(&scrub->arena, count, sizeof *scrub->tensors);
    scrub->is_damaged = fsdp_arena_alloc(&scrub->arena, count, sizeof *scrub->is_damaged);
    return scrub->tensors && scrub->is_damaged ? FSDP_OK : fsdp_fail_memory(&scrub->op.group.err);
}

/* The ranges move to the result, so that rank 0 merges its own like any other's. */
static void serialize(fsdp_buf *result, fsdp_scrub *s, const fsdp_sink *sink)
{
    const fsdp_damaged_range *ranges = (const fsdp_damaged_range *)s->ranges.data;

    fsdp_buf_u64(result, sink->item_count);
    for (const fsdp_item *item = sink->items; item < sink->items + sink->item_count; item++) {
        fsdp_running_stats stats =
            item->target ? fsdp_stats_sink_total(item) : (fsdp_running_stats){0};

        fsdp_buf_u64(result, item->tensor->id);
        fsdp_buf_add(result, &(fsdp_scrubbed){item->crc, stats.nan, stats.inf, stats.first_bad},
                     sizeof(fsdp_scrubbed));
    }
    fsdp_buf_u64(result, s->ranges.size / sizeof *ranges);
    for (size_t i = 0; i < s->ranges.size / sizeof *ranges; i++) {
        fsdp_buf_u64(result, ranges[i].where.tensor->id);
        fsdp_buf_u64(result, ranges[i].where.piece);
        fsdp_buf_u64(result, ranges[i].where.begin);
        fsdp_buf_u64(result, ranges[i].where.end);
        fsdp_put_string(result, fsdp_interned_text(&s->causes, ranges[i].cause));
    }
    result->failed |= s->ranges.failed;
    s->ranges.size = 0;
}

fsdp_status fsdp_scrub_work(fsdp_buf *result, void *context, fsdp_error *err)
{
    fsdp_scrub *s = context;
    fsdp_sink_partition ours;
    fsdp_sink all;
    fsdp_status st = fsdp_stats_sink_init(&all, &s->arena, &s->checkpoint->source.catalog,
                                          s->counts_not_finite ? fsdp_dtype_is_float : NULL, err);

    if (st != FSDP_OK)
        return st;
    fsdp_partition_sink(&ours, &all, &s->op.group);
    st = fsdp_operation_execute(&s->op, &ours.sink, err);
    serialize(result, s, &ours.sink);
    return st;
}

static bool take_tensor(fsdp_scrub *s, fsdp_cursor *in)
{
    uint64_t id = fsdp_take_u64(in);
    fsdp_scrubbed part, *total;

    fsdp_take_copy(&part, in, sizeof part);
    if (in->failed || id >= s->checkpoint->source.catalog.tensor_count)
        return false;
    total = &s->tensors[id];
    if (total->nan + total->inf == 0) /* the partitions come in order */
        total->first_bad = part.first_bad;
    total->crc ^= part.crc;
    total->nan += part.nan;
    total->inf += part.inf;
    return true;
}

static bool take_range(fsdp_scrub *s, fsdp_cursor *in)
{
    const fsdp_catalog *catalog = &s->checkpoint->source.catalog;
    uint64_t id = fsdp_take_u64(in), piece = fsdp_take_u64(in);
    uint64_t begin = fsdp_take_u64(in), end = fsdp_take_u64(in);
    const char *cause = fsdp_take_string(in);

    if (!cause || id >= catalog->tensor_count || piece >= catalog->tensors[id]->layout->count)
        return false;
    note_damage(s, &(fsdp_damage){catalog->tensors[id], piece, begin, end}, cause);
    return true;
}

bool fsdp_scrub_merge(void *context, fsdp_cursor *result)
{
    bool is_sound = true;

    for (uint64_t left = fsdp_take_u64(result); is_sound && left > 0; left--)
        is_sound = take_tensor(context, result);
    for (uint64_t left = fsdp_take_u64(result); is_sound && left > 0; left--)
        is_sound = take_range(context, result);
    return is_sound;
}

fsdp_status fsdp_scrub_check_fingerprint(const fsdp_scrub *scrub, size_t id, fsdp_error *err)
{
    const fsdp_source *source = &scrub->checkpoint->source;
    fsdp_item item = {.tensor = source->catalog.tensors[id],
                      .crc = scrub->tensors[id].crc,
                      .damaged = scrub->is_damaged[id]};

    return fsdp_check_fingerprint(source, &item, err);
}

fsdp_status fsdp_scrub_end(fsdp_report **out, fsdp_scrub *scrub, fsdp_status st, fsdp_error *err)
{
    fsdp_buf_free(&scrub->ranges);
    fsdp_interner_free(&scrub->causes);
    fsdp_arena_free(&scrub->arena);
    return fsdp_operation_end(out, &scrub->op, st, err);
}
