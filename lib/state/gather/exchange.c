/* In step k, each rank meets rank (k - its own) mod the world size. All pairs of a step work at
 * once, every pair meets in one step, and no rank waits for one that waits for it. */
#include "state/gather/exchange.h"

#include "state/gather/deliver.h"
#include "state/gather/pull.h"

#include <stdlib.h>

/* What one piece has of one box of a read item. */
typedef struct {
    size_t step; /* in which its owner is met */
    fsdp_read_item *item;
    size_t part, piece;
} route;

typedef struct {
    fsdp_transfer transfer;
    bool compare;
    fsdp_buf routes;
} exchange;

static void resolve(fsdp_pull_request *request, fsdp_destination *to, const exchange *x,
                    const route *e)
{
    const fsdp_region *region = e->item->region;
    const fsdp_tensor *tensor = e->item->tensor;
    fsdp_box parts[FSDP_MAX_RANGE_BOXES], piece = fsdp_layout_box(tensor->layout, e->piece);
    uint64_t skipped;

    fsdp_box_split_range(parts, &region->box, region->first, region->count);
    skipped = fsdp_box_begin(&region->box, &parts[e->part]) - region->first;
    *to = (fsdp_destination){e->item, parts[e->part],
                             (char *)region->data + skipped * fsdp_tensor_element_size(tensor),
                             x->compare};
    *request = (fsdp_pull_request){.tensor = tensor->id};
    fsdp_box_intersect(&request->box, &piece, &to->part);
    request->count = fsdp_box_volume(&request->box);
}

static void add_routes(exchange *x, fsdp_read_item *item)
{
    const fsdp_group *group = x->transfer.group;
    const fsdp_layout *layout = item->tensor->layout;
    fsdp_box whole = fsdp_tensor_box(item->tensor), parts[FSDP_MAX_RANGE_BOXES], overlap;
    size_t count =
        fsdp_box_split_range(parts, &item->region->box, item->region->first, item->region->count);

    for (route e = {.item = item}; e.part < count; e.part++) {
        const fsdp_box *part = &parts[e.part];
        fsdp_search search =
            fsdp_layout_search(layout, fsdp_box_begin(&whole, part), fsdp_box_end(&whole, part));

        while (fsdp_search_next(&e.piece, &search)) {
            size_t owner = fsdp_own_piece_of(item->tensor, e.piece)
                               ? group->rank
                               : fsdp_layout_file(layout, e.piece);
            fsdp_box piece = fsdp_layout_box(layout, e.piece);

            e.step = (owner + group->rank) % group->size;
            if (fsdp_box_intersect(&overlap, &piece, part))
                fsdp_buf_add(&x->routes, &e, sizeof e);
        }
    }
}

static int by_step(const void *a, const void *b)
{
    return fsdp_order(((const route *)a)->step, ((const route *)b)->step);
}

static void deliver(exchange *x, const fsdp_destination *to, const fsdp_element_span *span)
{
    fsdp_error err;

    if (x->transfer.failure.status == FSDP_OK)
        fsdp_transfer_note(&x->transfer, fsdp_deliver(to, span, &err), &err);
}

static void take_own(exchange *x, const route *e)
{
    const fsdp_tensor *tensor = e->item->tensor;
    const fsdp_own_piece *own = fsdp_own_piece_of(tensor, e->piece);
    fsdp_box piece = fsdp_layout_box(tensor->layout, e->piece);
    fsdp_pull_request request;
    fsdp_destination to;

    resolve(&request, &to, x, e);
    if (own && fsdp_box_is_band(&piece, &request.box)) {
        size_t skipped = fsdp_box_begin(&piece, &request.box) * fsdp_tensor_element_size(tensor);

        deliver(
            x, &to,
            &(fsdp_element_span){&request.box, 0, request.count, own->device, own->data + skipped});
        return;
    }
    for (uint64_t done = 0, step; done < request.count; done += step) {
        step = fsdp_request_step(&x->transfer, &request, done);
        deliver(x, &to,
                &(fsdp_element_span){&request.box, done, step, NULL,
                                     fsdp_request_read(&x->transfer, &request, done)});
    }
}

