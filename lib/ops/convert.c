/* Merge and reshard: any checkpoint into any writer, with a new layout. */
#include "checkpoint/commit.h"
#include "checkpoint/detect.h"
#include "checkpoint/guard.h"
#include "checkpoint/leftovers.h"
#include "checkpoint/open.h"
#include "copy/cast_source.h"
#include "copy/target_layout.h"
#include "ops/operation.h"
#include "ops/partition.h"
#include "tensor/cast.h"
#include "tree/serialize_report.h"
#include "util/abi.h"

/* How much of a tensor the items that its CRC comes from have. */
typedef enum {
    UNSEEN,
    SEEN_IN_PARTS,
    SEEN_WHOLE
} sighting;

typedef struct {
    fsdp_operation team;
    fsdp_checkpoint *input;
    const char *path;
    const fsdp_format *format;
    fsdp_write_options options;
    size_t world_size;
    bool sharded;
    const fsdp_scheme *scheme; /* NULL for one file */

    fsdp_source *source; /* the input's, or `adapted` */
    fsdp_source adapted;
    fsdp_arena arena;
    const fsdp_layout **layouts; /* by tensor id */
    uint64_t *crcs;
    sighting *seen;
    fsdp_partition shards; /* those that this rank writes */
    fsdp_save_id id;
    fsdp_sink *sink; /* NULL if there are none */

    /* Rank 0's. */
    fsdp_commit commit;
    fsdp_buf receipts;
} conversion;

/* A file has one writer: pages that two hosts write at once do not survive on NFS. */
static fsdp_status plan(conversion *c, fsdp_error *err)
{
    const fsdp_catalog *catalog = &c->source->catalog;
    uint64_t *sizes = fsdp_arena_alloc(&c->arena, c->world_size, sizeof *sizes);
    fsdp_status st;

    c->crcs = fsdp_arena_alloc(&c->arena, catalog->tensor_count, sizeof *c->crcs);
    c->seen = fsdp_arena_alloc(&c->arena, catalog->tensor_count, sizeof *c->seen);
    if (!sizes || !c->crcs || !c->seen)
        return fsdp_fail_memory(err);
    st = fsdp_target_layouts(&c->layouts, &c->arena, catalog, c->world_size, err);
    for (size_t i = 0; st == FSDP_OK && i < catalog->tensor_count; i++) {
        const fsdp_layout *layout = c->layouts[i];

        c->team.total_bytes += catalog->tensors[i]->info.bytes;
        for (size_t piece = 0; piece < layout->count; piece++)
            sizes[fsdp_layout_file(layout, piece)] +=
                fsdp_tensor_piece_bytes(catalog->tensors[i], layout, piece);
    }
    c->shards = fsdp_partition_by_size(&c->team.group, sizes, c->world_size);
    return st;
}

static fsdp_status create_sink(conversion *c, fsdp_error *err)
{
    const fsdp_group *group = &c->team.group;
    fsdp_target target = {.path = c->sharded ? c->path : fsdp_commit_target(&c->commit),
                          .save_id = c->id,
                          .catalog = &c->source->catalog,
                          .layouts = c->layouts,
                          .kind = c->sharded ? FSDP_KIND_SHARDED : FSDP_KIND_FULL,
                          .world_size = c->world_size,
                          .first_shard = c->shards.first,
                          .shard_count = c->shards.end - c->shards.first,
                          .compression = c->options.compression,
                          .report = &c->team.report,
                          .max_file_size = c->options.max_shard_size,
                          .assets = c->options.assets,
                          .source_path = c->source->path,
                          .cast = c->options.dtype};
    fsdp_status st = FSDP_OK;

    if (group->rank > 0)
        st = fsdp_commit_await(c->path, c->scheme, &c->id, group->timeout / 2, err);
    return st == FSDP_OK ? c->format->create(&c->sink, &target, err) : st;
}

