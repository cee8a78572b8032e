/* One path in the tree that is being joined, with what each rank read so far had under it. */
#ifndef FSDP_FORMATS_COMMON_JOIN_PLACE_H
#define FSDP_FORMATS_COMMON_JOIN_PLACE_H

#include "formats/common/source/pieces.h"

typedef struct fsdp_rank_copy {
    size_t rank;
    fsdp_node *node; /* in the catalog's arena; equal copies may share one */
} fsdp_rank_copy;

/* Which of a place's pieces one rank gave. */
typedef struct fsdp_rank_pieces {
    size_t rank, first, count;
} fsdp_rank_pieces;

typedef struct fsdp_rank_container {
    size_t rank, count;
    fsdp_node_type type;
} fsdp_rank_container;

typedef struct fsdp_place {
    fsdp_node *refusal; /* why it is unreadable */

    fsdp_node_type type; /* of a container */
    fsdp_node *children; /* a dict, by key or position, of ints whose `variable` is a place */
    fsdp_buf containers; /* of fsdp_rank_container */

    fsdp_tensor *sharded; /* as yet without its pieces */
    fsdp_piece_list pieces;
    fsdp_buf shards; /* of fsdp_rank_pieces */

    fsdp_buf copies; /* of any other leaf */
    bool differs;

    struct fsdp_place *next;
} fsdp_place;

static inline size_t fsdp_copy_count(const fsdp_place *place)
{
    return place->copies.size / sizeof(fsdp_rank_copy);
}

static inline fsdp_rank_copy *fsdp_copy_at(const fsdp_place *place, size_t index)
{
    return (fsdp_rank_copy *)place->copies.data + index;
}

/* Makes the place unreadable, unless it is already. Only a failure of another kind than damage or
 * lack of support is passed on. */
fsdp_status fsdp_place_refuse(fsdp_place *place, fsdp_source *source, const fsdp_error *cause,
                              fsdp_error *err);

void fsdp_place_add_pieces(fsdp_place *place, size_t rank, const fsdp_tensor *tensor);

/* A node for a copy of the tensor. */
fsdp_status fsdp_clone_tensor(fsdp_node **out, fsdp_arena *arena, const fsdp_tensor *tensor,
                              fsdp_error *err);

#endif
