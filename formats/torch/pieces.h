/* The source functions for tensors whose pieces are views in torch.save archives. */
#ifndef FSDP_TORCH_PIECES_H
#define FSDP_TORCH_PIECES_H

#include "core/source.h"
#include "formats/torch/view.h"

/* A tensor's `stored` is one of these for each piece of its layout. If any is zstd, the tensor
 * must be `sequential`. */
typedef struct fsdp_torch_piece {
    fsdp_extent archive;
    const fsdp_view *view; /* NULL if the archive is just this piece, and has not been looked at */
} fsdp_torch_piece;

fsdp_status fsdp_torch_begin(void **reader, fsdp_source *source, const fsdp_tensor *tensor,
                             fsdp_error *err);
fsdp_status fsdp_torch_read(fsdp_source *source, fsdp_request *request, fsdp_error *err);
uint64_t fsdp_torch_end(void *reader);

#endif
