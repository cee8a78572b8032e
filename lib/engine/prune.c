/* Removing old checkpoints: the commit, backwards.
 *
 *  1. Sync the checkpoints that stay, whose saves may not have got that far.
 *  2. Rename the marker to <prefix><save id>.pruned, and sync the directory.
 *  3. Unlink that save's data files, sync, and remove that marker and the directory, if empty.
 *
 * So nothing that has lost a file looks complete, even after a power cut, and the renamed marker
 * tells the next call which files are left to remove. Several processes may prune at once. */
#include "core/abi.h"
#include "engine/commit.h"
#include "engine/history.h"
#include "formats/formats.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define BEING_SAVED "a save to it is running, or was killed"

static const fsdp_scheme *native_scheme(void)
{
    return fsdp_hdf5_format.scheme;
}

static bool is_ours(const fsdp_found *found)
{
    return found->format == &fsdp_hdf5_format && !found->is_link;
}

static bool is_candidate(const fsdp_found *found)
{
    return is_ours(found) && found->saved.condition == FSDP_COMPLETE;
}

/* Such as a checkpoint and its export. Numbers in the names can still tell two apart. */
static bool is_same_step(const fsdp_found *a, const fsdp_found *b)
{
    return a->saved.has_step && b->saved.has_step && a->saved.step == b->saved.step &&
           a->number == b->number;
}

static fsdp_status spare_if_being_saved(fsdp_found *found, fsdp_error *err)
{
    fsdp_buf names = {0};
    fsdp_status st = fsdp_os_list(&names, found->saved.path, err);
    fsdp_save_id id;

    for (const char *name = NULL; (name = fsdp_next_name(&names, name));)
        if (fsdp_save_id_parse(&id, name, native_scheme()->marker_prefix, FSDP_TEMPORARY_ENDING))
            found->saved.note = BEING_SAVED;
    fsdp_buf_free(&names);
    return st == FSDP_ERR_IO && access(found->saved.path, F_OK) != 0 ? FSDP_OK : st;
}

static bool has_numbered_names(const fsdp_history *history)
{
    for (size_t i = 0; i < history->count; i++)
        if (is_candidate(&history->entries[i]) && history->entries[i].number >= 0)
            return true;
    return false;
}

/* Whether it is among the last `keep` saves of a run whose steps went back: one that resumed from
 * an earlier step, or counts each epoch from 0. Old checkpoints that were converted out of order
 * look the same, and so stay until `keep` more have been saved. */
static bool follows_rollback(const fsdp_history *history, const fsdp_found *found, size_t keep)
{
    bool went_back = false;
    size_t later = 0;

    for (const fsdp_found *f = history->entries; f < history->entries + history->count; f++) {
        if (!is_candidate(f) || is_same_step(f, found) || (f->number < 0 && found->number >= 0))
            continue;
        if (f->saved.time_ns < found->saved.time_ns)
            went_back |= f->saved.step > found->saved.step;
        else
            later += f->is_directory || !found->is_directory; /* a file is likely an export */
    }
    return went_back && later < keep;
}

/* Sets `removed` on those to remove, and `note` on the old ones that are spared. */
static fsdp_status choose(fsdp_history *history, size_t keep, fsdp_error *err)
{
    const fsdp_found *last_kept = NULL;
    bool has_steps = false, has_numbers = has_numbered_names(history);
    size_t kept = 0;
    fsdp_status st = FSDP_OK;

    for (size_t i = history->count; st == FSDP_OK && i-- > 0;) {
        fsdp_found *found = &history->entries[i];
        fsdp_saved *saved = &found->saved;

        if (!is_candidate(found)) {
            saved->removed =
                is_ours(found) && found->is_half_pruned && saved->condition == FSDP_INCOMPLETE;
            if (saved->condition == FSDP_COMPLETE)
                saved->note = found->is_link ? "it is a symbolic link" : "it is not in our format";
            continue;
        }
        if (has_numbers && found->number < 0) { /* such as "best", which takes no other's place */
            saved->note = "its name has no step, unlike the others'";
            continue;
        }
        has_steps |= saved->has_step;
        if (last_kept && is_same_step(last_kept, found))
            continue;
        if (kept < keep) {
            kept++;
            last_kept = found;
            continue;
        }
        if (found->is_pinned)
            saved->note = "a symbolic link leads to it";
        else if (!saved->has_step && has_steps)
            saved->note = "it has no step to compare with the others'";
        else if (follows_rollback(history, found, keep))
            saved->note = "it is one of the last saved, though others have higher steps";
        else if (found->is_directory)
            st = spare_if_being_saved(found, err);
        saved->removed = !saved->note;
    }
    return st;
}

static fsdp_status remove_file(const char *path, fsdp_error *err)
{
    if (unlink(path) != 0 && errno != ENOENT)
        return fsdp_fail_errno(err, errno, "cannot remove %s", path);
    return FSDP_OK;
}

