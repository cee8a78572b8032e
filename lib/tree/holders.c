#include "tree/holders.h"

#include "util/crc.h"

#include <string.h>

static bool make_room(fsdp_holders *holders, fsdp_arena *arena)
{
    size_t count = holders->count;
    fsdp_rank_range *grown;

    if (holders->ranges && (count & (count - 1))) /* it is full only at a power of two */
        return true;
    grown = fsdp_arena_alloc(arena, fsdp_max(2 * count, 1), sizeof *grown);
    if (!grown)
        return false;
    if (holders->ranges)
        memcpy(grown, holders->ranges, count * sizeof *grown);
    holders->ranges = grown;
    return true;
}

bool fsdp_holders_add(fsdp_holders **holders, fsdp_arena *arena, fsdp_rank_range ranks)
{
    fsdp_holders *to = *holders ? *holders : fsdp_arena_alloc(arena, 1, sizeof *to);
    fsdp_rank_range *last = to && to->ranges ? &to->ranges[to->count - 1] : NULL;

    if (last && last->first + last->count == ranks.first && last->held == ranks.held) {
        last->count += ranks.count;
        return true;
    }
    if (!to || !make_room(to, arena))
        return false;
    to->ranges[to->count++] = ranks;
    *holders = to;
    return true;
}

uint64_t fsdp_held_by(const fsdp_holders *holders, size_t rank)
{
    if (!holders)
        return FSDP_HELD_WHOLE;
    for (size_t low = 0, high = holders->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        const fsdp_rank_range *range = &holders->ranges[middle];

        if (rank < range->first)
            high = middle;
        else if (rank - range->first >= range->count)
            low = middle + 1;
        else
            return range->held;
    }
    return FSDP_HELD_ABSENT;
}

size_t fsdp_lowest_holder(const fsdp_holders *holders)
{
    return holders ? holders->ranges[0].first : 0;
}

bool fsdp_held_by_all(const fsdp_holders *holders)
{
    return !holders || holders->ranges[0].count == holders->world_size;
}

size_t fsdp_count_replicas(size_t *before, const fsdp_holders *holders, size_t rank)
{
    uint64_t held = fsdp_held_by(holders, rank);
    size_t count = 0;

    *before = 0;
    for (const fsdp_rank_range *at = holders->ranges; at < holders->ranges + holders->count; at++) {
        count += at->held == held ? at->count : 0;
        if (at->held == held && at->first < rank)
            *before += fsdp_min(at->count, rank - at->first);
    }
    return count;
}

size_t fsdp_find_replica(const fsdp_holders *holders, size_t index, size_t *count)
{
    uint64_t held = FSDP_HELD_EMPTY;
    size_t rank = SIZE_MAX;

    *count = 0;
    for (const fsdp_rank_range *at = holders->ranges; at < holders->ranges + holders->count; at++) {
        held = held == FSDP_HELD_EMPTY ? at->held : held;
        if (at->held != held || held == FSDP_HELD_EMPTY)
            continue;
        if (index >= *count && index - *count < at->count)
            rank = at->first + index - *count;
        *count += at->count;
    }
    return rank;
}

void fsdp_box_sum_add(fsdp_box_sum *sum, const fsdp_box *box)
{
    size_t size = box->ndim * sizeof(uint64_t);

    /* Added and not XORed, since CRCs of regular boxes would cancel. */
    sum->crc += fsdp_crc64(fsdp_crc64(0, box->offset, size), box->extent, size);
    sum->elements += fsdp_box_volume(box);
}

uint64_t fsdp_box_sum_held(const fsdp_box_sum *sum, const fsdp_tensor *tensor)
{
    if (sum->elements == tensor->info.elements)
        return FSDP_HELD_WHOLE;
    /* 48 bits, which any JSON reader keeps. */
    return sum->elements == 0 ? FSDP_HELD_EMPTY : sum->crc >> 16 | 4;
}

fsdp_status fsdp_holders_intern(size_t *number, fsdp_interner *known, const fsdp_holders *holders,
                                fsdp_error *err)
{
    fsdp_buf key = {0};
    fsdp_status st;

    fsdp_buf_u64(&key, holders->world_size);
    fsdp_buf_add(&key, holders->ranges, holders->count * sizeof *holders->ranges);
    st = key.failed ? fsdp_fail_memory(err) : fsdp_intern(number, known, key.data, key.size, err);
    fsdp_buf_free(&key);
    return st;
}

fsdp_saved_part fsdp_node_saved_by(const fsdp_node *node, size_t rank, size_t world_size)
{
    bool has_ours = false, has_others = false;

    if (!node)
        return FSDP_SAVED_ALL;
    if (node->holders && node->holders->world_size == world_size &&
        fsdp_held_by(node->holders, rank) == FSDP_HELD_ABSENT)
        return FSDP_SAVED_NONE;
    if (node->type == FSDP_NODE_PER_RANK)
        return FSDP_SAVED_ALL;
    for (size_t i = 0; i < fsdp_node_count(node); i++) {
        fsdp_saved_part child = fsdp_node_saved_by(node->items.values[i], rank, world_size);

        has_ours |= child != FSDP_SAVED_NONE;
        has_others |= child != FSDP_SAVED_ALL;
    }
    return !has_others ? FSDP_SAVED_ALL : has_ours ? FSDP_SAVED_SOME : FSDP_SAVED_NONE;
}