/* A writer may want a tensor more than once, but in parts only once. */
static void note_crc(conversion *c, size_t id, sighting seen, uint64_t crc)
{
    if (seen < c->seen[id])
        return;
    c->crcs[id] = seen == SEEN_WHOLE ? crc : c->crcs[id] ^ crc;
    c->seen[id] = seen;
}

static bool is_whole(const fsdp_sink *sink, const fsdp_item *item)
{
    uint64_t elements = 0;

    for (size_t i = 0; i < item->run_count; i++) {
        fsdp_run run = {.count = item->tensor->info.elements};

        if (sink->ops->describe)
            sink->ops->describe(&run, sink, item, i);
        elements += run.count;
    }
    return elements == item->tensor->info.elements;
}

static fsdp_status copy(conversion *c, fsdp_error *err)
{
    fsdp_status st = create_sink(c, err);

    if (st == FSDP_OK)
        st = fsdp_operation_execute(&c->team, c->sink, err);
    for (size_t i = 0; st == FSDP_OK && i < c->sink->item_count; i++) {
        const fsdp_item *item = &c->sink->items[i];
        sighting seen = is_whole(c->sink, item) ? SEEN_WHOLE : SEEN_IN_PARTS;

        note_crc(c, item->tensor->id, seen, item->crc);
        if (seen == SEEN_WHOLE)
            st = fsdp_check_fingerprint(c->source, item, err);
    }
    if (st == FSDP_OK && c->source == &c->adapted)
        st = fsdp_check_cast_inputs(c->source, err);
    return fsdp_suggest_salvage(st, err);
}

/* Every rank needs some rows of a flat parameter, but only one need read it all for its checksum.
 */
static fsdp_status copy_and_check(conversion *c, fsdp_error *err)
{
    fsdp_source *input = &c->input->source;
    fsdp_status st = FSDP_OK;
    fsdp_partition ours;

    input->makes_passes = c->team.group.size > 1;
    ours = fsdp_partition_evenly(&c->team.group, input->makes_passes ? input->pass_count : 0);
    if (c->shards.first < c->shards.end)
        st = copy(c, err);
    input->makes_passes = false;
    for (size_t i = ours.first; st == FSDP_OK && i < ours.end; i++) {
        st = fsdp_suggest_salvage(input->ops->make_pass(input, i, err), err);
        if (st == FSDP_OK)
            st = fsdp_operation_step(&c->team, err);
    }
    return st;
}

/* The account is the sink's receipt, and what this rank has of each tensor's CRC. */
static fsdp_status work(fsdp_buf *account, void *context, fsdp_error *err)
{
    conversion *c = context;
    fsdp_status st = copy_and_check(c, err);
    fsdp_buf receipt = {0};

    if (st == FSDP_OK && c->sink)
        st = c->sink->ops->finish(&receipt, c->sink, c->crcs, err);
    fsdp_buf_sized(account, receipt.data, receipt.size);
    fsdp_buf_free(&receipt);
    for (size_t i = 0; i < c->source->catalog.tensor_count; i++) {
        fsdp_buf_uint(account, c->seen[i], 1);
        fsdp_buf_u64(account, c->crcs[i]);
        c->seen[i] = UNSEEN;
        c->crcs[i] = 0;
    }
    return st;
}

static bool hear(void *context, fsdp_cursor *account)
{
    conversion *c = context;
    size_t size;
    const char *receipt = fsdp_take_sized(&size, account);

    fsdp_buf_add(&c->receipts, receipt, size);
    for (size_t i = 0; i < c->source->catalog.tensor_count; i++) {
        sighting seen = (sighting)fsdp_take_uint(account, 1);

        note_crc(c, i, seen, fsdp_take_u64(account));
    }
    return true;
}

