#include "storage/files.h"

#include "util/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define MIN_OPEN 2
#define MAX_OPEN 1024
#define SHARE 4 /* a set takes one in so many of the free descriptors */
#define WRITE_BACK_STEP (8 * FSDP_MIB)
#define EVICTION_STEP (32 * FSDP_MIB)

typedef struct {
    const char *path;
    int fd; /* -1 when closed */
    unsigned users;
    bool is_opening; /* then one thread, without the lock, has `seen` and `first` to itself */
    bool seen;
    struct stat first; /* as it was when first seen */
    uint64_t written;
    bool close_failed; /* NFS reports lost writes when a file is closed */
} slot;

struct fsdp_files {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* a file has been opened, or has lost its last user */
    bool writable;
    fsdp_arena paths;
    fsdp_buf slots;
    fsdp_buf
        open; /* the numbers of the files with a descriptor or about to get one, oldest first */
    size_t open_count, open_limit;
    size_t limit_is_for; /* so many files */
};

static slot *slot_of(const fsdp_files *files, size_t file)
{
    return (slot *)files->slots.data + file;
}

fsdp_status fsdp_files_new(fsdp_files **out, bool writable, fsdp_error *err)
{
    fsdp_files *files = calloc(1, sizeof *files);

    *out = files;
    if (!files)
        return fsdp_fail_memory(err);
    pthread_mutex_init(&files->lock, NULL);
    pthread_cond_init(&files->changed, NULL);
    files->open_limit = files->limit_is_for = MIN_OPEN;
    files->writable = writable;
    return FSDP_OK;
}

void fsdp_files_free(fsdp_files *files)
{
    if (!files)
        return;
    for (size_t i = 0; i < fsdp_files_count(files); i++)
        if (slot_of(files, i)->fd >= 0)
            close(slot_of(files, i)->fd);
    pthread_cond_destroy(&files->changed);
    pthread_mutex_destroy(&files->lock);
    fsdp_buf_free(&files->open);
    fsdp_arena_free(&files->paths);
    fsdp_buf_free(&files->slots);
    free(files);
}

fsdp_status fsdp_files_add(fsdp_files *files, const char *directory, const char *name,
                           fsdp_error *err)
{
    fsdp_buf joined = {0};
    slot added = {.fd = -1};

    added.path = fsdp_arena_string(&files->paths,
                                   directory ? fsdp_path_join(&joined, directory, name) : name);
    /* With room for every file in `open`, opening one needs no memory. */
    files->slots.failed |=
        joined.failed || !added.path || !fsdp_buf_extend(&files->open, sizeof(size_t));
    fsdp_buf_add(&files->slots, &added, sizeof added);
    fsdp_buf_free(&joined);
    return fsdp_buf_check(&files->slots, err);
}

size_t fsdp_files_count(const fsdp_files *files)
{
    return files->slots.size / sizeof(slot);
}

const char *fsdp_files_path(const fsdp_files *files, size_t file)
{
    return slot_of(files, file)->path;
}

fsdp_status fsdp_files_blame(const fsdp_files *files, size_t file, fsdp_status st, fsdp_error *err)
{
    if (st != FSDP_OK)
        fsdp_error_prefix(err, "%s", fsdp_files_path(files, file));
    return st;
}

/* Takes the descriptor of the file at this place in `open`, for the caller to close. */
static int withdraw(fsdp_files *files, size_t place)
{
    size_t *open = (size_t *)files->open.data;
    slot *s = slot_of(files, open[place]);
    int fd = s->fd;

    s->fd = -1;
    memmove(open + place, open + place + 1, (--files->open_count - place) * sizeof *open);
    return fd;
}

static size_t place_of(const fsdp_files *files, size_t file)
{
    size_t place = files->open_count - 1;

    while (((const size_t *)files->open.data)[place] != file)
        place--;
    return place;
}

/* Counts no further than `enough`. */
static size_t count_free_descriptors(size_t enough)
{
    struct rlimit limit = {0};
    size_t count = 0;

    getrlimit(RLIMIT_NOFILE, &limit);
    for (int fd = (int)fsdp_min(limit.rlim_cur, INT_MAX); count < enough && fd-- > 0;)
        count += fcntl(fd, F_GETFD) < 0;
    return count;
}

