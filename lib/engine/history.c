#include "engine/history.h"

#include "engine/checkpoint.h"
#include "engine/recognise.h"
#include "formats/formats.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define MAX_STEP_DIGITS 18

const char *fsdp_condition_name(fsdp_condition condition)
{
    static const char *const names[] = {"complete", "incomplete", "damaged", "unreadable"};

    return (size_t)condition < FSDP_COUNT_OF(names) ? names[condition] : NULL;
}

static int64_t number_at(const char *text)
{
    size_t digits = strspn(text, DIGITS);

    return digits > 0 && digits <= MAX_STEP_DIGITS ? strtoll(text, NULL, 10) : -1;
}

/* The number after "step", or else the name's only one if it ends the name; otherwise -1. */
static int64_t number_in_name(const char *name, bool has_ending)
{
    const char *word = strcasestr(name, "step"), *digits = name + strcspn(name, DIGITS);
    const char *ending = has_ending ? strrchr(name, '.') : NULL;
    int64_t number = -1;

    if (word) {
        word += strlen("step");
        number = number_at(word + strspn(word, "s-_=. "));
    }
    if (number < 0 && digits + strspn(digits, DIGITS) == (ending ? ending : strchr(name, '\0')))
        number = number_at(digits);
    return number;
}

/* Adds up the directory's files, and notes those that matter to pruning. */
static fsdp_status survey_directory(fsdp_found *found, fsdp_error *err)
{
    const fsdp_scheme *native = fsdp_hdf5_format.scheme;
    fsdp_buf names = {0}, path = {0};
    fsdp_status st = fsdp_os_list(&names, found->saved.path, err);
    struct stat info;
    fsdp_save_id id;

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));) {
        if (stat(fsdp_path_join(&path, found->saved.path, name), &info) != 0 ||
            !S_ISREG(info.st_mode))
            continue;
        found->saved.bytes += (uint64_t)info.st_size;
        found->is_half_pruned |=
            fsdp_save_id_parse(&id, name, native->marker_prefix, FSDP_PRUNED_ENDING);
        if (strcmp(name, native->marker) == 0)
            found->commit = info;
    }
    if (st == FSDP_OK)
        st = fsdp_buf_check(&path, err);
    fsdp_buf_free(&names);
    fsdp_buf_free(&path);
    return st;
}

/* Reads all but the tensor data. */
static fsdp_status examine(fsdp_found *found, const fsdp_buf *index, fsdp_error *err)
{
    fsdp_open_options options = {sizeof options, FSDP_OPEN_KEEP_UNREADABLE};
    fsdp_saved *saved = &found->saved;
    fsdp_checkpoint *checkpoint;
    const fsdp_checkpoint_info *info;
    fsdp_status st =
        fsdp_open_indexed(&checkpoint, saved->path, found->format, index, &options, err);

    if (st != FSDP_OK)
        return st;
    info = &checkpoint->info;
    saved->world_size = info->world_size;
    if (info->has_step) {
        saved->has_step = true;
        saved->step = info->step;
    }
    if (info->commit_time_ns != 0)
        saved->time_ns = info->commit_time_ns;
    if (info->save_id)
        fsdp_save_id_parse(&found->id, info->save_id, "", "");
    for (size_t i = 0; st == FSDP_OK && i < info->file_count; i++)
        st = fsdp_check_file(checkpoint, i, false, err);
    if (st == FSDP_OK && found->format == &fsdp_hdf5_format)
        st = fsdp_catalog_check_readable(&checkpoint->source.catalog, err);
    fsdp_close(checkpoint);
    return st;
}

/* Leaves the format NULL if it is no checkpoint. A failure is the reason for its condition. */
static fsdp_status judge(fsdp_found *found, fsdp_error *why)
{
    fsdp_saved *saved = &found->saved;
    fsdp_status st = found->is_directory ? survey_directory(found, why) : FSDP_OK;
    fsdp_buf index = {0};
    bool is_committed;

    if (st == FSDP_OK)
        st = fsdp_read_index(&found->format, &index, saved->path, why);
    is_committed = st == FSDP_OK || !found->is_directory;
    if (st == FSDP_OK)
        st = examine(found, &index, why);
    fsdp_buf_free(&index);
    if (!is_committed && found->is_half_pruned && st != FSDP_ERR_MEMORY) {
        found->format = &fsdp_hdf5_format;
        st = fsdp_damaged(why, "it is being pruned, or was when that was cut short");
    }
    /* What cannot even be looked at may be the newest checkpoint, if its name has a number. */
    if (!found->format && st == FSDP_ERR_IO && found->number >= 0)
        saved->format = "unknown";
    else if (found->format)
        saved->format = found->format->name;
    if (st == FSDP_ERR_DAMAGED)
        saved->condition = is_committed ? FSDP_DAMAGED : FSDP_INCOMPLETE;
    else
        saved->condition = st == FSDP_OK ? FSDP_COMPLETE : FSDP_UNREADABLE;
    return st;
}