static fsdp_status remove_in(const char *directory, const char *name, fsdp_error *err)
{
    fsdp_buf path = {0};
    fsdp_status st;

    fsdp_path_join(&path, directory, name);
    st = path.failed ? fsdp_fail_memory(err) : remove_file(path.data, err);
    fsdp_buf_free(&path);
    return st;
}

static fsdp_status remove_save(const char *directory, const char *marker, const fsdp_save_id *id,
                               const fsdp_buf *names, fsdp_error *err)
{
    fsdp_status st = fsdp_os_sync_directory(directory, err);
    fsdp_save_id owner;

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(names, name));)
        if (native_scheme()->is_data_file(&owner, name) && strcmp(owner.text, id->text) == 0)
            st = remove_in(directory, name, err);
    if (st == FSDP_OK)
        st = fsdp_os_sync_directory(directory, err);
    return st == FSDP_OK ? remove_in(directory, marker, err) : st;
}

/* Step 3, for every renamed marker in the directory. */
static fsdp_status sweep(const char *directory, fsdp_error *err)
{
    fsdp_buf names = {0};
    fsdp_status st = fsdp_os_list(&names, directory, err);
    fsdp_save_id id;

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));)
        if (fsdp_save_id_parse(&id, name, native_scheme()->marker_prefix, FSDP_PRUNED_ENDING))
            st = remove_save(directory, name, &id, &names, err);
    fsdp_buf_free(&names);
    if (st == FSDP_OK)
        rmdir(directory);
    return st == FSDP_ERR_IO && access(directory, F_OK) != 0 ? FSDP_OK : st;
}

/* Spares a checkpoint that a save has replaced since it was listed. */
static bool spare_if_replaced(fsdp_found *found, const char *commit)
{
    struct stat now;

    if (stat(commit, &now) != 0 || fsdp_same_version(&found->commit, &now))
        return false;
    found->saved.removed = false;
    found->saved.note = "a save has just replaced it";
    return true;
}

static fsdp_status withdraw_marker(fsdp_found *found, fsdp_error *err)
{
    fsdp_buf marker = {0}, renamed = {0};
    fsdp_status st = FSDP_OK;

    fsdp_path_join(&marker, found->saved.path, native_scheme()->marker);
    fsdp_path_join(&renamed, found->saved.path, native_scheme()->marker_prefix);
    fsdp_buf_printf(&renamed, "%s" FSDP_PRUNED_ENDING, found->id.text);
    if (marker.failed || renamed.failed) {
        st = fsdp_fail_memory(err);
    } else if (!spare_if_replaced(found, marker.data)) {
        st = fsdp_os_rename(marker.data, renamed.data, true, err);
        if (st == FSDP_OK && spare_if_replaced(found, renamed.data))
            st = fsdp_os_rename(renamed.data, marker.data, false, err);
    }
    fsdp_buf_free(&marker);
    fsdp_buf_free(&renamed);
    return st == FSDP_ERR_REPLACED ? FSDP_OK : st; /* another prune was quicker */
}

static fsdp_status remove_checkpoint(fsdp_found *found, fsdp_error *err)
{
    const char *path = found->saved.path;
    fsdp_status st = FSDP_OK;

    if (!found->is_directory)
        return spare_if_replaced(found, path) ? FSDP_OK : remove_file(path, err);
    if (found->saved.condition == FSDP_COMPLETE)
        st = withdraw_marker(found, err);
    return st == FSDP_OK && found->saved.removed ? sweep(path, err) : st;
}

static fsdp_status remove_chosen(fsdp_history *history, const char *root, fsdp_error *err)
{
    fsdp_found *end = history->entries + history->count;
    fsdp_status st = fsdp_os_sync_directory(root, err);

    for (const fsdp_found *found = history->entries; st == FSDP_OK && found < end; found++)
        if (is_candidate(found) && found->is_directory && !found->saved.removed)
            st = fsdp_os_sync_directory(found->saved.path, err);
    for (fsdp_found *found = history->entries; st == FSDP_OK && found < end; found++)
        if (found->saved.removed)
            st = remove_checkpoint(found, err);
    return st;
}

fsdp_status fsdp_prune(fsdp_history **out, const char *root, size_t keep,
                       const fsdp_prune_options *options, fsdp_error *err)
{
    fsdp_history *history = NULL;
    fsdp_prune_options opts;
    fsdp_status st = fsdp_import_options(&opts, sizeof opts, options, FSDP_PRUNE_DRY_RUN, err);

    if (st == FSDP_OK && keep == 0)
        st = fsdp_fail(err, FSDP_ERR_ARGUMENT, "at least 1 checkpoint must be kept");
    if (st == FSDP_OK)
        st = fsdp_list_checkpoints(&history, root, err);
    if (st == FSDP_OK)
        st = choose(history, keep, err);
    if (st == FSDP_OK && !(opts.flags & FSDP_PRUNE_DRY_RUN))
        st = remove_chosen(history, root, err);
    if (out)
        *out = st == FSDP_OK ? history : NULL;
    if (!out || st != FSDP_OK)
        fsdp_history_free(history);
    return st;
}