/* A trainer may have used up most of what the process may have. Some formats add files as they
 * read, so the limit is set again each time that their number has doubled. */
static void update_limit(fsdp_files *files)
{
    size_t count = fsdp_files_count(files), available;

    if (files->open_count < files->open_limit || count <= files->limit_is_for)
        return;
    files->limit_is_for = 2 * count;
    available =
        files->open_count + count_free_descriptors(SHARE * fsdp_min(files->limit_is_for, MAX_OPEN));
    files->open_limit = fsdp_max(MIN_OPEN, fsdp_min(available / SHARE, MAX_OPEN));
}

/* Jobs visit files in cycles, so the one that was opened last will be needed last. If all are in
 * use, the limit gives way. Returns the slot whose descriptor is now in *fd, or NULL. */
static slot *make_room(int *fd, fsdp_files *files)
{
    for (size_t place = files->open_count; files->open_count >= files->open_limit && place-- > 0;) {
        slot *s = slot_of(files, ((const size_t *)files->open.data)[place]);

        if (s->users == 0 && !s->is_opening) {
            *fd = withdraw(files, place);
            return s;
        }
    }
    return NULL;
}

static fsdp_status open_checked(int *fd, bool *lacks_descriptor, slot *s, bool writable, int flags,
                                fsdp_error *err)
{
    struct stat now;
    fsdp_status st = fsdp_os_open(fd, &now, s->path, flags | (writable ? O_RDWR : O_RDONLY), err);

    *lacks_descriptor = st == FSDP_ERR_IO && (errno == EMFILE || errno == ENFILE);
    if (st == FSDP_ERR_NOT_FOUND && (s->seen || writable))
        return fsdp_fail(err, FSDP_ERR_REPLACED, "it was removed while in use");
    if (st == FSDP_ERR_NOT_FOUND)
        return fsdp_damaged(err, "the file is missing");
    if (st != FSDP_OK)
        return st;
    if (s->seen && !writable && !fsdp_same_version(&s->first, &now)) {
        close(*fd);
        return fsdp_fail(err, FSDP_ERR_REPLACED, "it was replaced while being read; try again");
    }
    if (!s->seen)
        s->first = now;
    s->seen = true;
    return FSDP_OK;
}

/* Gives up the lock meanwhile: on a network filesystem, a close and an open are round trips. */
static fsdp_status open_slot(bool *lacks_descriptor, fsdp_files *files, size_t file, int flags,
                             fsdp_error *err)
{
    int fd = -1, spare = -1;
    slot *s = slot_of(files, file), *evicted;
    bool close_failed;
    fsdp_status st;

    update_limit(files);
    evicted = make_room(&spare, files);
    ((size_t *)files->open.data)[files->open_count++] = file;
    s->is_opening = true;
    pthread_mutex_unlock(&files->lock);
    close_failed = evicted && fsdp_os_close(spare, NULL) != FSDP_OK;
    st = open_checked(&fd, lacks_descriptor, s, files->writable, flags, err);
    pthread_mutex_lock(&files->lock);
    if (close_failed)
        evicted->close_failed = true;
    if (st == FSDP_OK)
        s->fd = fd;
    else
        withdraw(files, place_of(files, file));
    s->is_opening = false;
    pthread_cond_broadcast(&files->changed);
    return st;
}

/* When the process is out of descriptors: closes half of ours, or else waits for another thread to
 * be done with one. False if we have none. */
static bool give_back(fsdp_files *files)
{
    size_t before = files->open_count;
    int fd;

    if (before == 0)
        return false;
    files->open_limit = fsdp_ceil_div(before, 2);
    for (slot *s; (s = make_room(&fd, files));)
        s->close_failed |= fsdp_os_close(fd, NULL) != FSDP_OK;
    if (files->open_count == before)
        pthread_cond_wait(&files->changed, &files->lock);
    return true;
}

