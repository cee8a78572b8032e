/* Verify: read everything, and report every problem rather than stop at the first. */
#include "ops/operation.h"
#include "ops/partition.h"
#include "ops/stats_sink.h"
#include "tensor/dtype.h"
#include "tree/intern.h"
#include "tree/serialize_report.h"
#include "util/abi.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    fsdp_damage where;
    size_t cause; /* its number in `causes` */
} wound;

/* What reading a tensor, or some of it, has shown. */
typedef struct {
    uint64_t crc;
    uint64_t nan, inf, first_bad;
} reading;

typedef struct {
    fsdp_operation team;
    fsdp_checkpoint *checkpoint;
    fsdp_verify_options options;
    fsdp_buf wounds;
    fsdp_interner causes;
    fsdp_arena arena;
    reading *readings; /* by tensor id */
    bool *is_damaged;
} verification;

/* An entry that is unreadable but not damaged leaves the verdict open. */
static fsdp_status check_entries(const fsdp_catalog *catalog, fsdp_error *err)
{
    for (size_t i = 0; i < catalog->entry_count; i++) {
        const fsdp_leaf *leaf = &catalog->entries[i].leaf;

        if (leaf->node->type == FSDP_NODE_UNREADABLE && leaf->node->text.status != FSDP_ERR_DAMAGED)
            return fsdp_fail(err, leaf->node->text.status, "cannot read '%s': %s", leaf->name,
                             leaf->node->text.data);
    }
    return FSDP_OK;
}

static void report_entries(fsdp_report *report, const fsdp_catalog *catalog)
{
    for (size_t i = 0; i < catalog->entry_count; i++) {
        const fsdp_leaf *leaf = &catalog->entries[i].leaf;

        if (leaf->node->type == FSDP_NODE_UNREADABLE)
            fsdp_report_add(report, (fsdp_finding){.type = FSDP_FOUND_DAMAGE, .name = leaf->name},
                            "cannot read '%s': %s", leaf->name, leaf->node->text.data);
    }
}

static fsdp_status check_file(fsdp_report *found, verification *v, size_t file, fsdp_error *err)
{
    fsdp_finding finding = {.type = FSDP_FOUND_DAMAGE,
                            .file = fsdp_checkpoint_file(v->checkpoint, file)};
    fsdp_error cause;
    fsdp_status st = fsdp_check_file(v->checkpoint, file, true, &cause);

    if (st == FSDP_ERR_DAMAGED)
        fsdp_report_add(found, finding, "%s", cause.message);
    return st == FSDP_OK || st == FSDP_ERR_DAMAGED ? fsdp_operation_step(&v->team, err)
                                                   : fsdp_error_pass(err, &cause);
}

/* Our share of all files; or, for a selection, of those that it has a piece in. */
static fsdp_status check_files(fsdp_buf *account, verification *v, fsdp_error *err)
{
    const fsdp_checkpoint *checkpoint = v->checkpoint;
    const fsdp_catalog *catalog = &checkpoint->source.catalog;
    size_t *files = fsdp_arena_alloc(&v->arena, checkpoint->info.file_count, sizeof *files);
    fsdp_status st = FSDP_OK;
    fsdp_report found = {0};
    fsdp_partition ours;
    size_t count = 0;

    if (!files)
        return fsdp_fail_memory(err);
    for (size_t i = 0; checkpoint->is_selection && i < catalog->tensor_count; i++)
        for (size_t piece = 0; piece < catalog->tensors[i]->layout->count; piece++)
            files[fsdp_layout_file(catalog->tensors[i]->layout, piece)] = true;
    for (size_t i = 0; i < checkpoint->info.file_count; i++)
        if (files[i] || !checkpoint->is_selection)
            files[count++] = i; /* the marks become a list */
    ours = fsdp_partition_evenly(&v->team.group, count);
    for (size_t i = ours.first; st == FSDP_OK && i < ours.end; i++)
        st = check_file(&found, v, files[i], err);
    fsdp_put_findings(account, &found);
    return fsdp_report_deliver(NULL, &found, st, err);
}

