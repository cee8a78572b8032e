/* All copies are in one queue, so a copy into a slot needs no wait: it follows the slot's last use.
 * The host waits before it touches one.
 *
 * A thread waits for a free slot only if it needs one to go on, and reading ahead leaves some free,
 * so those that hold slots always get to give them back. */
#include "device/ring.h"

#include <stdlib.h>
#include <string.h>

#define SLOTS 32
#define NOT_FOR_READING_AHEAD 8

typedef struct fsdp_slot {
    struct fsdp_slot *next;
    char *data;
    const char *from; /* in a download, it has `size` bytes from here */
    size_t size;
    fsdp_event *copied;
    bool is_recorded; /* `copied` stands for its last copy, which after a failure it may not */
} slot;

typedef struct fsdp_ring {
    char *memory;
    slot slots[SLOTS];

    pthread_mutex_t lock;
    pthread_cond_t slot_freed;
    slot *first, **end; /* the free ones, longest unused first */
    size_t free_count;
} ring;

static void give_back(ring *r, slot *s)
{
    pthread_mutex_lock(&r->lock);
    s->next = NULL;
    *r->end = s;
    r->end = &s->next;
    r->free_count++;
    pthread_cond_signal(&r->slot_freed);
    pthread_mutex_unlock(&r->lock);
}

/* NULL if the slot is not `needed`, and few are free. */
static slot *take(ring *r, bool needed)
{
    slot *s;

    pthread_mutex_lock(&r->lock);
    while (needed && !r->first)
        pthread_cond_wait(&r->slot_freed, &r->lock);
    s = needed || r->free_count > NOT_FOR_READING_AHEAD ? r->first : NULL;
    if (s) {
        r->first = s->next;
        r->end = r->first ? r->end : &r->first;
        r->free_count--;
    }
    pthread_mutex_unlock(&r->lock);
    return s;
}

fsdp_status fsdp_ring_open(fsdp_device *device, fsdp_error *err)
{
    ring *r = device->ring = malloc(sizeof *r);
    void *memory = NULL;
    fsdp_status st;

    if (!r)
        return fsdp_fail_memory(err);
    *r = (ring){.lock = PTHREAD_MUTEX_INITIALIZER,
                .slot_freed = PTHREAD_COND_INITIALIZER,
                .end = &r->first};
    st = device->ops->allocate(&memory, device, FSDP_STORAGE_PINNED, SLOTS * FSDP_SLOT_SIZE, err);
    r->memory = st == FSDP_OK ? memory : NULL;
    for (size_t i = 0; st == FSDP_OK && i < SLOTS; i++) {
        r->slots[i] = (slot){.data = r->memory + i * FSDP_SLOT_SIZE, .is_recorded = true};
        st = device->ops->new_event(&r->slots[i].copied, device, err);
        give_back(r, &r->slots[i]);
    }
    return st;
}

void fsdp_ring_close(fsdp_device *device, bool is_idle)
{
    ring *r = device->ring;

    if (!r)
        return;
    for (size_t i = 0; i < SLOTS && r->slots[i].copied; i++)
        device->ops->free_event(device, r->slots[i].copied);
    if (r->memory && is_idle)
        device->ops->release(device, FSDP_STORAGE_PINNED, r->memory);
    pthread_cond_destroy(&r->slot_freed);
    pthread_mutex_destroy(&r->lock);
    free(r);
}

static fsdp_status record(fsdp_device *device, slot *s, fsdp_error *err)
{
    fsdp_status st = device->ops->record(device, device->side, s->copied, err);

    s->is_recorded = st == FSDP_OK;
    return st;
}

static fsdp_status start_copy(fsdp_device *device, slot *s, const fsdp_copy *copy, fsdp_error *err)
{
    fsdp_status st = device->ops->copy(device, device->side, copy, err);

    s->is_recorded = false;
    return st == FSDP_OK ? record(device, s, err) : st;
}

static fsdp_status await_copy(fsdp_device *device, slot *s, double timeout, fsdp_error *err)
{
    fsdp_status st = s->is_recorded ? FSDP_OK : record(device, s, err);

    return st == FSDP_OK ? fsdp_device_await(device, s->copied, timeout, err) : st;
}

static fsdp_status ask_for(fsdp_download *d, size_t index, const char *from, fsdp_error *err)
{
    slot *s = d->slots[index] = take(d->device->ring, index == 0);

    if (!s)
        return FSDP_OK;
    s->from = from;
    s->size = fsdp_min(FSDP_SLOT_SIZE, (size_t)(d->end - from));
    return start_copy(d->device, s, &(fsdp_copy){FSDP_TO_HOST, s->data, from, s->size, 1}, err);
}

static void drop_first(fsdp_download *d)
{
    give_back(d->device->ring, d->slots[0]);
    d->slots[0] = d->slots[1];
    d->slots[1] = NULL;
}

