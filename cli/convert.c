#include "convert.h"

#include "job.h"
#include "progress.h"
#include "text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* More omissions of one sort than this share a line, lest they hide the other findings. */
#define MAX_SEPARATE 8

/* For an omission whose message ends in its quoted name, the size of the words before that. */
static size_t opening_size(const fsdp_finding *finding)
{
    size_t size = strlen(finding->message), quoted = finding->name ? strlen(finding->name) + 2 : 0;

    if (finding->type != FSDP_FOUND_OMITTED || quoted == 0 || size <= quoted ||
        memcmp(finding->message + size - quoted + 1, finding->name, quoted - 2) != 0)
        return 0;
    return size - quoted;
}

/* How many findings from `first` on differ only in their names. */
static size_t count_alike(const fsdp_report *report, size_t first)
{
    const fsdp_finding *model = fsdp_report_finding(report, first), *next;
    size_t size = opening_size(model), count = 1;

    while (size > 0 && (next = fsdp_report_finding(report, first + count)) &&
           opening_size(next) == size && memcmp(next->message, model->message, size) == 0)
        count++;
    return count;
}

static void name_together(const fsdp_report *report, size_t first, size_t count)
{
    char *names = NULL;
    size_t size;
    FILE *list = must(open_memstream(&names, &size));

    for (size_t i = 1; i < count; i++)
        fprintf(list, "%s'%s'", i > 1 ? ", " : "", fsdp_report_finding(report, first + i)->name);
    fclose(list);
    complain("left out: %s, nor %zu more: %s", fsdp_report_finding(report, first)->message,
             count - 1, (char *)must(names));
    free(names);
}

/* On stderr even with --quiet or --json: nothing is dropped in silence. Returns whether any was. */
static bool name_findings(const fsdp_report *report)
{
    const fsdp_finding *finding;
    bool omits = false;

    for (size_t i = 0, count; (finding = fsdp_report_finding(report, i)); i += count) {
        count = count_alike(report, i);
        if (count > MAX_SEPARATE) {
            name_together(report, i, count);
        } else {
            complain("%s%s", finding->type == FSDP_FOUND_OMITTED ? "left out: " : "",
                     finding->message);
            count = 1;
        }
        omits |= finding->type == FSDP_FOUND_OMITTED;
    }
    return omits;
}

static size_t count_lost(const fsdp_report *losses)
{
    return losses ? fsdp_report_summary(losses)->problems : 0;
}

/* `losses` is NULL without --salvage. */
static void print_report(const arguments *args, const fsdp_report *report,
                         const fsdp_report *losses)
{
    const fsdp_summary *summary = fsdp_report_summary(report);
    bool omits = name_findings(report);
    emitter json = {0};
    char *line;

    for (size_t i = 0; i < count_lost(losses); i++)
        complain("%s", fsdp_report_finding(losses, i)->message);
    if (args->json) {
        emit_open(&json, NULL, '{', JSON_LINES);
        emit_string(&json, "output", args->operands[1]);
        emit_fingerprint(&json, "fingerprint", summary->has_fingerprint, summary->fingerprint);
        emit_report(&json, report, NULL);
        if (losses)
            emit_findings(&json, "lost", losses, true);
        emit_close(&json, '}');
        return;
    }
    line = describe_counts(summary);
    extend(&line, ", %s", show_bytes(summary->bytes).text);
    if (args->world_size > 0)
        extend(&line, " in %s", show_some(args->world_size, "shard").text);
    if (omits)
        extend(&line, ", less what is left out above");
    if (count_lost(losses) > 0)
        extend(&line, ", INCOMPLETE for the damage named above");
    say("wrote %s: %s, fingerprint %016" PRIx64, args->operands[1], line, summary->fingerprint);
    free(line);
}

static bool force_would_help(const arguments *args)
{
    return !args->force && !(args->format && strcmp(args->format, "hf") == 0);
}

int convert(const arguments *args)
{
    progress bar;
    fsdp_write_options options = {.size = sizeof options,
                                  .flags = args->force ? FSDP_WRITE_OVERWRITE : 0,
                                  .resources = &bar.resources,
                                  .format = args->format,
                                  .dtype = args->dtype,
                                  .keep_dtype = args->keep_dtype,
                                  .max_shard_size = args->max_shard_size,
                                  .assets = args->assets};
    fsdp_checkpoint *input;
    fsdp_report *report = NULL, *losses = NULL;
    fsdp_error err;
    fsdp_status st;
    int status;

    if (args->compress && strcmp(args->compress, "zstd") == 0)
        options.compression = FSDP_COMPRESS_ZSTD;
    else if (args->compress && strcmp(args->compress, "none") != 0)
        return trouble(args, "--compress needs none or zstd, not '%s'", args->compress);
    st = open_input(&input, args, 0, args->salvage ? FSDP_OPEN_SALVAGE : 0, &err);
    catch_interrupts();
    if (st == FSDP_OK && args->salvage) {
        start_progress(&bar, args, "checking");
        st = fsdp_salvage(&losses, input, &bar.resources, &err);
        end_progress(&bar);
    }
    start_progress(&bar, args, "writing");
    if (st == FSDP_OK && args->world_size > 0)
        st = fsdp_reshard(&report, input, args->operands[1], args->world_size, &options, &err);
    else if (st == FSDP_OK)
        st = fsdp_merge(&report, input, args->operands[1], &options, &err);
    end_progress(&bar);
    fsdp_close(input);
    status = count_lost(losses) > 0 ? EXIT_TROUBLE : EXIT_FINE;
    if (st != FSDP_OK)
        status = job_failed(
            args, &err,
            st == FSDP_ERR_EXISTS && force_would_help(args) ? "; pass --force to replace it" : "");
    else if (has_voice(args))
        print_report(args, report, losses);
    fsdp_report_free(report);
    fsdp_report_free(losses);
    return status;
}