/* Makes `a` cover `b` too, if the two are one stretch with one cause. */
static bool absorb(wound *a, const wound *b)
{
    if (a->where.tensor != b->where.tensor || a->where.piece != b->where.piece ||
        a->cause != b->cause || b->where.begin > a->where.end || a->where.begin > b->where.end)
        return false;
    a->where.begin = fsdp_min(a->where.begin, b->where.begin);
    a->where.end = fsdp_max(a->where.end, b->where.end);
    return true;
}

static void note_damage(void *context, const fsdp_damage *damage, const char *cause)
{
    verification *v = context;
    size_t count = v->wounds.size / sizeof(wound);
    wound found = {.where = *damage};

    v->is_damaged[damage->tensor->id] = true;
    if (fsdp_intern(&found.cause, &v->causes, cause, strlen(cause), NULL) != FSDP_OK)
        v->wounds.failed = true;
    else if (count == 0 || !absorb((wound *)v->wounds.data + count - 1, &found))
        fsdp_buf_add(&v->wounds, &found, sizeof found);
}

static int by_place(const void *left, const void *right)
{
    const fsdp_damage *a = &((const wound *)left)->where, *b = &((const wound *)right)->where;

    if (a->tensor != b->tensor)
        return fsdp_order(a->tensor->id, b->tensor->id);
    return a->piece != b->piece ? fsdp_order(a->piece, b->piece) : fsdp_order(a->begin, b->begin);
}

static void report_wounds(verification *v)
{
    size_t count = v->wounds.size / sizeof(wound);
    wound *wounds = (wound *)v->wounds.data;

    if (count > 0)
        qsort(wounds, count, sizeof *wounds, by_place);
    for (size_t i = 0; i < count;) {
        wound merged = wounds[i++];
        const fsdp_tensor *tensor = merged.where.tensor;
        size_t file = fsdp_layout_file(tensor->layout, merged.where.piece);
        fsdp_error text;

        while (i < count && absorb(&merged, &wounds[i]))
            i++;
        fsdp_error_set(&text, FSDP_ERR_DAMAGED, "%s", fsdp_interned_text(&v->causes, merged.cause));
        fsdp_damage_blame(&text, &v->checkpoint->source, &merged.where);
        fsdp_report_add(&v->team.report,
                        (fsdp_finding){.type = FSDP_FOUND_DAMAGE,
                                       .name = tensor->info.name,
                                       .file = fsdp_checkpoint_file(v->checkpoint, file)},
                        "%s", text.message);
    }
}

static void report_not_finite(verification *v, const fsdp_tensor *tensor)
{
    const reading *total = &v->readings[tensor->id];
    fsdp_box whole = fsdp_tensor_box(tensor);
    uint64_t index[FSDP_MAX_DIMS];

    if (total->nan + total->inf == 0 || v->is_damaged[tensor->id])
        return;
    fsdp_box_locate(index, &whole, total->first_bad);
    fsdp_report_add(&v->team.report,
                    (fsdp_finding){.type = FSDP_FOUND_NOT_FINITE,
                                   .name = tensor->info.name,
                                   .count = total->nan + total->inf,
                                   .ndim = whole.ndim,
                                   .first_index = index},
                    "tensor '%s' has %" PRIu64 " NaN and %" PRIu64 " inf, the first at %s",
                    tensor->info.name, total->nan, total->inf,
                    fsdp_show_dims(whole.ndim, index).text);
}

/* `crcs` has room for every tensor's. */
static void report_fingerprints(verification *v, uint64_t *crcs)
{
    const fsdp_source *source = &v->checkpoint->source;
    fsdp_report *report = &v->team.report;
    fsdp_summary *summary = &report->summary;
    fsdp_error cause;

    for (size_t i = 0; i < source->catalog.tensor_count; i++) {
        fsdp_item item = {.tensor = source->catalog.tensors[i],
                          .crc = v->readings[i].crc,
                          .damaged = v->is_damaged[i]};

        crcs[i] = item.crc;
        if (fsdp_check_fingerprint(source, &item, &cause) != FSDP_OK)
            fsdp_report_add(
                report, (fsdp_finding){.type = FSDP_FOUND_DAMAGE, .name = item.tensor->info.name},
                "%s", cause.message);
    }
    if (summary->problems == 0)
        summary->has_fingerprint =
            fsdp_catalog_fingerprint(&summary->fingerprint, &source->catalog, crcs);
    if (summary->has_fingerprint && v->options.expect && *v->options.expect != summary->fingerprint)
        fsdp_report_add(report, (fsdp_finding){.type = FSDP_FOUND_FINGERPRINT},
                        "the fingerprint is %016" PRIx64 ", not the expected %016" PRIx64,
                        summary->fingerprint, *v->options.expect);
}

