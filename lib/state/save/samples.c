#include "state/save/samples.h"

#include <string.h>

#define PLACES 3 /* the start, the middle and the end */
#define PLACE_SIZE 64

typedef struct {
    const char *name, *data;
    uint64_t size;
    char bytes[PLACES][PLACE_SIZE];
} sample;

static void read_places(sample *s)
{
    size_t size = fsdp_min(s->size, PLACE_SIZE);

    for (size_t i = 0; i < PLACES; i++)
        memcpy(s->bytes[i], s->data + (s->size - size) * i / (PLACES - 1), size);
}

fsdp_status fsdp_take_samples(fsdp_buf *out, const fsdp_plan *plan, fsdp_error *err)
{
    const fsdp_catalog *planned = &plan->source.catalog;

    fsdp_buf_free(out);
    for (size_t id = 0; id < planned->tensor_count; id++) {
        const fsdp_tensor *tensor = planned->tensors[id];
        const fsdp_own *own = fsdp_own_of(tensor);

        for (size_t i = 0; !own->is_copy && i < own->count; i++) {
            sample s = {tensor->info.name, own->pieces[i].data,
                        fsdp_tensor_piece_bytes(tensor, tensor->layout, own->pieces[i].piece)};

            if (own->pieces[i].device)
                continue;
            read_places(&s);
            fsdp_buf_add(out, &s, sizeof s);
        }
    }
    return fsdp_buf_check(out, err);
}

fsdp_status fsdp_check_samples(const fsdp_buf *samples, fsdp_error *err)
{
    for (size_t i = 0; i < samples->size / sizeof(sample); i++) {
        const sample *before = (const sample *)samples->data + i;
        sample now = *before;

        read_places(&now);
        if (memcmp(now.bytes, before->bytes, sizeof now.bytes) != 0)
            return fsdp_fail(
                err, FSDP_ERR_CANCELLED,
                "'%s' changed in place before the lazy save was staged, so nothing was "
                "committed; wait for staging before you write to it",
                now.name);
    }
    return FSDP_OK;
}
