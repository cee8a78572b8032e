/* The verify command. */
#include "job.h"
#include "progress.h"

#include <stdlib.h>
#include <string.h>

static void print_report(const arguments *args, const fsdp_report *report)
{
    const fsdp_summary *summary = fsdp_report_summary(report);

    if (args->json) {
        fsdp_json_open(json, NULL, '{');
        fsdp_json_put_bool(json, "ok", summary->problems == 0);
        emit_fingerprint("fingerprint", summary->has_fingerprint, summary->fingerprint);
        emit_report(report, "problems");
        fsdp_json_close(json, '}');
        return;
    }
    say_findings(report, true, "");
    say_findings(report, false, "note: ");
    if (summary->problems > 0)
        say("%s: FAILED, with %s", args->operands[0], show_some(summary->problems, "problem").text);
    else
        say("%s: ok; %s, %s, fingerprint %016" PRIx64, args->operands[0], show_counts(summary).text,
            show_bytes(summary->bytes).text, summary->fingerprint);
}

/* Damage so bad that the checkpoint does not open is reported like any other. */
static void print_unopened(const arguments *args, const fsdp_error *err)
{
    if (!args->json) {
        say("%s", err->message);
        say("%s: FAILED, with 1 problem", args->operands[0]);
        return;
    }
    fsdp_json_open(json, NULL, '{');
    fsdp_json_put_bool(json, "ok", false);
    emit_fingerprint("fingerprint", false, 0);
    emit_report(NULL, NULL);
    fsdp_json_open(json, "problems", '[');
    emit_finding(&(fsdp_finding){.type = FSDP_FOUND_DAMAGE, .message = err->message});
    fsdp_json_close(json, ']');
    fsdp_json_close(json, '}');
}

static int run(const arguments *args)
{
    progress bar;
    uint64_t expected = args->expect ? strtoull(args->expect, NULL, 16) : 0;
    fsdp_verify_options options = {.size = sizeof options,
                                   .flags = args->finite ? FSDP_VERIFY_FINITE : 0,
                                   .resources = &bar.resources,
                                   .expect = args->expect ? &expected : NULL};
    fsdp_checkpoint *checkpoint;
    fsdp_report *report = NULL;
    fsdp_error err;
    fsdp_status st;
    bool sound;

    if (args->expect &&
        (strlen(args->expect) != 16 || strspn(args->expect, "0123456789abcdefABCDEF") != 16))
        return trouble(args, "--expect needs 16 hex digits, as inspect prints them, not '%s'",
                       args->expect);
    start_progress(&bar, args, "verifying");
    st = open_input(&checkpoint, args, 0, FSDP_OPEN_KEEP_UNREADABLE, &err);
    if (st == FSDP_OK)
        st = fsdp_verify(&report, checkpoint, &options, &err);
    end_progress(&bar);
    fsdp_close(checkpoint);
    if (st == FSDP_ERR_DAMAGED && is_rank_zero(args))
        print_unopened(args, &err);
    if (st != FSDP_OK)
        return st == FSDP_ERR_DAMAGED ? EXIT_FOUND : job_failed(args, &err, "");
    if (is_rank_zero(args))
        print_report(args, report);
    sound = fsdp_report_summary(report)->problems == 0;
    fsdp_report_free(report);
    return sound ? EXIT_FINE : EXIT_FOUND;
}

const command verify_command = {
    .name = "verify",
    .bit = FOR_VERIFY,
    .operands = {"CKPT"},
    .summary = "read everything and check it",
    .details = "Reads everything, reports every problem with its file, tensor and range, and says\n"
               "what the format gives no means to check. Exits with 1 if it finds damage.",
    .examples = "  fsdp-ckpt verify step-1000\n"
                "  fsdp-ckpt verify step-1000 --finite --select model\n"
                "  fsdp-ckpt verify model.safetensors --expect 5c0f6a1d93b2e847",
    .run = run};