static fsdp_status publish(void *context, fsdp_error *err)
{
    conversion *c = context;
    const fsdp_catalog *catalog = &c->source->catalog;
    fsdp_summary *summary = &c->team.report.summary;
    fsdp_status st = fsdp_buf_check(&c->receipts, err);
    fsdp_buf marker = {0};

    for (size_t i = 0; st == FSDP_OK && i < catalog->tensor_count; i++)
        if (c->seen[i] == SEEN_IN_PARTS)
            st = fsdp_check_fingerprint(
                c->source, &(fsdp_item){.tensor = catalog->tensors[i], .crc = c->crcs[i]}, err);
    fsdp_suggest_salvage(st, err);
    if (st == FSDP_OK && c->scheme)
        st = c->sink->ops->seal(&marker, c->sink, c->crcs, &c->receipts, err);
    if (st == FSDP_OK)
        st = fsdp_commit_publish(&c->commit, &marker, err);
    fsdp_buf_free(&marker);
    fsdp_report_count(&c->team.report, catalog);
    summary->has_fingerprint = fsdp_catalog_fingerprint(&summary->fingerprint, catalog, c->crcs);
    return st;
}

/* One process has nobody to tell, and can wait until its sink has let go of the files. */
static void clear_away(void *context)
{
    conversion *c = context;

    if (c->team.group.size > 1)
        fsdp_commit_end(&c->commit);
}

static fsdp_status check_options(const conversion *c, fsdp_error *err)
{
    const fsdp_write_options *o = &c->options;
    const char *dtype = fsdp_dtype_name(o->dtype);

    if (o->dtype != FSDP_DTYPE_INVALID && !fsdp_dtype_can_cast(o->dtype))
        return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                         "tensors can be cast only to a real float dtype, not to %s",
                         dtype ? dtype : "an unknown one");
    if (o->dtype == FSDP_DTYPE_INVALID && o->keep_dtype && *o->keep_dtype)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                         "there are exceptions to a cast, but no dtype to cast to");
    if (!c->format->model_scheme && (o->max_shard_size > 0 || o->assets))
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "the %s format has no %s; hf has", c->format->name,
                         o->assets ? "assets" : "shards of a given size");
    return FSDP_OK;
}

static fsdp_status check_request(conversion *c, const fsdp_write_options *options, fsdp_error *err)
{
    fsdp_status st =
        fsdp_import_options(&c->options, sizeof c->options, options, FSDP_WRITE_OVERWRITE, err);

    if (st != FSDP_OK)
        return st;
    if (c->options.reserved != 0 || c->options.reserved2 != 0)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "the options' reserved fields must be 0");
    if (!c->path || !*c->path)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "the output's path is empty");
    if (c->world_size < 1 || c->world_size > FSDP_MAX_FILES)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "the world size must be from 1 to %zu",
                         FSDP_MAX_FILES);
    st = fsdp_choose_writer(&c->format, c->options.format, c->path, c->sharded,
                            c->options.compression, err);
    if (st != FSDP_OK)
        return st;
    c->scheme = c->sharded ? c->format->scheme : c->format->model_scheme;
    st = check_options(c, err);
    if (st == FSDP_OK)
        st = fsdp_catalog_check_readable(&c->input->source.catalog, err);
    if (st == FSDP_OK && !c->sharded)
        st = fsdp_check_mergeable(c->input, err);
    return st == FSDP_OK ? fsdp_check_input_is_safe(&c->input->source, c->path, c->scheme, err)
                         : st;
}

static fsdp_status prepare(conversion *c, fsdp_error *err)
{
    fsdp_source *input = &c->input->source;
    fsdp_report *report = &c->team.report;
    size_t shards = c->sharded ? c->world_size : 0;
    fsdp_status st = FSDP_OK;

    fsdp_report_notes(report, c->input);
    if (input->catalog.idle_renames)
        fsdp_report_remark(report, "no name has the prefix of %s", input->catalog.idle_renames);
    c->source = fsdp_needs_cast_source(input, c->format, shards, &c->options) ? &c->adapted : input;
    if (c->source != input)
        st = fsdp_cast_source_init(c->source, input, c->format, shards, &c->options, report, err);
    c->team.job.source = c->source;
    c->team.job.checksum = true;
    return st == FSDP_OK ? plan(c, err) : st;
}