static fsdp_status add_entry(fsdp_history *history, const char *path, fsdp_error *err)
{
    fsdp_found *found = &history->entries[history->count];
    fsdp_saved *saved = &found->saved;
    struct stat link;
    fsdp_error why;
    fsdp_status st;

    *found = (fsdp_found){0};
    if (lstat(path, &link) != 0 || stat(path, &found->info) != 0 ||
        !(S_ISDIR(found->info.st_mode) || S_ISREG(found->info.st_mode)))
        return FSDP_OK;
    saved->path = fsdp_arena_string(&history->arena, path);
    if (!saved->path)
        return fsdp_fail_memory(err);
    saved->name = fsdp_path_base(saved->path);
    found->is_link = S_ISLNK(link.st_mode);
    found->is_directory = S_ISDIR(found->info.st_mode);
    found->number = number_in_name(saved->name, !found->is_directory);
    saved->has_step = found->number >= 0;
    saved->step = saved->has_step ? found->number : 0;
    saved->time_ns = found->info.st_mtim.tv_sec * 1000000000 + found->info.st_mtim.tv_nsec;
    if (!found->is_directory) {
        found->commit = found->info;
        saved->bytes = (uint64_t)found->info.st_size;
    }
    st = judge(found, &why);
    if (st != FSDP_OK)
        saved->note = fsdp_arena_string(&history->arena, why.message);
    if (st == FSDP_ERR_MEMORY || (st != FSDP_OK && !saved->note))
        return fsdp_fail_memory(err);
    history->count += saved->format != NULL;
    return FSDP_OK;
}

static bool pin_target(fsdp_history *history, const fsdp_found *link)
{
    bool is_listed = false;

    for (fsdp_found *f = history->entries; f < history->entries + history->count; f++) {
        if (!f->is_link && f->info.st_dev == link->info.st_dev &&
            f->info.st_ino == link->info.st_ino)
            is_listed = f->is_pinned = true;
    }
    return is_listed;
}

static void drop_aliases(fsdp_history *history)
{
    for (size_t i = history->count; i-- > 0;)
        if (history->entries[i].is_link && pin_target(history, &history->entries[i]))
            history->entries[i] = history->entries[--history->count];
}

/* Of one step, a directory of ours is the one to resume from: a file is likely an export. */
static int compare_age(const void *left, const void *right)
{
    const fsdp_found *a = left, *b = right;
    bool stepped = a->saved.has_step;
    const int64_t keys[][2] = {
        {a->saved.has_step, b->saved.has_step},
        {a->saved.step, b->saved.step},
        {a->number, b->number},
        {stepped && a->is_directory, stepped && b->is_directory},
        {stepped && a->format == &fsdp_hdf5_format, stepped && b->format == &fsdp_hdf5_format},
        {a->saved.time_ns, b->saved.time_ns}};

    for (size_t i = 0; i < FSDP_COUNT_OF(keys); i++)
        if (keys[i][0] != keys[i][1])
            return keys[i][0] < keys[i][1] ? -1 : 1;
    return strcmp(a->saved.name, b->saved.name);
}

static fsdp_status refuse_root(const char *root, fsdp_error *err)
{
    return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                     "%s is a checkpoint itself; give the directory that holds it", root);
}

/* accelerate's parts, such as "optimizer_0", look like checkpoints of step 0. With later steps in
 * it, the root is a run's directory that also has its final save. */
static bool is_dcp_itself(const fsdp_history *history, const char *root)
{
    for (const fsdp_found *f = history->entries; f < history->entries + history->count; f++)
        if (f->format == &fsdp_hdf5_format || (f->is_directory && f->saved.step > 0))
            return false;
    return fsdp_directory_owner(root) == &fsdp_dcp_format;
}

static fsdp_status fill(fsdp_history *history, const char *root, const fsdp_buf *names,
                        fsdp_error *err)
{
    fsdp_status st = FSDP_OK;
    fsdp_buf path = {0};
    size_t count = 0;
    fsdp_save_id id;

    for (const char *name = NULL; (name = fsdp_next_name(names, name)); count++)
        if (fsdp_hdf5_format.scheme->is_data_file(&id, name))
            return refuse_root(root, err);
    history->entries = fsdp_arena_alloc(&history->arena, count, sizeof *history->entries);
    if (!history->entries)
        return fsdp_fail_memory(err);
    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(names, name));) {
        fsdp_path_join(&path, root, name);
        st = fsdp_buf_check(&path, err);
        if (st == FSDP_OK && name[0] != '.')
            st = add_entry(history, path.data, err);
    }
    fsdp_buf_free(&path);
    drop_aliases(history);
    qsort(history->entries, history->count, sizeof *history->entries, compare_age);
    return st == FSDP_OK && is_dcp_itself(history, root) ? refuse_root(root, err) : st;
}

fsdp_status fsdp_list_checkpoints(fsdp_history **out, const char *root, fsdp_error *err)
{
    fsdp_history *history;
    fsdp_buf names = {0};
    struct stat info;
    fsdp_status st;

    *out = NULL;
    if (!root || !*root)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "the directory's path is empty");
    if (stat(root, &info) != 0 && errno == ENOENT)
        return fsdp_fail(err, FSDP_ERR_NOT_FOUND, "%s does not exist", root);
    history = calloc(1, sizeof *history);
    st = history ? fsdp_os_list(&names, root, err) : fsdp_fail_memory(err);
    if (st == FSDP_OK)
        st = fill(history, root, &names, err);
    fsdp_buf_free(&names);
    if (st == FSDP_OK)
        *out = history;
    else
        fsdp_history_free(history);
    return st;
}

void fsdp_history_free(fsdp_history *history)
{
    if (!history)
        return;
    fsdp_arena_free(&history->arena);
    free(history);
}

const fsdp_saved *fsdp_history_entry(const fsdp_history *history, size_t index)
{
    return index < history->count ? &history->entries[index].saved : NULL;
}

/* A directory with no more than "rng_rank0.pt" in it opens too, and is nothing to resume from. */
const fsdp_saved *fsdp_history_latest(const fsdp_history *history)
{
    const fsdp_saved *other = NULL;

    for (size_t i = history->count; i-- > 0;) {
        const fsdp_found *found = &history->entries[i];

        if (found->saved.condition != FSDP_COMPLETE)
            continue;
        if (fsdp_owns_directory(found->format))
            return &found->saved;
        if (!other && found->saved.has_step)
            other = &found->saved;
    }
    return other;
}
