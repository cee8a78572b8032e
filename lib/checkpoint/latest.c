/* Choosing the checkpoint to resume from, and saying why it is not a newer one. */
#include "checkpoint/list.h"
#include "formats/formats.h"

#include <string.h>

#define DIGITS "0123456789"

bool fsdp_in_one_series(const char *a, const char *b)
{
    for (;; a++, b++) {
        a += strspn(a, DIGITS);
        b += strspn(b, DIGITS);
        if (*a != *b || !*a)
            return *a == *b;
    }
}

/* A snapshot of the weights may be written late, and says nothing of where the run stands. */
bool fsdp_succeeds(const fsdp_found *save, const fsdp_found *old)
{
    return save->is_trainers && save->saved.has_step && old->saved.has_step &&
           save->saved.time_ns > old->saved.time_ns &&
           (save->saved.has_optimizer ||
            (!old->saved.has_optimizer && old->saved.condition != FSDP_UNREADABLE));
}

bool fsdp_abandons(const fsdp_found *save, const fsdp_found *old)
{
    /* "epoch-2" does not count what "step-500" does, and a "best" may be of any step. */
    bool are_comparable =
        (save->records_step && old->records_step && (save->number >= 0 || old->number < 0)) ||
        fsdp_in_one_series(save->saved.name, old->saved.name);

    return save->saved.step < old->saved.step && fsdp_succeeds(save, old) && are_comparable;
}

/* 0 for what cannot be the latest. Another format's files may be strays: a directory with no more
 * than "rng_rank0.pt" in it opens too, and so does an "optimizer.pt". */
static int preference(const fsdp_found *found)
{
    const fsdp_saved *saved = &found->saved;
    bool owns = fsdp_owns_directory(found->format);

    if (saved->condition != FSDP_COMPLETE)
        return 0;
    if (!owns && !saved->has_step)
        return found->has_tensors;
    return 2 + 4 * saved->has_optimizer + 2 * !saved->is_abandoned + owns;
}

/* Whether the run may have got further with it than with the latest. Only what was opened has a
 * recorded time, so the others are compared by their files' times. */
static bool is_newer(const fsdp_found *found, const fsdp_found *latest)
{
    const fsdp_saved *saved = &found->saved;

    if (!latest)
        return saved->condition != FSDP_COMPLETE;
    if (saved->is_abandoned)
        return false;
    if (saved->condition == FSDP_COMPLETE)
        return (found > latest && !(saved->has_step && saved->step == latest->saved.step)) ||
               (latest->saved.is_abandoned && fsdp_abandons(found, latest));
    if (found > latest || saved->time_ns == 0)
        return true;
    if (found->id.text[0])
        return fsdp_abandons(found, latest);
    return saved->time_ns > latest->saved.time_ns && saved->time_ns > latest->info.modified_ns;
}

static void name_preferred_formats(fsdp_buf *out)
{
    for (const fsdp_format *const *format = fsdp_formats; *format; format++)
        if ((*format)->owns_directory)
            fsdp_buf_printf(out, "%s %s",
                            format == fsdp_formats ? "whose format is neither" : " nor",
                            (*format)->name);
}

static fsdp_status word_warning(fsdp_history *history, fsdp_saved *saved, fsdp_error *err)
{
    fsdp_buf text = {0};

    fsdp_buf_printf(&text, "passing over %s, ", saved->name);
    if (saved->condition != FSDP_COMPLETE)
        fsdp_buf_printf(&text, "which is %s: %s", fsdp_condition_name(saved->condition),
                        saved->note);
    else if (!saved->has_optimizer && history->latest->saved.has_optimizer)
        fsdp_buf_text(&text, "which has no optimizer state");
    else
        name_preferred_formats(&text);
    saved->warning = text.failed ? NULL : fsdp_arena_copy(&history->arena, text.data, text.size);
    fsdp_buf_free(&text);
    return saved->warning ? FSDP_OK : fsdp_fail_memory(err);
}

fsdp_status fsdp_history_choose_latest(fsdp_history *history, fsdp_error *err)
{
    fsdp_found *end = history->entries + history->count;
    fsdp_status st = FSDP_OK;
    int best = 1;

    history->latest = NULL;
    for (fsdp_found *found = history->entries; found < end; found++) {
        found->saved.is_abandoned = false;
        for (const fsdp_found *f = found; !found->saved.is_abandoned && f-- > history->entries;)
            found->saved.is_abandoned = fsdp_abandons(f, found);
        if (preference(found) >= best) {
            best = preference(found);
            history->latest = found;
        }
    }
    for (fsdp_found *found = history->entries; st == FSDP_OK && found < end; found++) {
        found->saved.warning = NULL;
        if (is_newer(found, history->latest))
            st = word_warning(history, &found->saved, err);
    }
    return st;
}

const fsdp_saved *fsdp_history_latest(const fsdp_history *history)
{
    return history->latest ? &history->latest->saved : NULL;
}

/* Whether it would be preferred, if it could be read and were sound. */
static bool leaves_doubt(const fsdp_found *found, const fsdp_found *latest)
{
    if (found->saved.condition != FSDP_UNREADABLE || !found->saved.warning)
        return false;
    return !latest || !found->format || fsdp_owns_directory(found->format) ||
           (found->saved.has_step &&
            !(fsdp_owns_directory(latest->format) && latest->saved.has_optimizer));
}

fsdp_status fsdp_history_find_latest(const fsdp_saved **out, const fsdp_history *history,
                                     fsdp_error *err)
{
    const fsdp_found *damaged = NULL;

    *out = NULL;
    for (const fsdp_found *f = history->entries + history->count; f-- > history->entries;) {
        if (leaves_doubt(f, history->latest))
            return fsdp_fail(err, f->status,
                             "cannot tell which checkpoint in %s is the latest; make %s readable, "
                             "or move it away: %s",
                             history->root, f->saved.name, f->saved.note);
        if (!damaged && f->saved.condition == FSDP_DAMAGED)
            damaged = f;
    }
    if (damaged && (!history->latest || preference(history->latest) == 1))
        return fsdp_damaged(err,
                            "every checkpoint in %s is damaged; restore one, or move them away to "
                            "start afresh; the newest is %s: %s",
                            history->root, damaged->saved.name, damaged->saved.note);
    *out = fsdp_history_latest(history);
    return FSDP_OK;
}
