/* Reading a box of one stored tensor into the caller's memory. */
#include "checkpoint/checkpoint.h"
#include "copy/memory_sink.h"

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
    return fsdp_read_into_memory(
        &job, &(fsdp_read_item){.tensor = tensor->tensor, .region = &region}, 1, err);
}
