#include "copy/workspace.h"

#include <stdlib.h>

void *fsdp_workspace_get(fsdp_workspace *workspace, size_t size, void (*clear)(void *state))
{
    if (!workspace->state)
        workspace->state = calloc(1, size);
    workspace->clear = clear;
    return workspace->state;
}

void fsdp_workspace_free(fsdp_workspace *workspace)
{
    if (workspace->state)
        workspace->clear(workspace->state);
    free(workspace->state);
    workspace->state = NULL;
}