static void report_limits(verification *v)
{
    const fsdp_source *source = &v->checkpoint->source;
    const fsdp_finding note = {.type = FSDP_FOUND_UNCHECKED};

    if (source->unchecked)
        fsdp_report_add(
            &v->team.report, note,
            "the safetensors format has no checksums: the structure was checked, but the "
            "contents were not checked%s",
            v->options.expect ? " except against the expected fingerprint" : "");
    else if (v->team.report.summary.unchecked_bytes > 0 && v->wounds.size == 0)
        fsdp_report_add(&v->team.report, note,
                        "%" PRIu64
                        " bytes of tensor contents have no checksum and were not checked",
                        v->team.report.summary.unchecked_bytes);
    if (source->caveat)
        fsdp_report_add(&v->team.report, note, "%s", source->caveat);
}

static fsdp_status conclude(void *context, fsdp_error *err)
{
    verification *v = context;
    const fsdp_catalog *catalog = &v->checkpoint->source.catalog;
    uint64_t *crcs = fsdp_arena_alloc(&v->arena, catalog->tensor_count, sizeof *crcs);

    if (!crcs || v->wounds.failed)
        return fsdp_fail_memory(err);
    report_entries(&v->team.report, catalog);
    report_wounds(v);
    report_fingerprints(v, crcs);
    for (size_t i = 0; i < catalog->tensor_count; i++)
        report_not_finite(v, catalog->tensors[i]);
    fsdp_report_notes(&v->team.report, v->checkpoint);
    report_limits(v);
    fsdp_report_count(&v->team.report, catalog);
    return FSDP_OK;
}

/* An account has the findings about files, the readings, and the wounds. */

static void put_readings(fsdp_buf *account, const fsdp_sink *sink)
{
    fsdp_buf_u64(account, sink->item_count);
    for (const fsdp_item *item = sink->items; item < sink->items + sink->item_count; item++) {
        fsdp_running_stats tally =
            item->target ? fsdp_stats_sink_total(item) : (fsdp_running_stats){0};

        fsdp_buf_u64(account, item->tensor->id);
        fsdp_buf_add(account, &(reading){item->crc, tally.nan, tally.inf, tally.first_bad},
                     sizeof(reading));
    }
}

static bool take_reading(verification *v, fsdp_cursor *in)
{
    uint64_t id = fsdp_take_u64(in);
    reading part, *total;

    fsdp_take_copy(&part, in, sizeof part);
    if (in->failed || id >= v->checkpoint->source.catalog.tensor_count)
        return false;
    total = &v->readings[id];
    if (total->nan + total->inf == 0) /* shares come in order */
        total->first_bad = part.first_bad;
    total->crc ^= part.crc;
    total->nan += part.nan;
    total->inf += part.inf;
    return true;
}

static void move_wounds(fsdp_buf *account, verification *v)
{
    size_t count = v->wounds.size / sizeof(wound);

    account->failed |= v->wounds.failed;
    fsdp_buf_u64(account, count);
    for (size_t i = 0; i < count; i++) {
        const wound *w = (const wound *)v->wounds.data + i;

        fsdp_buf_u64(account, w->where.tensor->id);
        fsdp_buf_u64(account, w->where.piece);
        fsdp_buf_u64(account, w->where.begin);
        fsdp_buf_u64(account, w->where.end);
        fsdp_put_string(account, fsdp_interned_text(&v->causes, w->cause));
    }
    v->wounds.size = 0;
}

static bool take_wound(verification *v, fsdp_cursor *in)
{
    const fsdp_catalog *catalog = &v->checkpoint->source.catalog;
    uint64_t id = fsdp_take_u64(in), piece = fsdp_take_u64(in);
    uint64_t begin = fsdp_take_u64(in), end = fsdp_take_u64(in);
    const char *cause = fsdp_take_string(in);

    if (!cause || id >= catalog->tensor_count || piece >= catalog->tensors[id]->layout->count)
        return false;
    note_damage(v, &(fsdp_damage){catalog->tensors[id], piece, begin, end}, cause);
    return true;
}

