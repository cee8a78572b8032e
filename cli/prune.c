/* The prune command. */
#include "job.h"
#include "list.h"

static void print_outcome(const arguments *args, const fsdp_history *history)
{
    const char *verb = args->dry_run ? "would remove" : "removed";
    const fsdp_saved *saved;
    size_t count = 0, removed = 0;

    for (; (saved = fsdp_history_entry(history, count)); count++) {
        if (saved->removed)
            say("%s %s (%s)", verb, saved->path, show_bytes(saved->bytes).text);
        else if (saved->note)
            say("spared %s: %s", saved->path, saved->note);
        removed += saved->removed;
    }
    say("%s: %s %zu of %s", args->operands[0], verb, removed, show_some(count, "checkpoint").text);
}

static int run(const arguments *args)
{
    fsdp_prune_options options = {.size = sizeof options,
                                  .flags = args->dry_run ? FSDP_PRUNE_DRY_RUN : 0};
    fsdp_history *history;
    fsdp_error err;

    if (args->keep == 0)
        return trouble(args, "prune needs --keep N, with N at least 1");
    if (fsdp_prune(&history, args->operands[0], args->keep, &options, &err) != FSDP_OK)
        return trouble(args, "%s", err.message);
    if (args->json) {
        fsdp_json_open(json, NULL, '{');
        fsdp_json_put_bool(json, "dry_run", args->dry_run);
        emit_history(history, true);
        fsdp_json_close(json, '}');
    } else {
        print_outcome(args, history);
    }
    fsdp_history_free(history);
    return EXIT_FINE;
}

const command prune_command = {
    .name = "prune",
    .bit = FOR_PRUNE,
    .operands = {"ROOT"},
    .summary = "remove all but the newest checkpoints in a directory",
    .details =
        "Removes the complete HDF5 checkpoints in ROOT, but for those of the N highest steps.\n"
        "Those without optimizer state count apart, and a single one that is left is verified\n"
        "first. It removes a killed save once a later checkpoint has committed. It spares what\n"
        "is damaged or being saved to, a name such as best among numbered ones, an abandoned\n"
        "step until the run has passed it, what a symbolic link in ROOT leads to, and\n"
        "everything that fsdp-ckpt did not write.",
    .examples = "  fsdp-ckpt prune runs/7b --keep 3 --dry-run\n"
                "  ln -s step-4000 runs/7b/best && fsdp-ckpt prune runs/7b --keep 3",
    .run = run};
