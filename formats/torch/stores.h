/* The source of every format that PyTorch and its tools write. A store is a stretch of a file with
 * one checksum at most: a zip entry, a legacy storage, or a tensor in a safetensors file. Pieces
 * are views of stores (see pieces.h). */
#ifndef FSDP_TORCH_STORES_H
#define FSDP_TORCH_STORES_H

#include "core/source.h"
#include "formats/torch/zip.h"

typedef struct fsdp_store {
    fsdp_extent archive;
    fsdp_zip_entry entry;
    uint64_t used;           /* bytes, summed over the selected pieces that view it */
    struct fsdp_store *next; /* in its file */
    bool is_located;         /* else `entry` is unknown, and the archive is just one piece */
    bool has_pass;           /* it is in the list for make_pass() */
    bool was_checked, is_damaged;
} fsdp_store;

/* Gives the source its functions and state. */
fsdp_status fsdp_stores_init(fsdp_source *source, fsdp_error *err);
bool fsdp_has_stores(const fsdp_source *source);

/* A tally for the source's pickles, from 0: how far they have grown beyond their own allowances. */
uint64_t *fsdp_stores_expansion(fsdp_source *source);

/* `name` is relative to the source's path; "" is that path itself. */
fsdp_status fsdp_stores_add_file(size_t *file, fsdp_source *source, const char *name,
                                 fsdp_error *err);

/* The file is damaged if it is shorter; or, if `exactly`, longer. */
void fsdp_stores_expect(fsdp_source *source, size_t file, uint64_t size, bool exactly);

/* `entry` may be NULL. Returns NULL if memory runs out. */
fsdp_store *fsdp_store_new(fsdp_source *source, const fsdp_extent *archive,
                           const fsdp_zip_entry *entry);

/* Whether a job that needs `used` bytes of an entry should read the rest too, to check it. */
bool fsdp_worth_checking(const fsdp_zip_entry *entry, uint64_t used);

/* Checks a located store in a pass of its own, the first time that any thread asks. Unless it is
 * worth checking or the job is thorough, this gives only a verdict that there is already. */
fsdp_status fsdp_store_check(bool *checked, fsdp_source *source, fsdp_store *store,
                             fsdp_buf *staging, fsdp_error *err);

#endif
