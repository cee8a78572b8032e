/* The diff command. */
#include "job.h"
#include "progress.h"

#include <fnmatch.h>
#include <string.h>

static bool has_no_common_name(const fsdp_report *report)
{
    const fsdp_summary *summary = fsdp_report_summary(report);
    const fsdp_finding *finding;
    size_t only_in_a = 0, only_in_b = 0;

    for (size_t i = 0; (finding = fsdp_report_finding(report, i)); i++) {
        only_in_a += finding->type == FSDP_FOUND_ONLY_IN_A;
        only_in_b += finding->type == FSDP_FOUND_ONLY_IN_B;
    }
    return only_in_a > 0 && only_in_b > 0 &&
           only_in_a + only_in_b == summary->tensors + summary->values;
}

static void print_report(const arguments *args, const fsdp_report *report, bool tolerant)
{
    const fsdp_summary *summary = fsdp_report_summary(report);

    if (args->json) {
        fsdp_json_open(json, NULL, '{');
        fsdp_json_put_bool(json, "equal", summary->problems == 0);
        emit_report(report, "differences");
        fsdp_json_close(json, '}');
        return;
    }
    say_findings(report, true, "");
    if (summary->problems > 0)
        say("different: %s among %s", show_some(summary->problems, "difference").text,
            show_counts(summary).text);
    else
        say("equal%s: %s", tolerant ? " within the tolerance" : "", show_counts(summary).text);
    fflush(stdout);
    if (has_no_common_name(report))
        complain("note: no name is on both sides; see --select-a, --select-b and --clean-names");
}

static bool has_flat_vectors(const fsdp_checkpoint *checkpoint)
{
    const fsdp_leaf *leaf;

    for (size_t i = 0; (leaf = fsdp_checkpoint_leaf(checkpoint, i)); i++)
        if (fsdp_node_tensor(leaf->node) && fnmatch("*flat_param", leaf->name, 0) == 0)
            return true;
    return false;
}

/* `err` says why the layout does not fit that side, which stands if the side needs one. */
static fsdp_status open_without_layout(fsdp_checkpoint **out, const arguments *args, size_t index,
                                       fsdp_error *err)
{
    const fsdp_error misfit = *err;
    arguments plain = *args;
    fsdp_status st;

    plain.flat_layout = NULL;
    st = open_input(out, &plain, index, 0, err);
    if (st != FSDP_OK || !has_flat_vectors(*out))
        return st;
    *err = misfit;
    return misfit.status;
}

/* A flat layout need fit only one side, since the other may be what a merge made of that. */
static fsdp_status open_sides(fsdp_checkpoint **a, fsdp_checkpoint **b, const arguments *args,
                              fsdp_error *err)
{
    fsdp_status st = open_input(a, args, 0, 0, err);
    fsdp_error of_b;

    if (st == FSDP_OK) {
        st = open_input(b, args, 1, 0, err);
        return st == FSDP_ERR_ARGUMENT && args->flat_layout ? open_without_layout(b, args, 1, err)
                                                            : st;
    }
    if (st != FSDP_ERR_ARGUMENT || !args->flat_layout)
        return st;
    if (open_input(b, args, 1, 0, &of_b) == FSDP_OK)
        return open_without_layout(a, args, 0, err);
    if (is_rank_zero(args) && strcmp(of_b.message, err->message) != 0)
        complain("%s", of_b.message);
    return st;
}

static int run(const arguments *args)
{
    bool tolerant = args->rtol.given || args->atol.given, equal;
    progress bar;
    fsdp_diff_options options = {.size = sizeof options,
                                 .flags = (args->quick ? FSDP_DIFF_QUICK : 0) |
                                          (tolerant ? FSDP_DIFF_TOLERANCE : 0),
                                 .resources = &bar.resources,
                                 .rtol = args->rtol.value,
                                 .atol = args->atol.value};
    fsdp_checkpoint *a, *b = NULL;
    fsdp_report *report = NULL;
    fsdp_error err;
    fsdp_status st = open_sides(&a, &b, args, &err);

    start_progress(&bar, args, "comparing");
    if (st == FSDP_OK)
        st = fsdp_diff(&report, a, b, &options, &err);
    end_progress(&bar);
    if (st == FSDP_OK && is_rank_zero(args)) {
        mention_notes(a);
        mention_notes(b);
    }
    fsdp_close(a);
    fsdp_close(b);
    if (st != FSDP_OK)
        return job_failed(args, &err, "");
    if (is_rank_zero(args))
        print_report(args, report, tolerant);
    equal = fsdp_report_summary(report)->problems == 0;
    fsdp_report_free(report);
    return equal ? EXIT_FINE : EXIT_FOUND;
}

const command diff_command = {
    .name = "diff",
    .bit = FOR_DIFF,
    .operands = {"A", "B"},
    .summary = "compare two checkpoints, whatever their formats and world sizes",
    .details =
        "Compares names, dtypes, shapes, bytes and values. It matches by name, and ignores what\n"
        "some formats cannot record: key types, tuple or list, ties and empty containers.\n"
        "Exits with 1 if they differ.",
    .examples = "  fsdp-ckpt diff step-1000 step-1000-w8\n"
                "  fsdp-ckpt diff step-1000 model.safetensors --select-a model\n"
                "  fsdp-ckpt diff run-a/step-10 run-b/step-10 --rtol 1e-5 --atol 1e-8",
    .run = run};
