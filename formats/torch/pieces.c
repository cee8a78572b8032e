/* A zip entry has one CRC for all its bytes. Usually a piece is exactly its entry, and the CRC is
 * summed up from the reads and compared when the last byte has gone by; a piece that is read only
 * in part then counts as unchecked. Any other view has its entry checked in a pass of its own. */
#include "formats/torch/pieces.h"

#include "core/crc.h"
#include "formats/torch/archive.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    fsdp_range range;
    fsdp_view view;
    uint64_t size, delivered;
    uint32_t crc;
    bool sums_crc, is_checked;
    bool was_evicted;
    char *damage; /* finding it again for each window could take a pass over the piece each */
} open_piece;

typedef struct {
    pthread_mutex_t lock;
    size_t count;
    uint64_t unchecked;
    fsdp_spool spool; /* only for a sequential tensor, which one thread reads */
    open_piece *pieces[];
} tensor_reader;

fsdp_status fsdp_torch_begin(void **reader, fsdp_source *source, const fsdp_tensor *tensor,
                             fsdp_error *err)
{
    tensor_reader *r = calloc(1, sizeof *r + tensor->layout->count * sizeof(open_piece *));

    if (!r)
        return fsdp_fail_memory(err);
    pthread_mutex_init(&r->lock, NULL);
    r->count = tensor->layout->count;
    *reader = r;
    return FSDP_OK;
}

static void close_piece(tensor_reader *r, size_t index)
{
    open_piece *piece = r->pieces[index];

    if (!piece)
        return;
    r->unchecked += piece->is_checked ? 0 : piece->delivered;
    fsdp_range_close(&piece->range);
    free(piece->damage);
    free(piece);
    r->pieces[index] = NULL;
}

uint64_t fsdp_torch_end(void *reader)
{
    tensor_reader *r = reader;
    uint64_t unchecked;

    for (size_t i = 0; i < r->count; i++)
        close_piece(r, i);
    unchecked = r->unchecked;
    fsdp_spool_close(&r->spool);
    pthread_mutex_destroy(&r->lock);
    free(r);
    return unchecked;
}

static fsdp_status find_view(open_piece *piece, const fsdp_request *request, fsdp_error *err)
{
    const fsdp_tensor_info *info = &request->tensor->info;
    fsdp_box wanted = fsdp_box_make(info->ndim, NULL,
                                    fsdp_layout_extent(request->tensor->layout, request->piece));
    fsdp_view *view = &piece->view;
    fsdp_archive archive;
    fsdp_status st = fsdp_archive_open(&archive, &piece->range, err);
    fsdp_box found;

    if (st == FSDP_OK)
        st = fsdp_archive_view(view, &archive, archive.pickle.root, err);
    fsdp_archive_close(&archive);
    if (st != FSDP_OK)
        return st;
    found = fsdp_box_make(view->ndim, NULL, view->shape);
    if (view->dtype != info->dtype || !fsdp_box_equal(&found, &wanted))
        return fsdp_damaged(err, "the file has %s %s there, so it may belong to another save",
                            fsdp_dtype_name(view->dtype),
                            fsdp_show_dims(view->ndim, view->shape).text);
    return FSDP_OK;
}

static fsdp_status prepare(open_piece *piece, tensor_reader *r, fsdp_source *source,
                           const fsdp_request *request, fsdp_error *err)
{
    const fsdp_torch_piece *stored =
        (const fsdp_torch_piece *)request->tensor->stored + request->piece;
    fsdp_status st = fsdp_range_open(&piece->range, source->files, &stored->archive, err);

    piece->size = fsdp_tensor_piece_bytes(request->tensor, request->tensor->layout, request->piece);
    if (stored->view)
        piece->view = *stored->view;
    else if (st == FSDP_OK)
        st = find_view(piece, request, err);
    if (st == FSDP_OK && !fsdp_view_is_row_major(&piece->view))
        st = fsdp_range_spool(&piece->range, &r->spool, err);
    if (st != FSDP_OK || !piece->view.entry.has_crc)
        return st;
    piece->sums_crc = fsdp_view_is_entry(&piece->view);
    piece->is_checked = !piece->sums_crc;
    return piece->sums_crc
               ? FSDP_OK
               : fsdp_view_check(&piece->view, &piece->range, request->workspace->state, err);
}

