#include "list.h"
#include "job.h"
#include "table.h"
#include "text.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

static void emit_saved(emitter *json, const fsdp_saved *saved, bool pruned)
{
    emit_open(json, NULL, '{', JSON_INLINE);
    emit_string(json, "name", saved->name);
    emit_string(json, "path", saved->path);
    emit_string(json, "format", saved->format);
    emit_bool(json, "complete", saved->condition == FSDP_COMPLETE);
    emit_string(json, "condition", fsdp_condition_name(saved->condition));
    emit_int_or_null(json, "step", saved->has_step, saved->step);
    emit_int_or_null(json, "world_size", saved->world_size > 0, (int64_t)saved->world_size);
    emit_uint(json, "bytes", saved->bytes);
    emit_raw(json, "time_ns", "%" PRId64, saved->time_ns);
    if (pruned)
        emit_bool(json, "removed", saved->removed);
    emit_string(json, "note", saved->note);
    emit_close(json, '}');
}

void emit_history(emitter *json, const fsdp_history *history, bool pruned)
{
    const fsdp_saved *saved = fsdp_history_latest(history);

    emit_string(json, "latest", saved ? saved->path : NULL);
    emit_open(json, "checkpoints", '[', JSON_LINES);
    for (size_t i = 0; (saved = fsdp_history_entry(history, i)); i++)
        emit_saved(json, saved, pruned);
    emit_close(json, ']');
}

static char *show_time(int64_t time_ns)
{
    time_t seconds = time_ns / 1000000000;
    char text[32] = "";
    struct tm local;

    if (localtime_r(&seconds, &local))
        strftime(text, sizeof text, "%Y-%m-%d %H:%M:%S", &local);
    return formatted("%s", text);
}

static void print_history(const char *root, const fsdp_history *history)
{
    table t = {.headings = {"Name", ">Step", "Condition", "Format", ">Size", "Time"}};
    const fsdp_saved *saved, *latest = fsdp_history_latest(history);

    for (size_t i = 0; (saved = fsdp_history_entry(history, i)); i++) {
        add_row(&t);
        add_cell(&t, escaped(saved->name, strlen(saved->name)));
        add_cell(&t, saved->has_step ? formatted("%" PRId64, saved->step) : formatted("-"));
        add_cell(&t, formatted("%s%s", fsdp_condition_name(saved->condition),
                               saved == latest ? ", latest" : ""));
        add_cell(&t, formatted("%s", saved->format));
        add_cell(&t, formatted("%s", show_bytes(saved->bytes).text));
        add_cell(&t, show_time(saved->time_ns));
    }
    say("%s: %s", root, show_some(t.row_count, "checkpoint").text);
    print_table(&t);
    fflush(stdout);
    for (size_t i = 0; (saved = fsdp_history_entry(history, i)); i++)
        if (saved->note)
            complain("note: %s", saved->note);
}

static void warn_of_rollback(const fsdp_history *history, const fsdp_saved *latest)
{
    const fsdp_saved *saved, *last = latest;

    for (size_t i = 0; (saved = fsdp_history_entry(history, i)) != latest; i++)
        if (saved->condition == FSDP_COMPLETE && saved->has_step && saved->step < latest->step &&
            strcmp(saved->format, latest->format) == 0 && saved->time_ns > last->time_ns)
            last = saved;
    if (last != latest)
        complain("%s was saved after %s; if the run went back, move the abandoned steps away",
                 last->name, latest->name);
}

/* A script gets the path's own bytes, and its user hears of newer ones that were passed over. */
static void print_latest(const fsdp_history *history)
{
    const fsdp_saved *saved, *latest = fsdp_history_latest(history);
    bool is_newer = false;

    for (size_t i = 0; (saved = fsdp_history_entry(history, i)); i++) {
        if (is_newer && saved->note)
            complain("passing over %s, which is %s: %s", saved->name,
                     fsdp_condition_name(saved->condition), saved->note);
        else if (is_newer)
            complain("passing over %s, whose format is neither hdf5 nor dcp", saved->name);
        is_newer |= saved == latest;
    }
    warn_of_rollback(history, latest);
    if (isatty(STDOUT_FILENO))
        say("%s", latest->path);
    else
        puts(latest->path);
}

static int run(const arguments *args)
{
    const char *root = args->operands[0];
    int status = EXIT_FINE;
    fsdp_history *history;
    emitter json = {0};
    fsdp_error err;

    if (fsdp_list_checkpoints(&history, root, &err) != FSDP_OK)
        return trouble(args, "%s", err.message);
    if (args->latest && !fsdp_history_latest(history)) {
        status = trouble(args, "%s holds no complete checkpoint", root);
    } else if (args->json) {
        emit_open(&json, NULL, '{', JSON_LINES);
        emit_history(&json, history, false);
        emit_close(&json, '}');
    } else if (args->latest) {
        print_latest(history);
    } else {
        print_history(root, history);
    }
    fsdp_history_free(history);
    return status;
}

const command list_command = {
    .name = "list",
    .bit = FOR_LIST,
    .operands = {"ROOT"},
    .summary = "show the checkpoints in a directory",
    .details =
        "Shows the checkpoints that lie directly in ROOT, in step order, and whether each is\n"
        "complete: committed, with all its files. It reads no tensor data; verify does.\n"
        "With --latest, it exits with 2 if none is complete.",
    .examples = "  fsdp-ckpt list runs/7b\n"
                "  fsdp-ckpt verify \"$(fsdp-ckpt list runs/7b --latest)\"",
    .run = run};
