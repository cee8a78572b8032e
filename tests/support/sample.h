/* Random tensors held whole in plain arrays, and random ways for ranks to share them. Nothing here
 * uses the library's boxes or checksums, so it can judge them. */
#ifndef TESTS_SAMPLE_H
#define TESTS_SAMPLE_H

#include "support.h"

#define SAMPLE_TENSORS 8
#define SAMPLE_MAX_DIMS 5

typedef struct {
    char name[8];
    fsdp_dtype dtype;
    size_t ndim, element_size, elements;
    uint64_t shape[SAMPLE_MAX_DIMS];
    unsigned char *data;
} sample_tensor;

typedef struct {
    sample_tensor tensors[SAMPLE_TENSORS]; /* in the order of their names */
    uint64_t fingerprint;
} sample;

/* With `large`, one tensor spans several windows and compressed chunks. */
sample sample_new(uint64_t seed, bool large);
void sample_free(sample *s);

/* Collective. The same `layout_seed` on every rank gives one tiling. A path that ends in
 * ".h5" gets a full save. */
void sample_save(const sample *s, fsdp_comm *comm, const char *path, uint64_t layout_seed,
                 fsdp_compression compression);

/* Collective. Loads into garbage, and checks every byte. */
void sample_load(const sample *s, fsdp_comm *comm, const char *path, uint64_t layout_seed);

/* Collective. Takes one tiling through a state dict of that kind into another, and checks that. */
void sample_exchange(const sample *s, fsdp_comm *comm, fsdp_kind kind, uint64_t layout_seed);

/* Checks a stored checkpoint's tensors and fingerprint, and that it verifies. */
void sample_check(const sample *s, const char *path);

#endif