static fsdp_status agree_on_request(conversion *c, fsdp_status mine)
{
    const fsdp_write_options *o = &c->options;
    fsdp_buf details = {0};

    if (mine == FSDP_OK) {
        fsdp_buf_printf(&details, "to %s (%zu shards, %s%s, ", c->path, c->world_size,
                        c->format->name, o->compression == FSDP_COMPRESS_ZSTD ? ", zstd" : "");
        fsdp_describe_globs(&details, "cast to", (const char *[]){fsdp_dtype_name(o->dtype), NULL});
        fsdp_describe_globs(&details, "keep", o->keep_dtype);
        fsdp_buf_printf(&details, "flags %" PRIu64 ")", o->flags);
    }
    return fsdp_operation_agree(&c->team, mine, o->resources, "convert", &details);
}

static fsdp_status begin_commit(conversion *c)
{
    bool overwrite = (c->options.flags & FSDP_WRITE_OVERWRITE) && !c->format->model_scheme;
    fsdp_group *group = &c->team.group;
    fsdp_status st = FSDP_OK;
    fsdp_buf id = {0};
    fsdp_cursor in;

    if (group->rank == 0 && c->sharded)
        fsdp_note_what_is_hidden(&c->team.report, c->path);
    if (group->rank == 0 && c->format->check_output)
        st = c->format->check_output(&c->team.report, c->path, overwrite, &group->err);
    if (group->rank == 0 && st == FSDP_OK)
        st = fsdp_commit_begin(&c->commit, c->path, c->scheme, overwrite, &group->err);
    if (group->rank == 0 && st == FSDP_OK)
        fsdp_make_room(&c->commit, &c->source->catalog);
    if (st != FSDP_OK)
        clear_away(c);
    fsdp_buf_add(&id, c->commit.id.text, FSDP_SAVE_ID_SIZE);
    st = fsdp_broadcast(group, st, &id);
    in = fsdp_cursor_over(id.data, id.size);
    fsdp_take_copy(c->id.text, &in, FSDP_SAVE_ID_SIZE);
    fsdp_buf_free(&id);
    return st;
}

static fsdp_status convert(fsdp_report **out, conversion *c, const fsdp_write_options *options,
                           fsdp_error *err)
{
    static const fsdp_operation_ops ops = {work, hear, publish, clear_away};
    fsdp_status st;

    fsdp_operation_init(&c->team, c->input, NULL, c->sharded);
    st = check_request(c, options, &c->team.group.err);
    if (st == FSDP_OK)
        st = prepare(c, &c->team.group.err);
    st = agree_on_request(c, st);
    if (st == FSDP_OK)
        st = begin_commit(c);
    if (st == FSDP_OK)
        st = fsdp_operation_run(&c->team, &ops, c);
    if (c->sink)
        c->sink->ops->release(c->sink);
    fsdp_commit_end(&c->commit);
    fsdp_buf_free(&c->receipts);
    fsdp_catalog_free(&c->adapted.catalog);
    fsdp_arena_free(&c->arena);
    return fsdp_operation_end(out, &c->team, st, err);
}

fsdp_status fsdp_merge(fsdp_report **out, fsdp_checkpoint *checkpoint, const char *path,
                       const fsdp_write_options *options, fsdp_error *err)
{
    conversion c = {.input = checkpoint, .path = path, .world_size = 1};

    return convert(out, &c, options, err);
}

fsdp_status fsdp_reshard(fsdp_report **out, fsdp_checkpoint *checkpoint, const char *path,
                         size_t world_size, const fsdp_write_options *options, fsdp_error *err)
{
    conversion c = {.input = checkpoint, .path = path, .world_size = world_size, .sharded = true};

    return convert(out, &c, options, err);
}
