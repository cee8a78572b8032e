/* A directory with one torch.save file per rank, or several families of such files. */
#include "formats/common/archive/tree.h"
#include "formats/common/foreign.h"
#include "formats/common/join/join.h"
#include "formats/common/listing.h"
#include "formats/common/notes.h"
#include "formats/common/probe.h"
#include "formats/common/source/pieces.h"
#include "formats/common/unflatten/fairscale.h"
#include "formats/common/unflatten/flat.h"
#include "formats/formats.h"
#include "formats/per_rank/names.h"
#include "tree/intern.h"

#include <stdlib.h>
#include <string.h>

#define PEEK_SIZE (256 * FSDP_KIB)

typedef struct {
    size_t family, file;
    uint64_t rank;
} member;

typedef struct {
    fsdp_source *source;
    fsdp_join join;
    fsdp_interner families;
    fsdp_node **damage; /* by family: an unreadable node, if it lacks a file or has a bad one */
    fsdp_buf members;
    uint64_t world_size;
    bool has_shards;
} reader;

static bool peek(const fsdp_probe *probe, const char *name, bool for_shards)
{
    static const char *const signs[] = {"DTensor", "ShardedTensor", "flat_param"};
    fsdp_path path = fsdp_path_in(probe->path, "%s", name);
    fsdp_probe file = {.path = path.text};
    const fsdp_buf *start = &file.contents;
    bool is_torch =
        fsdp_storage_read_part(&file.contents, NULL, file.path, 0,
                               for_shards ? PEEK_SIZE : FSDP_PROBE_SIZE, NULL) == FSDP_OK &&
        fsdp_torch_format.recognise(&file);
    bool found = is_torch && !for_shards;

    for (size_t i = 0; is_torch && !found && i < FSDP_COUNT_OF(signs); i++)
        found = memmem(start->data, start->size, signs[i], strlen(signs[i])) != NULL;
    fsdp_buf_free(&file.contents);
    return found;
}

/* A file with a usual ending counts whatever is in it, so that damage is reported. */
static bool is_named_for_a_rank(const fsdp_probe *probe, const char *name)
{
    const char *dot = strrchr(name, '.');

    if (name[0] == '.' || !fsdp_parse_rank_name(name).says_rank)
        return false;
    return fsdp_has_torch_ending(name) ||
           ((!dot || strpbrk(dot, "0123456789") || strcmp(dot, ".pkl") == 0) &&
            peek(probe, name, false));
}

static bool holds_shards(const fsdp_probe *probe, const char *name)
{
    return name[0] != '.' && fsdp_has_torch_ending(name) && peek(probe, name, true);
}

static bool has_any(const fsdp_probe *probe, bool (*test)(const fsdp_probe *, const char *))
{
    for (const char *name = NULL; (name = fsdp_next_name(&probe->contents, name));)
        if (test(probe, name))
            return true;
    return false;
}

static bool is_named_shard(const fsdp_probe *probe, const char *name)
{
    return is_named_for_a_rank(probe, name) && peek(probe, name, true);
}

/* Beside a Hugging Face model, the ranks' files must have more than RNG states to count. */
static bool recognise(const fsdp_probe *probe)
{
    if (!probe->is_directory || fsdp_is_other_trainers(probe))
        return false;
    if (fsdp_hf_format.recognise(probe))
        return has_any(probe, is_named_shard);
    return has_any(probe, is_named_for_a_rank) || has_any(probe, holds_shards);
}

static fsdp_status read_index(fsdp_buf *out, const fsdp_probe *probe, fsdp_error *err)
{
    bool by_name = has_any(probe, is_named_for_a_rank);
    fsdp_buf list = {0};
    fsdp_status st = fsdp_probe_match(&list, probe, "*", err);
    const char **names = (const char **)list.data;

    for (size_t i = 0; st == FSDP_OK && i < list.size / sizeof *names; i++)
        if ((by_name ? is_named_for_a_rank : holds_shards)(probe, names[i]))
            st = fsdp_listing_add(out, probe->path, names[i], err);
    fsdp_buf_free(&list);
    return st;
}

