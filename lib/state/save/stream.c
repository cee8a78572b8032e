#include "state/save/stream.h"

#include "state/gather/pull.h"
#include "util/abi.h"
#include "util/clock.h"

typedef struct {
    fsdp_transfer link;
    double next_greeting;
} stream;

/* An empty order now and then keeps ranks that hold nothing of these tensors from giving up. */
static void greet_servers(stream *s)
{
    const fsdp_group *group = s->link.group;

    if (fsdp_seconds() < s->next_greeting)
        return;
    for (size_t peer = 1; peer < group->size; peer++)
        fsdp_request_from(&s->link, peer, &(fsdp_pull_request){0}, 1);
    s->next_greeting = fsdp_seconds() + group->timeout / 2;
}

/* A request is at most a window, and so one message. */
static fsdp_status read_anywhere(fsdp_source *source, fsdp_request *request, fsdp_error *err)
{
    stream *s = source->state;
    const fsdp_tensor *tensor = request->tensor;
    size_t owner = fsdp_layout_file(tensor->layout, request->piece),
           element_size = fsdp_tensor_element_size(tensor);
    fsdp_pull_request order = {tensor->id, request->offset / element_size,
                               request->size / element_size,
                               fsdp_layout_box(tensor->layout, request->piece)};

    greet_servers(s);
    if (fsdp_own_piece_of(tensor, request->piece))
        return s->link.plan->source.ops->read(&s->link.plan->source, request, err);
    if (fsdp_request_from(&s->link, owner, &order, 1))
        fsdp_transfer_receive(&s->link, owner, request->data, request->size);
    return fsdp_error_pass(err, &s->link.failure);
}

static void pull_all(fsdp_job job, stream *s, uint64_t *bytes)
{
    static const fsdp_source_ops ops = {.read = read_anywhere};
    fsdp_source source = {.ops = &ops, .state = s};
    fsdp_resources resources;
    fsdp_error err;
    fsdp_status st = fsdp_import(&resources, sizeof resources, job.resources, &err);

    /* Only the calling thread may use the comm. */
    resources.size = sizeof resources;
    resources.threads = 1;
    job.resources = &resources;
    job.source = &source;
    s->next_greeting = fsdp_seconds() + s->link.group->timeout / 2;
    fsdp_transfer_note(&s->link, st == FSDP_OK ? fsdp_execute(&job, &err) : st, &err);
    for (size_t peer = 1; peer < s->link.group->size; peer++)
        fsdp_request_from(&s->link, peer, NULL, 0);
    *bytes = job.bytes;
}

fsdp_status fsdp_stream_to_root(fsdp_job *job, fsdp_group *group, fsdp_status mine, fsdp_plan *plan)
{
    stream s;
    fsdp_status st = fsdp_transfer_open(&s.link, group, plan, mine == FSDP_OK ? &group->err : NULL);

    st = fsdp_agree(group, mine == FSDP_OK ? st : mine);
    if (st == FSDP_OK && group->rank == 0)
        pull_all(*job, &s, &job->bytes);
    else if (st == FSDP_OK)
        fsdp_serve(&s.link, 0);
    mine = fsdp_transfer_close(&s.link);
    return st == FSDP_OK ? mine : st;
}