static bool hear(void *context, fsdp_cursor *account)
{
    verification *v = context;
    bool makes_sense = true;

    fsdp_take_findings(&v->team.report, account);
    for (uint64_t left = fsdp_take_u64(account); makes_sense && left > 0; left--)
        makes_sense = take_reading(v, account);
    for (uint64_t left = fsdp_take_u64(account); makes_sense && left > 0; left--)
        makes_sense = take_wound(v, account);
    return makes_sense;
}

static fsdp_status check_tensors(fsdp_buf *account, verification *v, fsdp_error *err)
{
    fsdp_source *source = &v->checkpoint->source;
    const fsdp_catalog *catalog = &source->catalog;
    bool finite = v->options.flags & FSDP_VERIFY_FINITE;
    fsdp_stats_sink survey = {0};
    fsdp_sink_partition share;
    fsdp_status st = fsdp_stats_sink_init(&survey, catalog, err);

    for (size_t i = 0; st == FSDP_OK && i < catalog->tensor_count; i++)
        st = fsdp_stats_sink_add(&survey, catalog->tensors[i],
                                 finite && fsdp_dtype_is_float(catalog->tensors[i]->info.dtype),
                                 err);
    if (st == FSDP_OK) {
        fsdp_partition_sink(&share, &survey.sink, &v->team.group);
        st = fsdp_operation_execute(&v->team, &share.sink, err);
        put_readings(account, &share.sink);
        move_wounds(account, v);
    }
    fsdp_stats_sink_free(&survey);
    return st;
}

static fsdp_status work(fsdp_buf *account, void *context, fsdp_error *err)
{
    fsdp_status st = check_files(account, context, err);

    return st == FSDP_OK ? check_tensors(account, context, err) : st;
}

static fsdp_status prepare(verification *v, fsdp_error *err)
{
    const fsdp_catalog *catalog = &v->checkpoint->source.catalog;

    for (size_t i = 0; i < catalog->tensor_count; i++)
        v->team.total_bytes += catalog->tensors[i]->info.bytes;
    v->team.job.checksum = true;
    v->team.job.on_damage = note_damage;
    v->team.job.context = v;
    v->readings = fsdp_arena_alloc(&v->arena, catalog->tensor_count, sizeof *v->readings);
    v->is_damaged = fsdp_arena_alloc(&v->arena, catalog->tensor_count, sizeof *v->is_damaged);
    return v->readings && v->is_damaged ? check_entries(catalog, err) : fsdp_fail_memory(err);
}

fsdp_status fsdp_verify(fsdp_report **out, fsdp_checkpoint *checkpoint,
                        const fsdp_verify_options *options, fsdp_error *err)
{
    static const fsdp_operation_ops ops = {.work = work, .hear = hear, .conclude = conclude};
    verification v = {.checkpoint = checkpoint};
    fsdp_error *cause = &v.team.group.err;
    fsdp_buf details = {0};
    fsdp_status st =
        fsdp_import_options(&v.options, sizeof v.options, options, FSDP_VERIFY_FINITE, cause);

    fsdp_operation_init(&v.team, checkpoint, NULL, true);
    if (st == FSDP_OK && !out)
        st = fsdp_fail(cause, FSDP_ERR_ARGUMENT,
                       "verify gives its verdict in a report; ask for one");
    if (st == FSDP_OK && checkpoint->source.salvages)
        st = fsdp_fail(
            cause, FSDP_ERR_ARGUMENT,
            "FSDP_OPEN_SALVAGE passes over damage that verify must report; open %s without it",
            checkpoint->source.path);
    if (st == FSDP_OK)
        st = prepare(&v, cause);
    fsdp_buf_printf(&details, "(flags %" PRIu64 ")", v.options.flags);
    if (st == FSDP_OK && v.options.expect)
        fsdp_buf_printf(&details, " against %016" PRIx64, *v.options.expect);
    st = fsdp_operation_agree(&v.team, st, v.options.resources, "verify", &details);
    if (st == FSDP_OK)
        st = fsdp_operation_run(&v.team, &ops, &v);
    fsdp_buf_free(&v.wounds);
    fsdp_interner_free(&v.causes);
    fsdp_arena_free(&v.arena);
    return fsdp_operation_end(out, &v.team, st, err);
}