static fsdp_status find_family(size_t *out, reader *r, const fsdp_rank_name *name, fsdp_error *err)
{
    const char *family = *name->family ? name->family : "state";

    return fsdp_intern(out, &r->families, family, strlen(family), err);
}

static fsdp_status find_rank(uint64_t *out, reader *r, const fsdp_rank_name *name,
                             const fsdp_job_facts *facts, fsdp_error *err)
{
    *out = facts->knows_rank ? facts->rank : name->rank;
    if (!facts->knows_rank && !name->has_number)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "neither its contents nor its name give its rank; name it like rank_0.pt");
    r->has_shards |= facts->has_shards;
    r->world_size = fsdp_max(r->world_size, fsdp_max(name->world_size, facts->least_world_size));
    if (*out >= FSDP_MAX_FILES || r->world_size > FSDP_MAX_FILES)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "its rank or world size is over the limit of %zu", FSDP_MAX_FILES);
    r->world_size = fsdp_max(r->world_size, *out + 1);
    return FSDP_OK;
}

/* Damage costs only its own family, and in a salvage only what its file held. */
static fsdp_status note_damage(reader *r, size_t family, fsdp_status st, fsdp_error *err)
{
    if (st != FSDP_ERR_DAMAGED)
        return st;
    if (r->families.count == 1 && !r->source->salvages)
        return fsdp_suggest_salvage(st, err);
    return r->damage[family]
               ? FSDP_OK
               : fsdp_node_unreadable(&r->damage[family], &r->source->catalog.arena, err, err);
}

static fsdp_status add_file(reader *r, const fsdp_listed_file *listed, fsdp_error *err)
{
    fsdp_rank_name name = fsdp_parse_rank_name(listed->name);
    fsdp_job_facts facts = {0};
    fsdp_arena arena = {0};
    fsdp_torch_tree tree = {r->source, &arena, FSDP_JOIN_DEPTH, &facts};
    fsdp_node *root = NULL;
    member m = {0};
    fsdp_status st = fsdp_listing_open(&m.file, r->source, listed, err);

    if (st == FSDP_OK)
        st = find_family(&m.family, r, &name, err);
    if (st == FSDP_OK)
        st = fsdp_torch_read_file(&root, &tree, m.file, err);
    if (st == FSDP_OK) {
        st = find_rank(&m.rank, r, &name, &facts, err);
        if (st == FSDP_OK)
            st = fsdp_fairscale_unflatten(&root, &arena, &facts, &m.rank, err);
        if (st == FSDP_OK) /* again, with what fairscale's metadata added to the facts */
            st = find_rank(&m.rank, r, &name, &facts, err);
        fsdp_files_blame(r->source->files, m.file, st, err);
    }
    if (st == FSDP_OK)
        st = fsdp_join_add(
            &r->join, r->families.count > 1 ? fsdp_interned_text(&r->families, m.family) : NULL,
            m.rank, root, err);
    if (st == FSDP_OK)
        fsdp_buf_add(&r->members, &m, sizeof m);
    st = note_damage(r, m.family, st, err);
    fsdp_arena_free(&arena);
    return st == FSDP_OK ? fsdp_buf_check(&r->members, err) : st;
}

static int by_family(const void *left, const void *right)
{
    const member *a = left, *b = right;

    if (a->family != b->family)
        return fsdp_order(a->family, b->family);
    return a->rank != b->rank ? fsdp_order(a->rank, b->rank) : fsdp_order(a->file, b->file);
}

static const char *name_of(const reader *r, const member *m)
{
    return fsdp_path_base(fsdp_files_path(r->source->files, m->file));
}

static fsdp_status check_family(const reader *r, const member *members, size_t count,
                                fsdp_error *err)
{
    fsdp_buf ranks = {0};
    fsdp_status st;

    for (size_t i = 1; i < count; i++)
        if (members[i].rank == members[i - 1].rank)
            return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                             "%s has two files of rank %" PRIu64
                             ", %s and %s; move the files of other saves out",
                             r->source->path, members[i].rank, name_of(r, &members[i - 1]),
                             name_of(r, &members[i]));
    for (size_t i = 0; i < count; i++)
        fsdp_buf_u64(&ranks, members[i].rank);
    st = fsdp_check_ranks_present(&ranks, r->world_size, r->source->path, name_of(r, members), err);
    fsdp_buf_free(&ranks);
    return st;
}

