/* The error of a load whose names do not match, with the selection that would make them. */
#include "state/load/steps.h"
#include "tree/names.h"
#include "tree/select.h"

#include <string.h>

#define MAX_GLOBS 12
#define MAX_SUBTREES 64

static bool has_under(const fsdp_catalog *stored, fsdp_buf *name, size_t prefix_size,
                      const char *rest)
{
    fsdp_leaf wanted;
    size_t at;

    name->size = prefix_size;
    fsdp_buf_text(name, rest);
    fsdp_buf_string(name);
    if (name->failed)
        return false;
    wanted = (fsdp_leaf){.name = name->data, .name_size = name->size};
    at = fsdp_catalog_seek(stored, &wanted);
    return at < stored->entry_count && fsdp_compare_names(&stored->by_name[at]->leaf, &wanted) == 0;
}

/* Sets `out` to the shortest prefix under which the checkpoint has all that is missing. */
static bool find_subtree(fsdp_buf *out, const fsdp_loading *l)
{
    const char *first = fsdp_next_name(&l->missing, NULL), *best = NULL;
    size_t best_size = SIZE_MAX;

    for (size_t i = 0, tries = 0; first && i < l->stored->entry_count && tries < MAX_SUBTREES;
         i++) {
        const char *name = l->stored->entries[i].leaf.name, *missing = first;
        size_t size = strlen(name) - strlen(first);

        if (!fsdp_ends_with(name, first) || size < 2 || name[size - 1] != '.' ||
            (size >= best_size && strncmp(name, "model.", size) != 0))
            continue;
        tries++;
        out->size = 0;
        fsdp_buf_add(out, name, size);
        while (missing && has_under(l->stored, out, size, missing))
            missing = fsdp_next_name(&l->missing, missing);
        if (!missing && !(best && strncmp(best, "model.", best_size) == 0)) {
            best = name;
            best_size = size;
        }
    }
    out->size = 0;
    if (best)
        fsdp_buf_add(out, best, best_size - 1);
    return best != NULL;
}

/* A glob for the first `size` bytes of a name and all under them, or with `any_number` for its
 * siblings in other layers too. What a glob or a quote would take for syntax becomes "?". */
static const char *make_glob(fsdp_buf *out, const char *name, size_t size, bool any_number)
{
    out->size = 0;
    for (size_t i = 0; i < size; i++) {
        size_t digits =
            any_number && i > 0 && name[i - 1] == '.' ? strspn(name + i, "0123456789") : 0;

        if (digits > 0 && (name[i + digits] == '.' || name[i + digits] == '\0')) {
            fsdp_buf_text(out, "*");
            i += digits - 1;
        } else {
            fsdp_buf_add(out, strchr("*[\\'", name[i]) ? "?" : name + i, 1);
        }
    }
    fsdp_buf_text(out, name[size] ? ".*" : "");
    return fsdp_buf_string(out);
}

static bool spares_used(const fsdp_loading *l, const char *glob)
{
    for (size_t i = 0; i < l->stored->entry_count; i++)
        if ((l->used.data[i] & FSDP_ENTRY_LOADED) &&
            fsdp_glob_matches(glob, l->stored->entries[i].leaf.name))
            return false;
    return true;
}

/* Adds the widest glob that takes the name and nothing that is loaded, unless one has it already.
 */
static void cover(fsdp_buf *globs, size_t *count, const fsdp_loading *l, const char *name)
{
    fsdp_buf glob = {0};
    bool is_found = false;

    for (const char *known = NULL; (known = fsdp_next_name(globs, known));)
        if (fsdp_glob_matches(known, name))
            return;
    for (size_t size = 0; !is_found && name[size];) {
        size += 1 + strcspn(name + size + 1, ".");
        is_found = spares_used(l, make_glob(&glob, name, size, true)) ||
                   spares_used(l, make_glob(&glob, name, size, false));
    }
    fsdp_buf_string(&glob);
    if (!glob.failed)
        fsdp_buf_add(globs, glob.data, glob.size + 1);
    fsdp_buf_free(&glob);
    ++*count;
}