/* Keeps the file's descriptor open until release(). */
static fsdp_status acquire(fsdp_files *files, size_t file, int flags, fsdp_error *err)
{
    slot *s = slot_of(files, file);
    bool lacks_descriptor;
    fsdp_error cause;
    fsdp_status st;

    pthread_mutex_lock(&files->lock);
    do {
        while (s->is_opening)
            pthread_cond_wait(&files->changed, &files->lock);
        lacks_descriptor = false;
        st = s->fd < 0 ? open_slot(&lacks_descriptor, files, file, flags, &cause) : FSDP_OK;
    } while (lacks_descriptor && give_back(files));
    if (st == FSDP_OK)
        s->users++;
    pthread_mutex_unlock(&files->lock);
    return st == FSDP_OK ? st : fsdp_error_pass(err, &cause);
}

static void release(fsdp_files *files, size_t file)
{
    pthread_mutex_lock(&files->lock);
    if (--slot_of(files, file)->users == 0)
        pthread_cond_broadcast(&files->changed);
    pthread_mutex_unlock(&files->lock);
}

fsdp_status fsdp_files_size(uint64_t *out, fsdp_files *files, size_t file, fsdp_error *err)
{
    fsdp_status st = acquire(files, file, 0, err);

    if (st != FSDP_OK)
        return st;
    *out = (uint64_t)slot_of(files, file)->first.st_size;
    release(files, file);
    return FSDP_OK;
}

fsdp_status fsdp_files_read(fsdp_files *files, size_t file, uint64_t offset, size_t size,
                            void *data, fsdp_error *err)
{
    fsdp_status st = acquire(files, file, 0, err);

    if (st != FSDP_OK)
        return st;
    st = fsdp_os_read(slot_of(files, file)->fd, offset, size, data, err);
    release(files, file);
    return st;
}

fsdp_status fsdp_files_create(fsdp_files *files, size_t file, fsdp_error *err)
{
    fsdp_status st = acquire(files, file, O_CREAT | O_EXCL, err);

    if (st == FSDP_OK)
        release(files, file);
    return st;
}

/* Starts the write-back early, and gives up the pages that it has cleaned. They are then reused
 * instead of fresh ones, and the trainer's own cache stays. The start of the file, where a table
 * may be, is kept. Both are hints: they wait for nothing, and fsync still reports what goes wrong.
 */
static void advise(fsdp_files *files, slot *s, uint64_t offset, size_t size)
{
    uint64_t before;

    pthread_mutex_lock(&files->lock);
    before = s->written;
    s->written += size;
    pthread_mutex_unlock(&files->lock);
    if (before % WRITE_BACK_STEP + size >= WRITE_BACK_STEP)
        sync_file_range(s->fd, 0, 0, SYNC_FILE_RANGE_WRITE);
    if (before % EVICTION_STEP + size >= EVICTION_STEP && offset > 2 * EVICTION_STEP)
        posix_fadvise(s->fd, EVICTION_STEP, (off_t)(offset - 2 * EVICTION_STEP),
                      POSIX_FADV_DONTNEED);
}

fsdp_status fsdp_files_write(fsdp_files *files, size_t file, uint64_t offset, size_t size,
                             const void *data, fsdp_error *err)
{
    slot *s = slot_of(files, file);
    fsdp_status st = acquire(files, file, 0, err);

    if (st != FSDP_OK)
        return st;
    st = fsdp_os_write(s->fd, offset, size, data, err);
    if (st == FSDP_OK)
        advise(files, s, offset, size);
    release(files, file);
    return st;
}

fsdp_status fsdp_files_finish(fsdp_files *files, size_t file, fsdp_error *err)
{
    slot *s = slot_of(files, file);
    fsdp_status st = acquire(files, file, 0, err);

    if (st != FSDP_OK)
        return st;
    st = fsdp_os_sync(s->fd, err);
    pthread_mutex_lock(&files->lock);
    s->users--;
    pthread_cond_broadcast(&files->changed);
    if (st == FSDP_OK && s->close_failed)
        st = fsdp_fail(err, FSDP_ERR_IO, "an earlier write to it was lost");
    if (st == FSDP_OK)
        st = fsdp_os_close(withdraw(files, place_of(files, file)), err);
    pthread_mutex_unlock(&files->lock);
    return st;
}
