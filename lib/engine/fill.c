#include "engine/fill.h"

#include "engine/checkpoint.h"

#include <stdlib.h>
#include <string.h>

static void describe(fsdp_run *run, const fsdp_sink *sink, const fsdp_item *item, size_t index)
{
    const fsdp_region *region = ((const fsdp_want *)item->target)->region;

    *run = (fsdp_run){.box = region->box, .first = region->first, .count = region->count};
}

static void *place_of(fsdp_sink *sink, const fsdp_window *window)
{
    const fsdp_want *want = window->item->target;

    return (char *)want->region->data + window->first * fsdp_tensor_element_size(want->tensor);
}

static fsdp_status compare(fsdp_sink *sink, const fsdp_window *window, fsdp_error *err)
{
    if (memcmp(place_of(sink, window), window->data, window->size) != 0)
        ((fsdp_want *)window->item->target)->differs = true;
    return FSDP_OK;
}

static fsdp_status run(const fsdp_sink_ops *ops, fsdp_job *job, fsdp_want *wants, size_t count,
                       fsdp_error *err)
{
    fsdp_sink sink = {
        .ops = ops, .items = calloc(count + 1, sizeof(fsdp_item)), .item_count = count};
    fsdp_status st;

    if (!sink.items)
        return fsdp_fail_memory(err);
    for (size_t i = 0; i < count; i++)
        sink.items[i] = (fsdp_item){.tensor = wants[i].tensor, .run_count = 1, .target = &wants[i]};
    job->sink = &sink;
    st = fsdp_execute(job, err);
    job->sink = NULL;
    free(sink.items);
    return st;
}

fsdp_status fsdp_fill(fsdp_job *job, fsdp_want *wants, size_t count, fsdp_error *err)
{
    static const fsdp_sink_ops ops = {.describe = describe, .lend = place_of};

    return run(&ops, job, wants, count, err);
}

fsdp_status fsdp_fill_compare(fsdp_job *job, fsdp_want *wants, size_t count, fsdp_error *err)
{
    static const fsdp_sink_ops ops = {.describe = describe, .write = compare};

    return run(&ops, job, wants, count, err);
}

fsdp_status fsdp_read(void *data, fsdp_checkpoint *checkpoint, const fsdp_node *tensor,
                      const uint64_t *offset, const uint64_t *extent,
                      const fsdp_resources *resources, fsdp_error *err)
{
    const fsdp_catalog *catalog = &checkpoint->source.catalog;
    const fsdp_tensor_info *info = fsdp_node_tensor(tensor);
    fsdp_job job = {.source = &checkpoint->source, .resources = resources};
    fsdp_region region = {.data = data};

    if (!info || tensor->tensor->id >= catalog->tensor_count ||
        catalog->tensors[tensor->tensor->id] != tensor->tensor)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "the node is not a tensor of %s",
                         job.source->path);
    region.box = fsdp_box_make(info->ndim, offset, extent ? extent : info->shape);
    for (size_t d = 0; !extent && d < info->ndim; d++)
        region.box.extent[d] -= fsdp_min(region.box.offset[d], info->shape[d]);
    if (!fsdp_box_fits(&region.box, info->shape))
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "%s lies outside '%s', which is %s",
                         fsdp_show_box(&region.box).text, info->name,
                         fsdp_show_tensor(tensor->tensor).text);
    region.count = fsdp_box_volume(&region.box);
    if (region.count > 0 && !data)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "no memory was given to read '%s' into",
                         info->name);
    return fsdp_fill(&job, &(fsdp_want){.tensor = tensor->tensor, .region = &region}, 1, err);
}
