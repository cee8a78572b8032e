#include "checkpoint/examine.h"

#include "checkpoint/commit.h"
#include "checkpoint/detect.h"
#include "formats/formats.h"
#include "formats/per_rank/names.h"
#include "tree/optimizer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DIGITS "0123456789"
#define MAX_STEP_DIGITS 18
#define MAX_ATTEMPTS 3
#define DAMAGE_ENDING "damaged"
#define NO_SAVE_ID "0000000000000000"

/* What a directory's files show without being opened. */
typedef struct {
    bool has_data, has_uncommitted_marker;
    int64_t last_change_ns; /* of the marker and the data files, or of the one file */
} contents;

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

const char *fsdp_damage_record_path(fsdp_buf *out, const char *path, bool is_directory)
{
    fsdp_buf parent = {0};

    if (is_directory) {
        fsdp_path_join(out, path, fsdp_hdf5_format.scheme->marker_prefix);
    } else {
        fsdp_path_join(out, fsdp_path_parent(&parent, path), ".");
        fsdp_buf_printf(out, "%s.", fsdp_path_base(path));
    }
    fsdp_buf_text(out, DAMAGE_ENDING);
    out->failed |= parent.failed;
    fsdp_buf_free(&parent);
    return fsdp_buf_string(out);
}

bool fsdp_record_damage(const fsdp_checkpoint *checkpoint, const char *cause)
{
    const fsdp_checkpoint_info *info = &checkpoint->info;
    fsdp_buf path = {0}, text = {0};
    bool is_written = false;
    struct stat place, unused;
    int fd;

    /* A file that is missing or short shows without a record, and may only be out of reach. */
    if (!strstr(cause, "checksum") && !strstr(cause, "fingerprint"))
        return false;
    if (stat(checkpoint->source.path, &place) != 0 ||
        (S_ISDIR(place.st_mode) && !fsdp_owns_directory(fsdp_format_named(info->format))))
        return false;
    fsdp_damage_record_path(&path, checkpoint->source.path, S_ISDIR(place.st_mode));
    fsdp_buf_printf(&text, "%s %s", info->save_id ? info->save_id : NO_SAVE_ID, cause);
    unlink(fsdp_buf_string(&path));
    if (!text.failed && fsdp_os_open(&fd, &unused, fsdp_buf_string(&path),
                                     O_WRONLY | O_CREAT | O_EXCL, NULL) == FSDP_OK) {
        is_written = fsdp_os_write(fd, 0, text.size, text.data, NULL) == FSDP_OK;
        is_written &= fsdp_os_close(fd, NULL) == FSDP_OK;
    }
    fsdp_buf_free(&path);
    fsdp_buf_free(&text);
    return is_written;
}

/* A record is void if it is of another save, or if a file has been restored since. */
static fsdp_status check_damage_record(const fsdp_found *found, const contents *seen,
                                       fsdp_error *err)
{
    fsdp_buf path = {0}, text = {0};
    const char *record = fsdp_damage_record_path(&path, found->saved.path, found->is_directory);
    fsdp_status st = FSDP_OK;
    struct stat info;

    if (stat(record, &info) == 0 && fsdp_nanoseconds(info.st_mtim) >= seen->last_change_ns &&
        fsdp_os_read_part(&text, NULL, record, 0, sizeof err->message, NULL) == FSDP_OK &&
        strncmp(fsdp_buf_string(&text), found->id.text[0] ? found->id.text : NO_SAVE_ID,
                FSDP_SAVE_ID_SIZE) == 0)
        st = fsdp_damaged(err, "%s records that it failed a check:%s", record,
                          text.data + FSDP_SAVE_ID_SIZE);
    fsdp_buf_free(&path);
    fsdp_buf_free(&text);
    return st;
}

static void note_file(fsdp_found *found, contents *seen, const char *name, const struct stat *info)
{
    const fsdp_scheme *native = fsdp_hdf5_format.scheme;
    fsdp_save_id id;
    bool is_data = native->is_data_file(&id, name), is_marker = strcmp(name, native->marker) == 0;
    bool is_dcps = fsdp_ends_with(name, ".distcp") || fsdp_ends_with(name, ".metadata");

    found->saved.bytes += (uint64_t)info->st_size;
    found->is_half_pruned |=
        fsdp_save_id_parse(&id, name, native->marker_prefix, FSDP_PRUNED_ENDING);
    if (is_marker ||
        (found->commit.st_nlink == 0 && strcmp(name, fsdp_dcp_format.scheme->marker) == 0))
        found->commit = *info;
    seen->has_data |= is_data;
    seen->has_uncommitted_marker |= fsdp_is_uncommitted_marker(&id, name, native->marker_prefix);
    if ((is_data || is_marker || is_dcps) && fsdp_nanoseconds(info->st_ctim) > seen->last_change_ns)
        seen->last_change_ns = fsdp_nanoseconds(info->st_ctim);
}

