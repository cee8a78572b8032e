/* In step k, each rank meets rank (k - its own) mod the world size. All pairs of a step work at
 * once, every pair meets in one step, and no rank waits for one that waits for it. */
#include "state/gather/exchange.h"

#include "state/gather/deliver.h"
#include "state/gather/pull.h"

#include <stdlib.h>

/* What one piece has of one box of a want. */
typedef struct {
    size_t step; /* in which its owner is met */
    fsdp_read_item *want;
    size_t part, piece;
} errand;

typedef struct {
    fsdp_transfer link;
    bool compare;
    fsdp_buf errands;
} exchange;

static void resolve(fsdp_pull_request *order, fsdp_destination *to, const exchange *x,
                    const errand *e)
{
    const fsdp_region *region = e->want->region;
    const fsdp_tensor *tensor = e->want->tensor;
    fsdp_box parts[FSDP_MAX_RANGE_BOXES], piece = fsdp_layout_box(tensor->layout, e->piece);
    uint64_t skipped;

    fsdp_box_split_range(parts, &region->box, region->first, region->count);
    skipped = fsdp_box_begin(&region->box, &parts[e->part]) - region->first;
    *to = (fsdp_destination){e->want, parts[e->part],
                             (char *)region->data + skipped * fsdp_tensor_element_size(tensor),
                             x->compare};
    *order = (fsdp_pull_request){.tensor = tensor->id};
    fsdp_box_intersect(&order->box, &piece, &to->part);
    order->count = fsdp_box_volume(&order->box);
}

static void add_errands(exchange *x, fsdp_read_item *want)
{
    const fsdp_group *group = x->link.group;
    const fsdp_layout *layout = want->tensor->layout;
    fsdp_box whole = fsdp_tensor_box(want->tensor), parts[FSDP_MAX_RANGE_BOXES], overlap;
    size_t count =
        fsdp_box_split_range(parts, &want->region->box, want->region->first, want->region->count);

    for (errand e = {.want = want}; e.part < count; e.part++) {
        const fsdp_box *part = &parts[e.part];
        fsdp_search search =
            fsdp_layout_search(layout, fsdp_box_begin(&whole, part), fsdp_box_end(&whole, part));

        while (fsdp_search_next(&e.piece, &search)) {
            size_t owner = fsdp_own_piece_of(want->tensor, e.piece)
                               ? group->rank
                               : fsdp_layout_file(layout, e.piece);
            fsdp_box piece = fsdp_layout_box(layout, e.piece);

            e.step = (owner + group->rank) % group->size;
            if (fsdp_box_intersect(&overlap, &piece, part))
                fsdp_buf_add(&x->errands, &e, sizeof e);
        }
    }
}

static int by_step(const void *a, const void *b)
{
    return fsdp_order(((const errand *)a)->step, ((const errand *)b)->step);
}

static void deliver(exchange *x, const fsdp_destination *to, const fsdp_element_span *parcel)
{
    fsdp_error err;

    if (x->link.failure.status == FSDP_OK)
        fsdp_transfer_note(&x->link, fsdp_deliver(to, parcel, &err), &err);
}

static void take_own(exchange *x, const errand *e)
{
    const fsdp_tensor *tensor = e->want->tensor;
    const fsdp_own_piece *own = fsdp_own_piece_of(tensor, e->piece);
    fsdp_box piece = fsdp_layout_box(tensor->layout, e->piece);
    fsdp_pull_request order;
    fsdp_destination to;

    resolve(&order, &to, x, e);
    if (own && fsdp_box_is_band(&piece, &order.box)) {
        size_t skipped = fsdp_box_begin(&piece, &order.box) * fsdp_tensor_element_size(tensor);

        deliver(x, &to,
                &(fsdp_element_span){&order.box, 0, order.count, own->device, own->data + skipped});
        return;
    }
    for (uint64_t done = 0, step; done < order.count; done += step) {
        step = fsdp_order_step(&x->link, &order, done);
        deliver(x, &to,
                &(fsdp_element_span){&order.box, done, step, NULL,
                                     fsdp_order_read(&x->link, &order, done)});
    }
}

static bool receive_order(exchange *x, size_t peer, const fsdp_pull_request *order,
                          const fsdp_destination *to)
{
    size_t element_size = fsdp_tensor_element_size(to->want->tensor);
    bool in_place =
        !x->compare && !to->want->region->device && fsdp_box_is_band(&to->part, &order->box);
    char *band = to->data + fsdp_box_begin(&to->part, &order->box) * element_size;
    fsdp_transfer *link = &x->link;

    for (uint64_t done = 0, step; done < order->count; done += step) {
        step = fsdp_order_step(link, order, done);
        if (!fsdp_transfer_receive(link, peer,
                                   in_place ? band + done * element_size : link->window.data,
                                   step * element_size))
            return false;
        if (!in_place)
            deliver(x, to, &(fsdp_element_span){&order->box, done, step, NULL, link->window.data});
    }
    return true;
}

static void pull(exchange *x, size_t peer, const errand *errands, size_t count)
{
    fsdp_pull_request orders[FSDP_ORDERS_AT_ONCE];
    fsdp_destination places[FSDP_ORDERS_AT_ONCE];

    for (size_t done = 0, batch; done < count; done += batch) {
        batch = fsdp_min(count - done, FSDP_ORDERS_AT_ONCE);
        for (size_t i = 0; i < batch; i++)
            resolve(&orders[i], &places[i], x, &errands[done + i]);
        if (!fsdp_request_from(&x->link, peer, orders, batch))
            return;
        for (size_t i = 0; i < batch; i++)
            if (!receive_order(x, peer, &orders[i], &places[i]))
                return;
    }
    fsdp_request_from(&x->link, peer, NULL, 0);
}

static void meet_everyone(exchange *x)
{
    const fsdp_group *group = x->link.group;
    size_t count = x->errands.size / sizeof(errand), end = 0;
    errand *errands = (errand *)x->errands.data;

    if (count > 0)
        qsort(errands, count, sizeof *errands, by_step);
    for (size_t step = 0; step < group->size; step++) {
        size_t peer = (step + group->size - group->rank) % group->size, begin = end;

        while (end < count && errands[end].step == step)
            end++;
        if (peer < group->rank)
            fsdp_serve(&x->link, peer);
        if (peer != group->rank)
            pull(x, peer, end > begin ? errands + begin : NULL, end - begin);
        for (size_t i = begin; peer == group->rank && i < end; i++)
            take_own(x, &errands[i]);
        if (peer > group->rank)
            fsdp_serve(&x->link, peer);
    }
}

fsdp_status fsdp_exchange(fsdp_group *group, fsdp_status mine, fsdp_plan *plan,
                          const fsdp_buf *wants, bool compare)
{
    exchange x = {.compare = compare};
    fsdp_status st = fsdp_transfer_open(&x.link, group, plan, mine == FSDP_OK ? &group->err : NULL);

    for (size_t i = 0; mine == FSDP_OK && i < wants->size / sizeof(fsdp_read_item); i++)
        add_errands(&x, (fsdp_read_item *)wants->data + i);
    if (mine == FSDP_OK)
        mine = x.errands.failed || wants->failed ? fsdp_fail_memory(&group->err) : st;
    st = fsdp_agree(group, mine);
    if (st == FSDP_OK)
        meet_everyone(&x);
    fsdp_buf_free(&x.errands);
    fsdp_read_items_finish(wants, x.link.failure.status, &x.link.failure);
    mine = fsdp_transfer_close(&x.link);
    return st == FSDP_OK ? fsdp_conclude(group, mine) : st;
}
