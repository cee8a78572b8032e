#include "inspect.h"

#include "job.h"
#include "progress.h"

#include <errno.h>
#include <unistd.h>

static void warn_of_missing_files(const fsdp_checkpoint *checkpoint)
{
    const char *path;

    for (size_t i = 0; (path = fsdp_checkpoint_file(checkpoint, i)); i++)
        if (access(path, F_OK) != 0 && errno == ENOENT)
            complain("warning: %s is missing; 'fsdp-ckpt verify' shows what is lost", path);
}

static size_t name_unreadable_entries(const fsdp_checkpoint *checkpoint)
{
    const fsdp_leaf *leaf;
    size_t count = 0;

    for (size_t i = 0; (leaf = fsdp_checkpoint_leaf(checkpoint, i)); i++) {
        if (fsdp_node_type_of(leaf->node) != FSDP_NODE_UNREADABLE)
            continue;
        complain("cannot read '%s': %s", leaf->name, fsdp_node_bytes(NULL, leaf->node));
        count++;
    }
    return count;
}

static int run(const arguments *args)
{
    progress bar;
    fsdp_scan_options options = {.size = sizeof options,
                                 .flags = args->stats ? FSDP_SCAN_STATS : 0,
                                 .resources = &bar.resources};
    fsdp_checkpoint *checkpoint;
    fsdp_error err;
    fsdp_status st = open_input(&checkpoint, args, 0, FSDP_OPEN_KEEP_UNREADABLE, &err);
    bool whole = true;

    start_progress(&bar, args, "reading");
    if (st == FSDP_OK && (args->checksums || args->stats))
        st = fsdp_scan(checkpoint, &options, &err);
    end_progress(&bar);
    if (st == FSDP_OK) {
        (args->json ? inspect_as_json : inspect_as_text)(checkpoint, args);
        fflush(stdout);
        mention_notes(checkpoint);
        warn_of_missing_files(checkpoint);
        whole = name_unreadable_entries(checkpoint) == 0;
    }
    fsdp_close(checkpoint);
    if (st != FSDP_OK)
        return trouble(args, "%s", err.message);
    return whole ? EXIT_FINE : EXIT_TROUBLE;
}

const command inspect_command = {
    .name = "inspect",
    .bit = FOR_INSPECT,
    .operands = {"CKPT"},
    .summary = "show what a checkpoint holds",
    .details =
        "Shows a summary, the tensors with repeated layers folded into one row, and the values.\n"
        "Reads metadata only, unless --checksums or --stats asks for the data.",
    .examples = "  fsdp-ckpt inspect step-1000\n"
                "  fsdp-ckpt inspect step-1000 --select model --include '*.layers.0.*' --stats\n"
                "  fsdp-ckpt inspect step-1000 --json | jq -r .fingerprint",
    .run = run};