/* Shows the next `size` bytes. After a failure the download must be stopped. */
static fsdp_status advance(fsdp_download *d, size_t size, fsdp_visitor visit, void *context,
                           fsdp_error *err)
{
    for (size_t done = 0, step; done < size; done += step) {
        fsdp_status st = d->slots[0] ? FSDP_OK : ask_for(d, 0, d->at, err);
        slot *s = d->slots[0];
        const char *slot_end = s->from + s->size;

        if (st == FSDP_OK && !d->slots[1] && slot_end < d->end)
            st = ask_for(d, 1, slot_end, err);
        if (st == FSDP_OK)
            st = await_copy(d->device, s, d->timeout, err);
        step = fsdp_min(size - done, (size_t)(slot_end - d->at));
        if (st == FSDP_OK)
            st = visit(context, done, s->data + (d->at - s->from), step, err);
        if (st != FSDP_OK)
            return st;
        d->at += step;
        if (d->at == slot_end)
            drop_first(d);
    }
    return FSDP_OK;
}

static void abandon(fsdp_download *d)
{
    while (d->slots[0])
        drop_first(d);
    *d = (fsdp_download){0};
}

/* What was read ahead is awaited, because the trainer may free its memory when the call returns. */
void fsdp_download_stop(fsdp_download *download)
{
    slot *last = download->slots[download->slots[1] != NULL];

    if (last)
        await_copy(download->device, last, download->timeout, NULL);
    abandon(download);
}

static fsdp_status copy_out(void *host, size_t offset, void *data, size_t size, fsdp_error *err)
{
    /* A local state dict is the very memory that it is loaded back into. */
    memmove((char *)host + offset, data, size);
    return FSDP_OK;
}

fsdp_status fsdp_download_read(void *host, fsdp_download *download, fsdp_download rest, size_t size,
                               fsdp_error *err)
{
    fsdp_status st;

    if (!rest.device)
        return fsdp_device_read(host, NULL, rest.at, size, err);
    if (download->device != rest.device || download->at != rest.at || download->end != rest.end) {
        fsdp_download_stop(download);
        *download = rest;
    }
    st = advance(download, size, copy_out, host, err);
    if (st != FSDP_OK)
        abandon(download);
    return st;
}

fsdp_status fsdp_download_visit(fsdp_download all, fsdp_visitor visit, void *context,
                                fsdp_error *err)
{
    size_t size = (size_t)(all.end - all.at);
    fsdp_status st = all.device ? advance(&all, size, visit, context, err) : FSDP_OK;

    for (size_t at = 0; !all.device && st == FSDP_OK && at < size; at += FSDP_SLOT_SIZE)
        st = visit(context, at, (char *)all.at + at, fsdp_min(FSDP_SLOT_SIZE, size - at), err);
    abandon(&all);
    return st;
}

fsdp_status fsdp_device_visit(fsdp_device *device, const void *memory, size_t size,
                              fsdp_visitor visit, void *context, fsdp_error *err)
{
    return fsdp_download_visit(
        (fsdp_download){device, memory, (const char *)memory + size, device ? device->timeout : 0},
        visit, context, err);
}

fsdp_status fsdp_device_read(void *host, fsdp_device *device, const void *memory, size_t size,
                             fsdp_error *err)
{
    return fsdp_device_visit(device, memory, size, copy_out, host, err);
}

typedef struct {
    const char *host;
    bool same;
} comparison;

static fsdp_status compare(void *context, size_t offset, void *data, size_t size, fsdp_error *err)
{
    comparison *c = context;

    c->same = c->same && memcmp(c->host + offset, data, size) == 0;
    return FSDP_OK;
}

fsdp_status fsdp_device_compare(bool *same, fsdp_device *device, const void *memory,
                                const void *host, size_t size, fsdp_error *err)
{
    comparison c = {host, true};
    fsdp_status st = fsdp_device_visit(device, memory, size, compare, &c, err);

    *same = st == FSDP_OK && c.same;
    return st;
}

/* The copy fits one slot. */
static fsdp_status upload(fsdp_device *device, fsdp_copy copy, fsdp_error *err)
{
    slot *s = take(device->ring, true);
    fsdp_status st = await_copy(device, s, device->timeout, err);

    if (st == FSDP_OK) {
        copy.from = memcpy(s->data, copy.from, copy.width * copy.rows);
        st = start_copy(device, s, &copy, err);
    }
    give_back(device->ring, s);
    return st;
}

fsdp_status fsdp_device_write(void *memory, fsdp_device *device, const void *host, size_t size,
                              fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    if (!device)
        memmove(memory, host, size);
    for (size_t at = 0; device && st == FSDP_OK && at < size; at += FSDP_SLOT_SIZE)
        st = upload(device,
                    (fsdp_copy){FSDP_TO_DEVICE, (char *)memory + at, (const char *)host + at,
                                fsdp_min(FSDP_SLOT_SIZE, size - at), 1},
                    err);
    return st;
}

fsdp_status fsdp_device_write_rows(fsdp_device *device, fsdp_copy rows, fsdp_error *err)
{
    size_t step = device ? fsdp_max(FSDP_SLOT_SIZE / rows.width, 1) : 1;
    fsdp_status st = FSDP_OK;

    for (size_t row = 0; st == FSDP_OK && row < rows.rows; row += step) {
        fsdp_copy some = rows;

        some.to = (char *)rows.to + row * rows.pitch;
        some.from = (const char *)rows.from + row * rows.width;
        some.rows = fsdp_min(step, rows.rows - row);
        st = some.rows > 1 ? upload(device, some, err)
                           : fsdp_device_write(some.to, device, some.from, some.width, err);
    }
    return st;
}