static fsdp_status scan_directory(fsdp_found *found, contents *seen, fsdp_error *err)
{
    fsdp_buf names = {0}, path = {0};
    fsdp_status st = fsdp_os_list(&names, found->saved.path, err);
    struct stat info;

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&names, name));) {
        if (stat(fsdp_path_join(&path, found->saved.path, name), &info) == 0) {
            if (S_ISREG(info.st_mode))
                note_file(found, seen, name, &info);
        } else if (errno != ENOENT && errno != ELOOP) {
            st = fsdp_fail_errno(err, errno, "%s", path.data);
        }
    }
    if (st == FSDP_OK)
        st = fsdp_buf_check(&path, err);
    fsdp_buf_free(&names);
    fsdp_buf_free(&path);
    return st;
}

/* Formats take a file that they cannot peek into for none of theirs, which is no verdict. */
static fsdp_status check_files_are_readable(const char *directory, fsdp_error *err)
{
    fsdp_buf names = {0}, path = {0}, byte = {0};
    fsdp_status st = fsdp_os_list(&names, directory, err);

    for (const char *name = NULL; st != FSDP_ERR_IO && (name = fsdp_next_name(&names, name));)
        if (strpbrk(name, DIGITS) || strcmp(name, fsdp_hdf5_format.scheme->marker) == 0)
            st = fsdp_os_read_part(&byte, NULL, fsdp_path_join(&path, directory, name), 0, 1, err);
    fsdp_buf_free(&names);
    fsdp_buf_free(&path);
    fsdp_buf_free(&byte);
    return st == FSDP_ERR_IO ? st : FSDP_OK;
}

/* Reads all but the tensor data. */
static fsdp_status read_metadata(fsdp_found *found, const fsdp_buf *index, fsdp_error *err)
{
    fsdp_open_options options = {sizeof options, FSDP_OPEN_KEEP_UNREADABLE};
    fsdp_saved *saved = &found->saved;
    fsdp_checkpoint *checkpoint;
    const fsdp_catalog *catalog;
    fsdp_status st =
        fsdp_open_indexed(&checkpoint, saved->path, found->format, index, &options, err);

    if (st != FSDP_OK)
        return st;
    catalog = &checkpoint->source.catalog;
    saved->world_size = catalog->world_size;
    saved->has_optimizer = fsdp_catalog_has_optimizer(catalog);
    found->has_tensors = catalog->tensor_count > 0;
    found->is_trainers = catalog->is_trainers;
    if (catalog->has_step) {
        saved->has_step = found->records_step = true;
        saved->step = catalog->step;
    }
    if (catalog->commit_time_ns != 0)
        saved->time_ns = catalog->commit_time_ns;
    if (catalog->save_id)
        fsdp_save_id_parse(&found->id, catalog->save_id, "", "");
    for (size_t i = 0; st == FSDP_OK && i < checkpoint->info.file_count; i++)
        st = fsdp_check_file(checkpoint, i, false, err);
    if (st == FSDP_OK && found->format == &fsdp_hdf5_format)
        st = fsdp_catalog_check_readable(catalog, err);
    fsdp_close(checkpoint);
    return st;
}

/* A file that has lost its beginning leaves nothing to go by but its name. */
static bool is_wiped(const fsdp_found *found)
{
    static const char *const words[] = {"step", "iter", "epoch", "ckpt", "checkpoint"};
    bool has_word = false;

    if (found->number < 0 || found->is_directory)
        return false;
    for (size_t i = 0; i < FSDP_COUNT_OF(words); i++)
        has_word |= strcasestr(found->saved.name, words[i]) != NULL;
    return (has_word && !found->format) || found->saved.bytes == 0;
}