static void advise_exclude(fsdp_buf *out, const fsdp_loading *l, const fsdp_buf *unexpected)
{
    const fsdp_buf *lists[] = {&l->missing, unexpected};
    fsdp_buf globs = {0};
    size_t count = 0;

    fsdp_buf_add(&globs, l->checkpoint->exclude.data, l->checkpoint->exclude.size);
    for (size_t i = 0; i < FSDP_COUNT_OF(lists); i++)
        for (const char *name = NULL;
             count <= MAX_GLOBS && (name = fsdp_next_name(lists[i], name));)
            cover(&globs, &count, l, name);
    fsdp_buf_text(out, "to load the rest, pass exclude=[");
    for (const char *glob = NULL; (glob = fsdp_next_name(&globs, glob));)
        fsdp_buf_printf(out, "%s'%s'", glob == globs.data ? "" : ", ", glob);
    fsdp_buf_text(out, count > MAX_GLOBS ? ", ...]" : "]");
    fsdp_buf_free(&globs);
}

static bool has_prefix(const fsdp_catalog *stored, const char *name, size_t size)
{
    size_t at = fsdp_catalog_seek(stored, &(fsdp_leaf){.name = name, .name_size = size});

    return at < stored->entry_count && strncmp(stored->by_name[at]->leaf.name, name, size) == 0;
}

/* To exclude both sides of a subtree that merely has another key would leave it unloaded. */
static bool advise_key(fsdp_buf *out, const fsdp_loading *l, const fsdp_buf *unexpected)
{
    size_t tries = 0;

    for (const char *ours = NULL;
         tries < MAX_SUBTREES && (ours = fsdp_next_name(&l->missing, ours)); tries++) {
        const char *rest = strchr(ours, '.');

        if (rest && has_prefix(l->stored, ours, (size_t)(rest + 1 - ours)))
            continue;
        for (const char *theirs = NULL; rest && (theirs = fsdp_next_name(unexpected, theirs));) {
            const char *their_rest = strchr(theirs, '.');

            if (!their_rest || strcmp(rest, their_rest) != 0)
                continue;
            fsdp_buf_printf(out, "what your state calls '%.*s' seems to be '%.*s', so use that key",
                            (int)(rest - ours), ours, (int)(their_rest - theirs), theirs);
            return true;
        }
    }
    return false;
}

static void advise(fsdp_buf *out, const fsdp_loading *l, const fsdp_buf *unexpected)
{
    const char *outer = l->checkpoint ? l->checkpoint->select : "";
    bool loads_any = false;
    fsdp_buf subtree = {0};

    for (size_t i = 0; i < l->stored->entry_count; i++)
        loads_any |= l->used.data[i] & FSDP_ENTRY_LOADED;
    if (loads_any && advise_key(out, l, unexpected))
        return;
    if (!l->checkpoint)
        fsdp_buf_text(out, "give both the same names");
    else if (find_subtree(&subtree, l))
        fsdp_buf_printf(out, "%s select='%s%s%s'",
                        loads_any ? "to load what is missing by itself, pass"
                                  : "to load the subtree that has these names, pass",
                        outer, *outer && !fsdp_ends_with(outer, ".") ? "." : "",
                        fsdp_buf_string(&subtree));
    else if (!loads_any)
        fsdp_buf_text(out, "no name matches, so give the state the keys that it was saved with");
    if (l->checkpoint && loads_any) {
        fsdp_buf_text(out, out->size > 0 ? "; " : "");
        advise_exclude(out, l, unexpected);
    }
    fsdp_buf_free(&subtree);
}

static void list_names(fsdp_buf *out, const fsdp_buf *names)
{
    fsdp_name_list list = {0};

    for (const char *name = NULL; (name = fsdp_next_name(names, name));)
        fsdp_name_list_add(&list, name);
    fsdp_buf_text(out, fsdp_name_list_text(&list));
    fsdp_buf_free(&list.text);
}

fsdp_status fsdp_explain_mismatch(const fsdp_loading *l, const fsdp_buf *unexpected,
                                  fsdp_error *err)
{
    fsdp_buf facts = {0}, advice = {0};
    fsdp_status st;

    if (l->missing.failed || unexpected->failed)
        return fsdp_fail_memory(err);
    if (l->missing.size == 0 && unexpected->size == 0)
        return FSDP_OK;
    if (l->missing.size > 0) {
        fsdp_buf_text(&facts, "lacks ");
        list_names(&facts, &l->missing);
    }
    if (unexpected->size > 0) {
        fsdp_buf_text(&facts, facts.size > 0 ? ", and has " : "has ");
        list_names(&facts, unexpected);
        fsdp_buf_text(&facts, ", which your state lacks");
    }
    advise(&advice, l, unexpected);
    st = fsdp_fail(err, FSDP_ERR_MISMATCH, "the %s %s; %s", fsdp_loading_origin(l),
                   fsdp_buf_string(&facts), fsdp_buf_string(&advice));
    fsdp_buf_free(&facts);
    fsdp_buf_free(&advice);
    return st;
}
