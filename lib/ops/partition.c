#include "ops/partition.h"

/* Where a rank's partition of `total` begins. */
static uint64_t border(const fsdp_group *group, size_t rank, uint64_t total)
{
    return total / group->size * rank + total % group->size * rank / group->size;
}

fsdp_partition fsdp_partition_evenly(const fsdp_group *group, size_t count)
{
    return (fsdp_partition){border(group, group->rank, count),
                            border(group, group->rank + 1, count)};
}

fsdp_partition fsdp_partition_by_size(const fsdp_group *group, const uint64_t *sizes, size_t count)
{
    uint64_t total = 0, before = 0, stride;
    fsdp_partition ours = {0};

    for (size_t i = 0; i < count; i++)
        total += sizes[i];
    stride = total / group->size + 1;
    for (size_t i = 0; i < count; before += sizes[i++]) {
        size_t owner = i == 0 ? 0 : fsdp_min((before + sizes[i] / 2) / stride, group->size - 1);

        ours.first += owner < group->rank;
        ours.end += owner <= group->rank;
    }
    return ours;
}

typedef struct {
    size_t item;
    uint64_t element;
} cut;

/* A tied tensor is read once for each name. Only one of those readings may be in parts, since
 * nothing says which reading an fsdp_partial belongs to. */
static bool reads_again(const fsdp_sink *sink, const fsdp_item *item)
{
    for (const fsdp_item *earlier = sink->items; earlier < item; earlier++)
        if (earlier->tensor == item->tensor || (item->other && earlier->other == item->other))
            return true;
    return item->tensor == item->other;
}

/* The elements that stay together. */
static uint64_t grain_of(const fsdp_sink *sink, const fsdp_item *item)
{
    const fsdp_tensor *a = item->tensor, *b = item->other ? item->other : a;

    if (a->sequential || b->sequential || reads_again(sink, item))
        return a->info.elements;
    return FSDP_WINDOW_SIZE / fsdp_max(fsdp_tensor_element_size(a), fsdp_tensor_element_size(b));
}

/* The cut nearest to a byte of the items, end to end. */
static cut cut_near(const fsdp_sink *sink, uint64_t byte)
{
    for (size_t i = 0; i < sink->item_count; i++) {
        const fsdp_item *item = &sink->items[i];
        uint64_t wanted, grain, below, above;

        if (byte == 0)
            return (cut){i, 0};
        if (byte >= item->tensor->info.bytes) {
            byte -= item->tensor->info.bytes;
            continue;
        }
        wanted = byte / fsdp_tensor_element_size(item->tensor);
        grain = grain_of(sink, item);
        below = wanted / grain * grain;
        above = fsdp_min(below + grain, item->tensor->info.elements);
        if (wanted - below <= above - wanted)
            return (cut){i, below};
        return above < item->tensor->info.elements ? (cut){i, above} : (cut){i + 1, 0};
    }
    return (cut){sink->item_count, 0};
}

static void describe(fsdp_run *run, const fsdp_sink *sink, const fsdp_item *item, size_t index)
{
    const fsdp_sink_partition *ours = (const fsdp_sink_partition *)sink;

    if (ours->whole->ops->describe)
        ours->whole->ops->describe(run, ours->whole, item, index);
    if (item == &sink->items[sink->item_count - 1])
        run->count = fsdp_min(run->count, ours->end);
    if (item == sink->items) {
        run->first = ours->first;
        run->count -= ours->first;
    }
}

static fsdp_status pass_on(fsdp_sink *sink, const fsdp_window *window, fsdp_error *err)
{
    const fsdp_sink_partition *ours = (const fsdp_sink_partition *)sink;
    fsdp_window in_whole = *window;

    if (window->item == sink->items)
        in_whole.first += ours->first;
    return ours->whole->ops->write(ours->whole, &in_whole, err);
}

void fsdp_partition_sink(fsdp_sink_partition *out, fsdp_sink *whole, const fsdp_group *group)
{
    static const fsdp_sink_ops ops = {.describe = describe, .write = pass_on};
    cut from, to = {whole->item_count, 0};
    uint64_t total = 0;

    for (size_t i = 0; i < whole->item_count; i++)
        total += whole->items[i].tensor->info.bytes;
    from = cut_near(whole, border(group, group->rank, total));
    if (group->rank + 1 < group->size)
        to = cut_near(whole, border(group, group->rank + 1, total));
    *out = (fsdp_sink_partition){.sink = {.ops = &ops,
                                          .items = whole->items + from.item,
                                          .item_count = to.item - from.item + (to.element > 0)},
                                 .whole = whole,
                                 .first = from.element,
                                 .end = to.element > 0 ? to.element : UINT64_MAX,
                                 .total_bytes = total};
}