static fsdp_status judge(fsdp_found *found, fsdp_error *why)
{
    contents seen = {.last_change_ns =
                         found->is_directory ? 0 : fsdp_nanoseconds(found->info.st_ctim)};
    fsdp_status st = found->is_directory ? scan_directory(found, &seen, why) : FSDP_OK;
    fsdp_saved *saved = &found->saved;
    fsdp_buf index = {0};
    bool is_committed;

    if (st == FSDP_OK)
        st = fsdp_read_index(&found->format, &index, saved->path, why);
    if (st == FSDP_ERR_UNSUPPORTED && !found->format && found->is_directory && found->number >= 0) {
        fsdp_error cause;

        if (check_files_are_readable(saved->path, &cause) != FSDP_OK)
            st = fsdp_error_pass(why, &cause);
    }
    is_committed = st == FSDP_OK || !found->is_directory;
    if (st == FSDP_OK)
        st = read_metadata(found, &index, why);
    fsdp_buf_free(&index);
    if (st == FSDP_OK)
        st = check_damage_record(found, &seen, why);
    if (!is_committed && found->is_half_pruned && st != FSDP_ERR_MEMORY && st != FSDP_ERR_IO) {
        found->format = &fsdp_hdf5_format;
        st = fsdp_damaged(why, "it is being pruned, or was when that was cut short");
    } else if (seen.has_data && !seen.has_uncommitted_marker) {
        is_committed = true; /* invariant 5 of the commit */
    }
    if (st != FSDP_ERR_IO && st != FSDP_ERR_MEMORY && is_wiped(found) &&
        (found->format = fsdp_default_writer(saved->path, false))) {
        st = fsdp_damaged(why, "%s is %s", saved->path,
                          saved->bytes == 0 ? "empty"
                                            : "named as a checkpoint, but in no known format");
    }
    if (st == FSDP_ERR_DAMAGED && !is_committed)
        saved->condition = FSDP_INCOMPLETE;
    return st;
}

static fsdp_status look(fsdp_found *found, const char *path, fsdp_error *why)
{
    fsdp_saved *saved = &found->saved;
    struct stat link = {0};
    int code;

    *found = (fsdp_found){.saved = {.path = path, .name = fsdp_path_base(path)}};
    code = lstat(path, &link) == 0 && stat(path, &found->info) == 0 ? 0 : errno;
    found->is_link = S_ISLNK(link.st_mode);
    found->is_directory = S_ISDIR(found->info.st_mode);
    found->number = number_in_name(
        saved->name, code == 0 ? !found->is_directory : fsdp_default_writer(path, false) != NULL);
    saved->has_step = found->number >= 0;
    saved->step = saved->has_step ? found->number : 0;
    saved->time_ns = fsdp_nanoseconds(code == 0 ? found->info.st_mtim : link.st_mtim);
    if (found->is_link && (code == ENOENT || code == ELOOP || code == ENOTDIR))
        return fsdp_damaged(why, "%s is a symbolic link that leads nowhere", path);
    if (code != 0 && code != ENOENT)
        return fsdp_fail_errno(why, code, "%s", path);
    if (!found->is_directory && !S_ISREG(found->info.st_mode))
        return fsdp_fail(why, FSDP_ERR_NOT_FOUND, "%s is no file or directory", path);
    if (!found->is_directory) {
        found->commit = found->info;
        saved->bytes = (uint64_t)found->info.st_size;
    }
    return judge(found, why);
}

/* Whether something that cannot even be looked at is named as a checkpoint might be. */
static bool may_be_checkpoint(const fsdp_found *found)
{
    if (S_ISREG(found->info.st_mode))
        return fsdp_default_writer(found->saved.name, false) ||
               fsdp_has_torch_ending(found->saved.name) ||
               (found->number >= 0 && strcasestr(found->saved.name, "step"));
    return strcmp(found->saved.name, "lost+found") != 0;
}

fsdp_status fsdp_found_set_fault(fsdp_found *found, fsdp_arena *arena, const fsdp_error *why,
                                 fsdp_error *err)
{
    found->status = why->status;
    found->saved.condition = why->status == FSDP_ERR_DAMAGED ? FSDP_DAMAGED : FSDP_UNREADABLE;
    found->saved.note = fsdp_arena_string(arena, why->message);
    return why->status != FSDP_ERR_MEMORY && found->saved.note ? FSDP_OK : fsdp_fail_memory(err);
}

fsdp_status fsdp_examine(fsdp_found *found, fsdp_arena *arena, const char *path, fsdp_error *err)
{
    fsdp_saved *saved = &found->saved;
    fsdp_status st = FSDP_ERR_REPLACED;
    bool is_incomplete;
    fsdp_error why;

    path = fsdp_arena_string(arena, path);
    if (!path)
        return fsdp_fail_memory(err);
    for (int i = 0; i < MAX_ATTEMPTS && st == FSDP_ERR_REPLACED; i++)
        st = look(found, path, &why);
    if (st != FSDP_OK && !found->is_link && access(path, F_OK) != 0 && errno == ENOENT)
        return FSDP_OK; /* it has just been pruned */
    if (found->format)
        saved->format = found->format->name;
    else if (st == FSDP_ERR_IO ? may_be_checkpoint(found)
                               : st == FSDP_ERR_DAMAGED && found->number >= 0)
        saved->format = "unknown";
    if (st == FSDP_OK)
        return FSDP_OK;
    is_incomplete = saved->condition == FSDP_INCOMPLETE;
    st = fsdp_found_set_fault(found, arena, &why, err);
    if (is_incomplete)
        saved->condition = FSDP_INCOMPLETE;
    return st;
}
