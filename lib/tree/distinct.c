#include "tree/distinct.h"

typedef struct {
    const fsdp_distinct *given;
    size_t piece_count;
    fsdp_interner contents; /* of the copies; its arena has the arrays below */
    fsdp_tensor **copies;   /* by their numbers in `contents` */
    fsdp_tensor **of_group; /* by k */
    size_t *group_of;       /* k, by replica */
    size_t *starts;         /* by piece, into `by_piece`; and the end */
    size_t *by_piece;       /* the replicas' indices */
    size_t *chosen;
    uint64_t *key;
} sorter;

static fsdp_status index_by_piece(sorter *s, fsdp_error *err)
{
    const fsdp_distinct *given = s->given;
    fsdp_arena *arena = &s->contents.arena;

    s->copies = fsdp_arena_alloc(arena, given->world_size, sizeof(fsdp_tensor *));
    s->of_group = fsdp_arena_alloc(arena, given->replica_count + 1, sizeof(fsdp_tensor *));
    s->group_of = fsdp_arena_alloc(arena, given->replica_count, sizeof *s->group_of);
    s->by_piece = fsdp_arena_alloc(arena, given->replica_count, sizeof *s->by_piece);
    s->starts = fsdp_arena_alloc(arena, s->piece_count + 1, sizeof *s->starts);
    s->chosen = fsdp_arena_alloc(arena, s->piece_count, sizeof *s->chosen);
    s->key = fsdp_arena_alloc(arena, s->piece_count, sizeof *s->key);
    if (!s->copies || !s->of_group || !s->group_of || !s->by_piece || !s->starts || !s->chosen ||
        !s->key)
        return fsdp_fail_memory(err);
    for (size_t i = 0; i < given->replica_count; i++)
        s->group_of[i] = s->starts[given->replicas[i].piece + 1]++;
    for (size_t piece = 0; piece < s->piece_count; piece++) {
        if (s->starts[piece + 1] == 0)
            return fsdp_damaged(err, "no rank has one of its pieces");
        s->starts[piece + 1] += s->starts[piece];
    }
    for (size_t i = 0; i < given->replica_count; i++)
        s->by_piece[s->starts[given->replicas[i].piece] + s->group_of[i]] = i;
    return FSDP_OK;
}

/* The copy of the rank whose replicas are those from `first` to `end`. */
static fsdp_status copy_of(fsdp_tensor **out, sorter *s, size_t first, size_t end, fsdp_error *err)
{
    const fsdp_replica *replicas = s->given->replicas;
    size_t group = first < end ? s->group_of[first] : 0, number;
    bool is_in_one_group = true;
    fsdp_status st;

    for (size_t i = first; i < end; i++)
        is_in_one_group &= s->group_of[i] == group;
    *out = is_in_one_group ? s->of_group[group] : NULL;
    if (*out)
        return FSDP_OK;
    for (size_t piece = 0; piece < s->piece_count; piece++)
        s->chosen[piece] =
            s->by_piece[fsdp_min(s->starts[piece] + group, s->starts[piece + 1] - 1)];
    for (size_t i = first; i < end; i++)
        s->chosen[replicas[i].piece] = i;
    for (size_t piece = 0; piece < s->piece_count; piece++)
        s->key[piece] = replicas[s->chosen[piece]].content;
    st = fsdp_intern(&number, &s->contents, s->key, s->piece_count * sizeof *s->key, err);
    if (st == FSDP_OK && !s->copies[number])
        st = s->given->make(&s->copies[number], s->given, s->chosen, err);
    if (st != FSDP_OK)
        return st;
    *out = s->copies[number];
    (*out)->info.placement = FSDP_PER_RANK;
    if (is_in_one_group)
        s->of_group[group] = *out;
    return FSDP_OK;
}

/* *next is the first replica that no rank so far has had. */
static fsdp_status add_rank(fsdp_node *node, size_t *next, fsdp_arena *arena, sorter *s,
                            fsdp_error *err)
{
    const fsdp_distinct *given = s->given;
    size_t rank = node->items.count, first = *next;
    fsdp_box_sum sum = {0};
    fsdp_tensor *copy;
    fsdp_status st;

    for (; *next < given->replica_count && given->replicas[*next].rank == rank; ++*next) {
        fsdp_box box = fsdp_layout_box(given->tensor->layout, given->replicas[*next].piece);

        fsdp_box_sum_add(&sum, &box);
    }
    st = copy_of(&copy, s, first, *next, err);
    if (st == FSDP_OK &&
        !(fsdp_node_add(arena, node, NULL, fsdp_node_new_tensor(arena, copy)) &&
          fsdp_holders_add(&node->holders, arena,
                           (fsdp_rank_range){rank, 1, fsdp_box_sum_held(&sum, given->tensor)})))
        st = fsdp_fail_memory(err);
    return st;
}

fsdp_status fsdp_distinct_copies(fsdp_node **out, fsdp_arena *arena, const fsdp_distinct *given,
                                 fsdp_error *err)
{
    sorter s = {.given = given, .piece_count = given->tensor->layout->count};
    fsdp_status st = fsdp_node_made(out, fsdp_node_new(arena, FSDP_NODE_PER_RANK), err);

    if (st == FSDP_OK)
        st = index_by_piece(&s, err);
    for (size_t rank = 0, next = 0; st == FSDP_OK && rank < given->world_size; rank++)
        st = add_rank(*out, &next, arena, &s, err);
    if (st == FSDP_OK && (*out)->holders)
        (*out)->holders->world_size = given->world_size;
    fsdp_interner_free(&s.contents);
    return st;
}

fsdp_node *fsdp_copies_held_by(fsdp_arena *arena, const fsdp_node *copies,
                               const fsdp_holders *holders)
{
    fsdp_node *node = fsdp_node_new(arena, FSDP_NODE_PER_RANK);

    for (size_t rank = 0; node && rank < copies->items.count; rank++) {
        fsdp_rank_range own = {rank, 1, fsdp_held_by(copies->holders, rank)};
        bool is_holder = fsdp_held_by(holders, rank) != FSDP_HELD_ABSENT;

        if (!fsdp_node_add(arena, node, NULL,
                           is_holder ? copies->items.values[rank]
                                     : fsdp_node_new(arena, FSDP_NODE_DICT)) ||
            (is_holder && !fsdp_holders_add(&node->holders, arena, own)))
            return NULL;
    }
    if (!node || !node->holders)
        return NULL;
    node->holders->world_size = copies->items.count;
    node->holders->role = fsdp_node_role(copies);
    return node;
}