static fsdp_status check_families(reader *r, fsdp_error *err)
{
    member *members = (member *)r->members.data;
    size_t count = r->members.size / sizeof *members;
    fsdp_status st = FSDP_OK;

    if (count > 0)
        qsort(members, count, sizeof *members, by_family);
    for (size_t i = 0, end = 0; st == FSDP_OK && i < count; i = end) {
        while (end < count && members[end].family == members[i].family)
            end++;
        st = note_damage(r, members[i].family, check_family(r, members + i, end - i, err), err);
    }
    return st;
}

static fsdp_status mark_damage(reader *r, size_t family, fsdp_error *err)
{
    fsdp_catalog *catalog = &r->source->catalog;
    const char *name = fsdp_interned_text(&r->families, family);
    fsdp_node *key = fsdp_node_new_text(&catalog->arena, FSDP_NODE_STRING, name, strlen(name));
    fsdp_node *damage = r->damage[family], **tree = &catalog->root;
    size_t position;

    damage->text.may_be_subtree = true;
    if (!*tree)
        return fsdp_damaged(err, "%s", damage->text.data);
    if (r->families.count > 1) {
        if (!key || !fsdp_dict_position(&position, catalog->root, key))
            return fsdp_node_add(&catalog->arena, catalog->root, key, damage)
                       ? FSDP_OK
                       : fsdp_fail_memory(err);
        tree = &catalog->root->items.values[position];
    }
    if (r->source->salvages)
        fsdp_note_lost_rank(r->source, r->families.count > 1 ? *tree : NULL, damage->text.data);
    else
        *tree = damage;
    return FSDP_OK;
}

static fsdp_status open_source(fsdp_source *source, const fsdp_buf *index, fsdp_error *err)
{
    reader r = {.source = source, .join.source = source};
    fsdp_cursor first = fsdp_cursor_over(index->data, index->size), second = first;
    fsdp_status st = fsdp_storages_init(source, err);
    fsdp_listed_file listed;

    for (size_t family; st == FSDP_OK && fsdp_listing_next(&listed, &first);) {
        fsdp_rank_name name = fsdp_parse_rank_name(listed.name);

        st = find_family(&family, &r, &name, err);
    }
    r.damage = fsdp_arena_alloc(&r.join.arena, r.families.count, sizeof(fsdp_node *));
    if (st == FSDP_OK && !r.damage)
        st = fsdp_fail_memory(err);
    while (st == FSDP_OK && fsdp_listing_next(&listed, &second))
        st = add_file(&r, &listed, err);
    if (st == FSDP_OK)
        st = check_families(&r, err);
    if (st == FSDP_OK && r.join.root)
        st = fsdp_join_finish(&r.join, r.world_size, r.has_shards, err);
    for (size_t i = 0; st == FSDP_OK && i < r.families.count; i++)
        st = r.damage[i] ? mark_damage(&r, i, err) : FSDP_OK;
    if (st == FSDP_OK && !source->catalog.root)
        st = fsdp_damaged(err, "the index is garbled");
    if (st == FSDP_OK) {
        fsdp_note_flat_vectors(source, source->catalog.root);
        st = fsdp_pieces_tie(source->catalog.root, err);
    }
    source->catalog.world_size = r.world_size;
    source->caveat = "torch.save files have no save id: whether all of them come from one save was "
                     "not checked";
    fsdp_join_free(&r.join);
    fsdp_interner_free(&r.families);
    fsdp_buf_free(&r.members);
    return st;
}

const fsdp_format fsdp_ranks_format = {
    .name = "ranks",
    .recognise = recognise,
    .read_index = read_index,
    .open = open_source,
    .keeps_keys = true,
};
