/* Where a tensor's pieces lie in a file of PyTorch's: each is a view of a storage. A tensor's
 * `stored` is an array of these, in the order of its layout. */
#ifndef FSDP_FORMATS_COMMON_SOURCE_PIECES_H
#define FSDP_FORMATS_COMMON_SOURCE_PIECES_H

#include "formats/common/source/storages.h"
#include "formats/common/source/view.h"

typedef struct fsdp_piece {
    fsdp_tensor_storage *storage;
    uint64_t start;        /* in bytes */
    const fsdp_view *view; /* NULL if it is plain: see fsdp_view_is_plain() */
} fsdp_piece;

static inline const fsdp_piece *fsdp_piece_of(const fsdp_tensor *tensor, size_t index)
{
    return (const fsdp_piece *)tensor->stored + index;
}

fsdp_status fsdp_piece_make(fsdp_piece *out, fsdp_source *source, fsdp_tensor_storage *storage,
                            const fsdp_view *view, fsdp_error *err);

/* The view of a piece that fills `box`. `range` is its storage's archive, which is read if the
 * storage is not located. */
fsdp_status fsdp_piece_view(fsdp_view *out, const fsdp_piece *piece, fsdp_range *range,
                            fsdp_dtype dtype, const fsdp_box *box, fsdp_error *err);

/* Locates the piece's storage, if need be. Only while the source is being opened. */
fsdp_status fsdp_piece_locate(fsdp_piece *piece, fsdp_source *source, fsdp_dtype dtype,
                              const fsdp_box *box, fsdp_error *err);

/* Whether two located pieces for one box hold the same. Their checksums tell if they can, and
 * otherwise they are read, as far as the first difference. */
fsdp_status fsdp_pieces_agree(bool *out, fsdp_source *source, const fsdp_piece pair[2],
                              fsdp_dtype dtype, const fsdp_box *box, fsdp_error *err);

/* The pieces of a tensor that is being built. Start from {0}. */
typedef struct fsdp_piece_list {
    fsdp_buf records, pieces;
} fsdp_piece_list;

void fsdp_piece_list_add(fsdp_piece_list *list, const fsdp_box *box, const fsdp_piece *piece);
void fsdp_piece_list_add_all(fsdp_piece_list *list, const fsdp_tensor *tensor);
void fsdp_piece_list_free(fsdp_piece_list *list);

/* Makes them the tensor's, and frees the list. They need not cover it. */
fsdp_status fsdp_piece_list_give(fsdp_tensor *tensor, fsdp_arena *arena, fsdp_piece_list *list,
                                 fsdp_error *err);

/* The same for one piece, which fills `box`. */
fsdp_status fsdp_piece_give(fsdp_tensor *tensor, fsdp_arena *arena, const fsdp_box *box,
                            const fsdp_piece *piece, fsdp_error *err);

/* Gives `member` the pieces that a 1-D tensor has of its elements from `first` on. */
fsdp_status fsdp_pieces_slice(fsdp_tensor *member, fsdp_arena *arena, const fsdp_tensor *flat,
                              uint64_t first, fsdp_error *err);

/* Makes one tensor of those in the tree that are the same views of the same storages. */
fsdp_status fsdp_pieces_tie(fsdp_node *root, fsdp_error *err);

#endif
