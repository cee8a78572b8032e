/* A full save: rank 0 writes the one file, and requests each window from the rank that has it. */
#include "state/gather/pull.h"
#include "state/save/steps.h"
#include "util/clock.h"

typedef struct {
    fsdp_transfer transfer;
    double next_keepalive;
} stream;

/* An empty request now and then keeps ranks that hold nothing of these tensors from giving up. */
static void send_keepalive(stream *s)
{
    const fsdp_group *group = s->transfer.group;

    if (fsdp_seconds() < s->next_keepalive)
        return;
    for (size_t peer = 1; peer < group->size; peer++)
        fsdp_request_from(&s->transfer, peer, &(fsdp_pull_request){0}, 1);
    s->next_keepalive = fsdp_seconds() + group->timeout / 2;
}

/* A request is at most a window, and so one message. */
static fsdp_status read_anywhere(fsdp_source *source, fsdp_request *request, fsdp_error *err)
{
    stream *s = source->state;
    const fsdp_tensor *tensor = request->tensor;
    size_t owner = fsdp_layout_file(tensor->layout, request->piece),
           element_size = fsdp_tensor_element_size(tensor);
    fsdp_pull_request pull = {tensor->id, request->offset / element_size,
                              request->size / element_size,
                              fsdp_layout_box(tensor->layout, request->piece)};

    send_keepalive(s);
    if (fsdp_own_piece_of(tensor, request->piece))
        return s->transfer.plan->source.ops->read(&s->transfer.plan->source, request, err);
    if (fsdp_request_from(&s->transfer, owner, &pull, 1))
        fsdp_transfer_receive(&s->transfer, owner, request->data, request->size);
    return fsdp_error_pass(err, &s->transfer.failure);
}

static void pull_all(stream *s, fsdp_saving *saving)
{
    static const fsdp_source_ops ops = {.read = read_anywhere};
    fsdp_resources resources = saving->resources;
    fsdp_job job = {.source = &(fsdp_source){.ops = &ops, .state = s},
                    .sink = saving->writer.sink,
                    .resources = &resources,
                    .checksum = true};
    fsdp_error err;

    resources.threads = 1; /* only the calling thread may use the comm */
    s->next_keepalive = fsdp_seconds() + saving->group.timeout / 2;
    fsdp_transfer_note(&s->transfer, fsdp_execute(&job, &err), &err);
    for (size_t peer = 1; peer < saving->group.size; peer++)
        fsdp_request_from(&s->transfer, peer, NULL, 0);
    saving->report.summary.bytes = job.bytes;
}

fsdp_status fsdp_saving_stream(fsdp_saving *saving, fsdp_status mine)
{
    fsdp_group *group = &saving->group;
    fsdp_status st;
    stream s;

    if (mine == FSDP_OK && group->rank == 0)
        mine = fsdp_saving_open(saving);
    st = fsdp_transfer_open(&s.transfer, group, saving->plan, mine == FSDP_OK ? &group->err : NULL);
    st = fsdp_agree(group, mine == FSDP_OK ? st : mine);
    if (st == FSDP_OK && group->rank == 0)
        pull_all(&s, saving);
    else if (st == FSDP_OK)
        fsdp_serve(&s.transfer, 0);
    mine = fsdp_transfer_close(&s.transfer);
    return st == FSDP_OK ? mine : st;
}