static bool receive_answer(exchange *x, size_t peer, const fsdp_pull_request *request,
                           const fsdp_destination *to)
{
    size_t element_size = fsdp_tensor_element_size(to->item->tensor);
    bool in_place =
        !x->compare && !to->item->region->device && fsdp_box_is_band(&to->part, &request->box);
    char *band = to->data + fsdp_box_begin(&to->part, &request->box) * element_size;
    fsdp_transfer *transfer = &x->transfer;

    for (uint64_t done = 0, step; done < request->count; done += step) {
        step = fsdp_request_step(transfer, request, done);
        if (!fsdp_transfer_receive(transfer, peer,
                                   in_place ? band + done * element_size : transfer->window.data,
                                   step * element_size))
            return false;
        if (!in_place)
            deliver(x, to,
                    &(fsdp_element_span){&request->box, done, step, NULL, transfer->window.data});
    }
    return true;
}

static void pull(exchange *x, size_t peer, const route *routes, size_t count)
{
    fsdp_pull_request requests[FSDP_REQUESTS_AT_ONCE];
    fsdp_destination places[FSDP_REQUESTS_AT_ONCE];

    for (size_t done = 0, batch; done < count; done += batch) {
        batch = fsdp_min(count - done, FSDP_REQUESTS_AT_ONCE);
        for (size_t i = 0; i < batch; i++)
            resolve(&requests[i], &places[i], x, &routes[done + i]);
        if (!fsdp_request_from(&x->transfer, peer, requests, batch))
            return;
        for (size_t i = 0; i < batch; i++)
            if (!receive_answer(x, peer, &requests[i], &places[i]))
                return;
    }
    fsdp_request_from(&x->transfer, peer, NULL, 0);
}

static void meet_everyone(exchange *x)
{
    const fsdp_group *group = x->transfer.group;
    size_t count = x->routes.size / sizeof(route), end = 0;
    route *routes = (route *)x->routes.data;

    if (count > 0)
        qsort(routes, count, sizeof *routes, by_step);
    for (size_t step = 0; step < group->size; step++) {
        size_t peer = (step + group->size - group->rank) % group->size, begin = end;

        while (end < count && routes[end].step == step)
            end++;
        if (peer < group->rank)
            fsdp_serve(&x->transfer, peer);
        if (peer != group->rank)
            pull(x, peer, end > begin ? routes + begin : NULL, end - begin);
        for (size_t i = begin; peer == group->rank && i < end; i++)
            take_own(x, &routes[i]);
        if (peer > group->rank)
            fsdp_serve(&x->transfer, peer);
    }
}

fsdp_status fsdp_exchange(fsdp_group *group, fsdp_status mine, fsdp_plan *plan,
                          const fsdp_buf *items, bool compare)
{
    exchange x = {.compare = compare};
    fsdp_status st =
        fsdp_transfer_open(&x.transfer, group, plan, mine == FSDP_OK ? &group->err : NULL);

    for (size_t i = 0; mine == FSDP_OK && i < items->size / sizeof(fsdp_read_item); i++)
        add_routes(&x, (fsdp_read_item *)items->data + i);
    if (mine == FSDP_OK)
        mine = x.routes.failed || items->failed ? fsdp_fail_memory(&group->err) : st;
    st = fsdp_agree(group, mine);
    if (st == FSDP_OK)
        meet_everyone(&x);
    fsdp_buf_free(&x.routes);
    fsdp_read_items_finish(items, x.transfer.failure.status, &x.transfer.failure);
    mine = fsdp_transfer_close(&x.transfer);
    return st == FSDP_OK ? fsdp_conclude(group, mine) : st;
}
