#include "state/gather/pull.h"

#include <string.h>

fsdp_status fsdp_transfer_open(fsdp_transfer *link, fsdp_group *group, fsdp_plan *plan,
                               fsdp_error *err)
{
    *link = (fsdp_transfer){.group = group, .plan = plan};
    return fsdp_buf_extend(&link->window, FSDP_WINDOW_SIZE) ? FSDP_OK : fsdp_fail_memory(err);
}

fsdp_status fsdp_transfer_close(fsdp_transfer *link)
{
    fsdp_buf_free(&link->window);
    fsdp_buf_free(&link->staging);
    return fsdp_error_pass(&link->group->err, &link->failure);
}

bool fsdp_transfer_note(fsdp_transfer *link, fsdp_status st, const fsdp_error *err)
{
    if (st != FSDP_OK && link->failure.status == FSDP_OK)
        fsdp_error_set(&link->failure, st, "%s", err->message);
    return st == FSDP_OK;
}

static const fsdp_tensor *tensor_of(const fsdp_transfer *link, const fsdp_pull_request *order)
{
    return link->plan->source.catalog.tensors[order->tensor];
}

uint64_t fsdp_order_step(const fsdp_transfer *link, const fsdp_pull_request *order, uint64_t done)
{
    return fsdp_min(order->count - done,
                    FSDP_WINDOW_SIZE / fsdp_tensor_element_size(tensor_of(link, order)));
}

const void *fsdp_order_read(fsdp_transfer *link, const fsdp_pull_request *order, uint64_t done)
{
    fsdp_fetcher fetcher = {
        .source = &link->plan->source, .tensor = tensor_of(link, order), .staging = &link->staging};
    uint64_t first = order->first + done, count = fsdp_order_step(link, order, done);
    const void *lent = fsdp_borrow(&fetcher, &order->box, first, count);
    fsdp_error err;

    if (lent)
        return lent;
    if (!fsdp_transfer_note(
            link, fsdp_fetch(link->window.data, &fetcher, &order->box, first, count, &err), &err))
        memset(link->window.data, 0, link->window.size);
    return link->window.data;
}

static bool send_to(fsdp_transfer *link, size_t peer, const void *data, size_t size)
{
    fsdp_error err;

    return fsdp_transfer_note(link, fsdp_send(link->group, peer, data, size, &err), &err);
}

bool fsdp_transfer_receive(fsdp_transfer *link, size_t peer, void *data, size_t size)
{
    fsdp_error err;

    return fsdp_transfer_note(link, fsdp_receive(link->group, peer, data, size, &err), &err);
}

bool fsdp_request_from(fsdp_transfer *link, size_t peer, const fsdp_pull_request *orders,
                       size_t count)
{
    return send_to(link, peer, &count, sizeof count) &&
           (count == 0 || send_to(link, peer, orders, count * sizeof *orders));
}

static bool is_sound(const fsdp_transfer *link, const fsdp_pull_request *order)
{
    return order->count == 0 ||
           (order->tensor < link->plan->source.catalog.tensor_count &&
            order->box.ndim == tensor_of(link, order)->info.ndim &&
            fsdp_box_fits(&order->box, tensor_of(link, order)->info.shape) &&
            fsdp_within(order->first, order->count, fsdp_box_volume(&order->box)));
}

static bool refuse(fsdp_transfer *link, size_t peer)
{
    fsdp_error err;

    return fsdp_transfer_note(
        link, fsdp_fail(&err, FSDP_ERR_COMM, "the message from rank %zu is garbled", peer), &err);
}

static bool fill_order(fsdp_transfer *link, size_t peer, const fsdp_pull_request *order)
{
    bool connected = is_sound(link, order) || refuse(link, peer);

    for (uint64_t done = 0, step; connected && done < order->count; done += step) {
        step = fsdp_order_step(link, order, done);
        connected = send_to(link, peer, fsdp_order_read(link, order, done),
                            step * fsdp_tensor_element_size(tensor_of(link, order)));
    }
    return connected;
}

void fsdp_serve(fsdp_transfer *link, size_t peer)
{
    fsdp_pull_request orders[FSDP_ORDERS_AT_ONCE];
    size_t count;

    while (fsdp_transfer_receive(link, peer, &count, sizeof count) && count > 0) {
        if (count > FSDP_ORDERS_AT_ONCE
                ? !refuse(link, peer)
                : !fsdp_transfer_receive(link, peer, orders, count * sizeof *orders))
            return;
        for (size_t i = 0; i < count; i++)
            if (!fill_order(link, peer, &orders[i]))
                return;
    }
}
