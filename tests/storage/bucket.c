#include "bucket.h"

#include "storage/driver.h"

#include <pthread.h>
#include <time.h>

#define MAX_OBJECTS 4096

/* An upload, which may become an object. None is ever reused, so its number is its version. */
typedef struct {
    enum {
        UPLOADING,
        UPLOADED, /* but not published yet */
        STORED,
        GONE
    } state;
    bool is_open;
    char *key;
    char *temporary; /* under which it is listed until it is published, if it was reserved */
    fsdp_buf data, is_written;
    int64_t time_ns;
} object;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static object objects[MAX_OBJECTS];
static size_t object_count;
static request_fate (*request_hook)(bool changes);
static _Thread_local request_fate fate;

void set_request_hook(request_fate (*hook)(bool changes))
{
    request_hook = hook;
}

void empty_bucket(void)
{
    for (object *o = objects; o < objects + object_count; o++) {
        free(o->key);
        free(o->temporary);
        fsdp_buf_free(&o->data);
        fsdp_buf_free(&o->is_written);
    }
    object_count = 0;
}

size_t count_uploads(void)
{
    size_t count = 0;

    for (const object *o = objects; o < objects + object_count; o++)
        count += o->state < STORED;
    return count;
}

static void require(bool holds, const char *rule, const char *key)
{
    if (!holds)
        ck_abort_msg("an object store cannot %s: %s", rule, key);
}

/* Each request is atomic. Call end() even if this returns false, for a refused one. */
static bool begin(bool changes)
{
    fate = request_hook ? request_hook(changes) : SERVED;
    pthread_mutex_lock(&lock);
    return fate != REFUSED;
}

static fsdp_status end(fsdp_status st, fsdp_error *err)
{
    pthread_mutex_unlock(&lock);
    return fate == SERVED ? st : fsdp_fail(err, FSDP_ERR_IO, "the store did not answer");
}

static int64_t now(const char *path)
{
    struct timespec time;

    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * FSDP_SECOND + time.tv_nsec;
}

/* The name that a listing shows for it, or NULL. */
static const char *name_of(const object *o)
{
    return o->state == STORED ? o->key : o->state == GONE ? NULL : o->temporary;
}

static object *find(const char *name)
{
    for (object *o = objects; o < objects + object_count; o++)
        if (name_of(o) && strcmp(name_of(o), name) == 0)
            return o;
    return NULL;
}

/* The last reservation of that temporary name, whatever has become of it. */
static object *find_reservation(const char *temporary)
{
    for (size_t i = object_count; i-- > 0;)
        if (objects[i].temporary && strcmp(objects[i].temporary, temporary) == 0)
            return &objects[i];
    return NULL;
}

static object *start_upload(const char *key)
{
    require(object_count < MAX_OBJECTS, "hold more objects", key);
    require(!fsdp_ends_with(key, "/") && !strstr(key, "/../"), "make a directory", key);
    objects[object_count] = (object){UPLOADING, .key = strdup(key), .time_ns = now(key)};
    return &objects[object_count++];
}

static fsdp_status complete(object *upload, bool replace, fsdp_error *err)
{
    object *old = find(upload->key);

    if (old && !replace)
        return fsdp_fail(err, FSDP_ERR_EXISTS, "another job has written %s meanwhile", old->key);
    if (old)
        old->state = GONE;
    upload->state = STORED;
    upload->time_ns = now(upload->key);
    return FSDP_OK;
}

static fsdp_status put_copy(const object *from, const char *key, bool replace, fsdp_error *err)
{
    object *upload = start_upload(key);

    fsdp_buf_add(&upload->data, from->data.data, from->data.size);
    upload->state = GONE;
    return complete(upload, replace, err);
}

/* What follows the directory and its slash in `name`, or NULL. */
static const char *below(const char *directory, const char *name)
{
    size_t size = strlen(directory) - fsdp_ends_with(directory, "/");

    return name && strncmp(name, directory, size) == 0 && name[size] == '/' ? name + size + 1
                                                                            : NULL;
}

static fsdp_file_info describe(const char *path)
{
    const object *found = find(path);
    fsdp_file_info info = {.identity = {UINT64_MAX}};

    for (const char *c = path; *c && strcmp(c, "/") != 0; c++)
        info.identity[1] = info.identity[1] * 1099511628211 + (unsigned char)*c;
    for (const object *o = objects; !found && o < objects + object_count; o++)
        if (below(path, name_of(o)))
            info.type = FSDP_DIRECTORY;
    if (found) {
        info.type = FSDP_REGULAR;
        info.size = found->data.size;
        info.modified_ns = info.changed_ns = found->time_ns;
        snprintf(info.version.text, sizeof info.version.text, "%td", found - objects);
    }
    return info;
}

