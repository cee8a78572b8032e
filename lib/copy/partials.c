#include "copy/partials.h"

#include <stdlib.h>

static int by_place(const void *left, const void *right)
{
    const fsdp_partial *a = left, *b = right;

    return a->tensor != b->tensor ? fsdp_order(a->tensor, b->tensor)
                                  : fsdp_order(a->piece, b->piece);
}

static fsdp_status check_piece(fsdp_job *job, const fsdp_source *source, const fsdp_tensor *tensor,
                               const fsdp_partial *total, fsdp_error *err)
{
    static const char cause[] = "checksum does not match";
    fsdp_damage damage = {tensor, total->piece, 0,
                          fsdp_tensor_piece_bytes(tensor, tensor->layout, total->piece)};

    if (total->size != damage.end) {
        job->unchecked_bytes += total->size;
    } else if (total->sum != 0 && job->on_damage) {
        job->on_damage(job->context, &damage, cause);
    } else if (total->sum != 0) {
        fsdp_error_set(err, FSDP_ERR_DAMAGED, "%s", cause);
        fsdp_damage_blame(err, source, &damage);
        return FSDP_ERR_DAMAGED;
    }
    return FSDP_OK;
}

static fsdp_status check_total(fsdp_job *job, const fsdp_source *source, const fsdp_partial *total,
                               fsdp_error *err)
{
    const fsdp_catalog *catalog = &source->catalog;
    const fsdp_tensor *tensor =
        total->tensor < catalog->tensor_count ? catalog->tensors[total->tensor] : NULL;

    if (tensor && total->piece == FSDP_ALL_PIECES)
        return fsdp_check_fingerprint(source, &(fsdp_item){.tensor = tensor, .crc = total->sum},
                                      err);
    if (tensor && total->piece < tensor->layout->count)
        return check_piece(job, source, tensor, total, err);
    return fsdp_fail(err, FSDP_ERR_COMM, "a rank reports on a piece that %s lacks", source->path);
}

fsdp_status fsdp_check_partials(fsdp_job *job, const fsdp_source *source, fsdp_buf *parts,
                                fsdp_error *err)
{
    size_t count = parts->size / sizeof(fsdp_partial);
    fsdp_partial *all = (fsdp_partial *)parts->data;
    fsdp_status st = fsdp_buf_check(parts, err);

    if (count > 0)
        qsort(all, count, sizeof *all, by_place);
    for (size_t i = 0; st == FSDP_OK && i < count;) {
        fsdp_partial total = all[i++];

        for (; i < count && by_place(&total, &all[i]) == 0; i++) {
            total.size += all[i].size;
            total.sum ^= all[i].sum;
        }
        st = check_total(job, source, &total, err);
    }
    return fsdp_suggest_salvage(st, err);
}