static fsdp_status remember(open_piece *piece, fsdp_status st, const fsdp_error *err)
{
    if (st == FSDP_ERR_DAMAGED && err && !piece->damage)
        piece->damage = strdup(err->message);
    return st;
}

static fsdp_status get_piece(open_piece **out, fsdp_source *source, const fsdp_request *request,
                             fsdp_error *err)
{
    tensor_reader *r = request->reader;
    open_piece **piece = &r->pieces[request->piece];
    fsdp_status st = FSDP_OK;

    pthread_mutex_lock(&r->lock);
    if (!*piece) {
        *piece = calloc(1, sizeof **piece);
        st = *piece ? remember(*piece, prepare(*piece, r, source, request, err), err)
                    : fsdp_fail_memory(err);
        if (st != FSDP_OK && *piece && !(*piece)->damage)
            close_piece(r, request->piece);
    } else if ((*piece)->damage) {
        st = fsdp_damaged(err, "%s", (*piece)->damage);
    }
    *out = *piece;
    pthread_mutex_unlock(&r->lock);
    return st;
}

/* Side-by-side pieces each need a stream of their own. Those that the budget has no room for are
 * closed, and go to a temporary file if they turn out to be needed again. */
static fsdp_status ration_streams(tensor_reader *r, open_piece *wanted, size_t budget,
                                  fsdp_error *err)
{
    size_t others = 0;

    if (wanted->was_evicted)
        return fsdp_range_spool(&wanted->range, &r->spool, err);
    if (wanted->delivered > 0 || !wanted->range.extent.is_zstd)
        return FSDP_OK;
    for (size_t i = 0; i < r->count; i++) {
        open_piece *piece = r->pieces[i];

        if (piece && piece != wanted && piece->range.stream &&
            ++others >= budget / FSDP_STREAM_SIZE) {
            fsdp_range_close(&piece->range);
            piece->was_evicted = true;
        }
    }
    return FSDP_OK;
}

static fsdp_status account(open_piece *piece, const fsdp_request *request, fsdp_error *err)
{
    tensor_reader *r = request->reader;
    fsdp_status st = FSDP_OK;
    uint32_t crc = 0;

    if (piece->sums_crc)
        crc = fsdp_crc32_shift(fsdp_crc32(0, request->data, request->size),
                               piece->size - request->offset - request->size);
    pthread_mutex_lock(&r->lock);
    piece->crc ^= crc;
    piece->delivered += request->size;
    if (piece->delivered == piece->size) {
        if (piece->sums_crc)
            st = fsdp_zip_check(&piece->view.entry, piece->crc, err);
        piece->is_checked |= piece->sums_crc;
        close_piece(r, request->piece);
    }
    pthread_mutex_unlock(&r->lock);
    return st;
}

static void clear_staging(void *staging)
{
    fsdp_buf_free(staging);
}

fsdp_status fsdp_torch_read(fsdp_source *source, fsdp_request *request, fsdp_error *err)
{
    fsdp_workspace *workspace = request->workspace;
    open_piece *piece;
    fsdp_status st;

    if (!fsdp_workspace_get(workspace, sizeof(fsdp_buf), clear_staging))
        return fsdp_fail_memory(err);
    st = get_piece(&piece, source, request, err);
    if (st == FSDP_OK && request->tensor->sequential)
        st = ration_streams(request->reader, piece, workspace->cache_budget, err);
    if (st == FSDP_OK)
        st = fsdp_view_read(request->data, &piece->view, &piece->range, request->offset,
                            request->size, workspace->state, err);
    return st == FSDP_OK ? account(piece, request, err) : st;
}