static fsdp_limits limits(size_t enough)
{
    return (fsdp_limits){.request_size = 8 * FSDP_MIB, .handles = SIZE_MAX};
}

static fsdp_status stat_key(fsdp_file_info *out, const char *path, fsdp_error *err)
{
    *out = begin(false) && fate == SERVED ? describe(path) : (fsdp_file_info){0};
    return end(out->type != FSDP_NO_FILE
                   ? FSDP_OK
                   : fsdp_fail(err, FSDP_ERR_NOT_FOUND, "%s does not exist", path),
               err);
}

static fsdp_status list(fsdp_buf *names, fsdp_buf *infos, const char *path, fsdp_error *err)
{
    bool is_served = begin(false) && fate == SERVED;

    for (size_t i = is_served ? object_count : 0; i-- > 0;) {
        const char *rest = below(path, name_of(&objects[i])), *known = NULL;
        fsdp_file_info info;
        fsdp_path entry;

        if (!rest)
            continue;
        entry = fsdp_path_in(path, "%.*s", (int)strcspn(rest, "/"), rest);
        rest = fsdp_path_base(entry.text);
        while ((known = fsdp_next_name(names, known)) && strcmp(known, rest) != 0)
            ;
        if (known)
            continue;
        fsdp_buf_add(names, rest, strlen(rest) + 1);
        info = describe(entry.text);
        if (infos)
            fsdp_buf_add(infos, &info, sizeof info);
    }
    return end(FSDP_OK, err);
}

static fsdp_status open_object(fsdp_file *file, fsdp_file_info *info, const char *path,
                               fsdp_open_mode mode, fsdp_error *err)
{
    object *o;

    require(mode != FSDP_TO_RESUME, "reopen an upload", path);
    if (!begin(mode == FSDP_TO_CREATE) || fate != SERVED)
        return end(FSDP_OK, err);
    o = mode == FSDP_TO_READ ? find(path) : find_reservation(path);
    if (!o && mode == FSDP_TO_CREATE)
        o = start_upload(path);
    if (!o || o->state == GONE)
        return end(fsdp_fail(err, FSDP_ERR_NOT_FOUND, "the file is missing"), err);
    require(mode == FSDP_TO_READ || (o->state == UPLOADING && !o->is_open), "create twice", path);
    *info = describe(path);
    /* All that can be read under a temporary name is a note of the upload. */
    if (mode == FSDP_TO_READ && o->state != STORED)
        info->size = 0;
    o->is_open |= mode == FSDP_TO_CREATE;
    file->handle = 2 * (uintptr_t)(o - objects) + (mode == FSDP_TO_CREATE);
    return end(FSDP_OK, err);
}

static object *object_of(const fsdp_file *file)
{
    return &objects[file->handle / 2];
}

static bool is_upload(const fsdp_file *file)
{
    return file->handle % 2;
}

static fsdp_status read_object(const fsdp_file *file, uint64_t offset, size_t size, void *data,
                               fsdp_error *err)
{
    const object *o = object_of(file);

    if (!begin(false) || size == 0)
        return end(FSDP_OK, err);
    require(!is_upload(file) && o->state >= STORED, "read an upload back", o->key);
    if (o->state == GONE)
        return end(fsdp_fail(err, FSDP_ERR_REPLACED, "it " FSDP_WAS_REPLACED), err);
    if (!fsdp_within(offset, size, o->data.size))
        return end(fsdp_damaged(err, "the file is truncated"), err);
    memcpy(data, o->data.data + offset, size);
    return end(FSDP_OK, err);
}

static fsdp_status fail_aborted(fsdp_error *err)
{
    return fsdp_fail(err, FSDP_ERR_REPLACED, "another save, or a prune, removed the upload");
}

