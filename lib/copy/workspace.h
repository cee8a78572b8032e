/* What one worker thread keeps for one source or sink from call to call: buffers and codecs. */
#ifndef FSDP_COPY_WORKSPACE_H
#define FSDP_COPY_WORKSPACE_H

#include "util/bytes.h"

#define FSDP_WORKSPACE_SIZE (2 * FSDP_MIB)

typedef struct fsdp_workspace {
    void *state;
    void (*clear)(void *state);
    size_t cache_budget; /* bytes it may hold beyond FSDP_WORKSPACE_SIZE */
} fsdp_workspace;

/* The state, which starts as `size` zero bytes; NULL if memory runs out. `clear` will be called to
 * free what the state points to. */
void *fsdp_workspace_get(fsdp_workspace *workspace, size_t size, void (*clear)(void *state));

void fsdp_workspace_free(fsdp_workspace *workspace);

#endif