static fsdp_status write_object(fsdp_file *file, uint64_t offset, size_t size, const void *data,
                                fsdp_error *err)
{
    object *o = object_of(file);

    if (!begin(true) || size == 0)
        return end(FSDP_OK, err);
    if (o->state == GONE)
        return end(fail_aborted(err), err);
    require(is_upload(file) && o->state == UPLOADING, "change an object", o->key);
    if (offset + size > o->data.size) {
        size_t more = offset + size - o->data.size;

        fsdp_buf_extend(&o->data, more);
        memset(fsdp_buf_extend(&o->is_written, more), 0, more);
    }
    require(!memchr(o->is_written.data + offset, 1, size), "write a byte twice", o->key);
    memset(o->is_written.data + offset, 1, size);
    memcpy(o->data.data + offset, data, size);
    o->time_ns = now(o->key);
    return end(FSDP_OK, err);
}

static fsdp_status finish(fsdp_file *file, fsdp_error *err)
{
    object *o = object_of(file);

    if (!begin(true) || o->state == GONE)
        return end(fail_aborted(err), err);
    require(is_upload(file) && o->state == UPLOADING, "complete an upload twice", o->key);
    require(o->data.size == 0 || !memchr(o->is_written.data, 0, o->data.size), "leave a hole",
            o->key);
    o->state = o->temporary ? UPLOADED : UPLOADING;
    return end(o->temporary ? FSDP_OK : complete(o, false, err), err);
}

/* It takes a request only to abort an upload that nobody else knows of. */
static fsdp_status close_object(fsdp_file *file, fsdp_error *err)
{
    object *o = object_of(file);

    if (!is_upload(file) || o->temporary || o->state != UPLOADING)
        return FSDP_OK;
    if (begin(true))
        o->state = GONE;
    return end(FSDP_OK, err);
}

static fsdp_status reserve(const char *temporary, const char *path, fsdp_error *err)
{
    if (begin(true))
        start_upload(path)->temporary = strdup(temporary);
    return end(FSDP_OK, err);
}

static fsdp_status publish(const char *temporary, const char *path, bool replace, fsdp_error *err)
{
    object *o;

    if (!begin(true))
        return end(FSDP_OK, err);
    o = find_reservation(temporary);
    require(o && strcmp(o->key, path) == 0, "rename", temporary);
    require(o->state != UPLOADING, "publish an unfinished upload", temporary);
    return end(o->state == UPLOADED ? complete(o, replace, err) : fail_aborted(err), err);
}

static fsdp_status fence(const char *temporary, const char *placeholder, fsdp_error *err)
{
    object *o = begin(true) ? find(temporary) : NULL;

    if (o && placeholder)
        put_copy(&(object){0}, placeholder, true, NULL);
    if (o)
        o->state = GONE;
    return end(FSDP_OK, err);
}

static fsdp_status copy(const char *from, const char *to, fsdp_error *err)
{
    const object *o = begin(true) ? find(from) : NULL;

    require(!o || o->state == STORED, "copy an upload", from);
    return end(o ? put_copy(o, to, false, err) : FSDP_OK, err);
}

static fsdp_status remove_if(const char *path, const fsdp_version_token *version, fsdp_error *err)
{
    object *o = begin(true) ? find(path) : NULL;

    require(!o || o->state == STORED, "remove an upload without a fence", path);
    if (o && version && strcmp(describe(path).version.text, version->text) != 0)
        return end(fsdp_fail(err, FSDP_ERR_REPLACED, "%s has been replaced", path), err);
    if (o)
        o->state = GONE;
    return end(FSDP_OK, err);
}

static fsdp_status remove_object(const char *path, fsdp_error *err)
{
    return remove_if(path, NULL, err);
}

/* Two requests, between which anything may happen. */
static fsdp_status remove_version(const char *path, const fsdp_version_token *version,
                                  const char *aside, bool keep, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    if (keep) {
        if (begin(true) && strcmp(describe(path).version.text, version->text) == 0)
            put_copy(find(path), aside, true, NULL);
        st = end(FSDP_OK, err);
    }
    return st == FSDP_OK ? remove_if(path, version, err) : st;
}

static const fsdp_driver driver = {.prefix = "mem://",
                                   .limits = limits,
                                   .now = now,
                                   .stat = stat_key,
                                   .list = list,
                                   .open = open_object,
                                   .read = read_object,
                                   .write = write_object,
                                   .finish = finish,
                                   .close = close_object,
                                   .reserve = reserve,
                                   .publish = publish,
                                   .fence = fence,
                                   .copy = copy,
                                   .remove = remove_object,
                                   .remove_version = remove_version};

const fsdp_driver *const fsdp_url_drivers[] = {&driver, NULL};
