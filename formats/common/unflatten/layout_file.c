#include "formats/common/unflatten/layout_file.h"

#include "storage/os.h"
#include "tensor/layout.h"

#include <stdio.h>
#include <string.h>

#define MAX_FILE_SIZE (256 * FSDP_MIB)
#define MAX_ALIGN 4096
#define UTF8_BOM "\xef\xbb\xbf"

#define wrong(err, ...) fsdp_fail(err, FSDP_ERR_ARGUMENT, __VA_ARGS__)

static fsdp_status parse(json_t **out, const char *text, size_t size, fsdp_error *err)
{
    size_t skipped = strncmp(text, UTF8_BOM, strlen(UTF8_BOM)) == 0 ? strlen(UTF8_BOM) : 0;
    json_error_t why;

    if (memchr(text, '\0', size))
        return wrong(err, "it is not UTF-8 text; save it in that encoding");
    if (skipped + strspn(text + skipped, " \t\r\n") == size)
        return wrong(err, "it is empty");
    *out = json_loadb(text + skipped, size - skipped, JSON_REJECT_DUPLICATES, &why);
    if (*out)
        return FSDP_OK;
    if (json_error_code(&why) == json_error_out_of_memory)
        return fsdp_fail_memory(err);
    return wrong(err,
                 "line %d, column %d: %s; it must be JSON in UTF-8, with double quotes, no "
                 "comments and no comma after a last item",
                 why.line, why.column, why.text);
}

static fsdp_status pairs_to_object(json_t **out, const json_t *pairs, fsdp_error *err)
{
    *out = json_object();
    for (size_t i = 0; *out && i < json_array_size(pairs); i++) {
        const json_t *pair = json_array_get(pairs, i);
        const char *name = json_string_value(json_array_get(pair, 0));

        if (!name || json_array_size(pair) != 2)
            return wrong(err,
                         "item %zu must be a name and a shape, such as [\"embed.weight\", [11, 6]]",
                         i + 1);
        if (json_object_get(*out, name))
            return wrong(err, "it lists '%s' twice", name);
        *out = fsdp_json_set(*out, name, json_incref(json_array_get(pair, 1)));
    }
    return *out ? FSDP_OK : fsdp_fail_memory(err);
}

static fsdp_status read_unit(json_t *units, void *at, fsdp_error *err)
{
    json_t *unit = json_object_iter_value(at), *object = NULL;
    fsdp_status st = FSDP_OK;

    if (json_is_array(unit))
        st = pairs_to_object(&object, unit, err);
    else if (!json_is_object(unit))
        st = wrong(err,
                   "it must have its parameters, in order, such as {\"embed.weight\": [11, 6]}");
    if (st == FSDP_OK && object)
        json_object_iter_set(units, at, object);
    if (st != FSDP_OK)
        fsdp_error_prefix(err, "unit '%s'", json_object_iter_key(at));
    json_decref(object);
    return st;
}

/* A module's weight comes before its bias, so a model is seldom in alphabetical order. */
static bool seems_sorted(json_t *units)
{
    bool has_order = false;

    for (void *at = json_object_iter(units); at; at = json_object_iter_next(units, at)) {
        json_t *unit = json_object_iter_value(at);
        const char *last = NULL;

        for (void *in = json_object_iter(unit); in; in = json_object_iter_next(unit, in)) {
            if (last && strcmp(last, json_object_iter_key(in)) > 0)
                return false;
            has_order |= last != NULL;
            last = json_object_iter_key(in);
        }
    }
    return has_order;
}

/* Such as "fc.bias" just before "fc.weight". */
static bool are_swapped(const char *first, const char *second)
{
    size_t size = strlen(first) - strlen("bias");

    return fsdp_ends_with(first, "bias") && strncmp(first, second, size) == 0 &&
           strcmp(second + size, "weight") == 0;
}

static const char *find_early_bias(json_t *units)
{
    for (void *at = json_object_iter(units); at; at = json_object_iter_next(units, at)) {
        json_t *unit = json_object_iter_value(at);
        const char *last = "";

        for (void *in = json_object_iter(unit); in; in = json_object_iter_next(unit, in)) {
            if (are_swapped(last, json_object_iter_key(in)))
                return last;
            last = json_object_iter_key(in);
        }
    }
    return "";
}

/* Takes a number from among the units, if it is there. */
static fsdp_status take_setting(uint64_t *out, json_t *units, const char *key, uint64_t most,
                                fsdp_error *err)
{
    const json_t *json = json_object_get(units, key);

    if (json && (!fsdp_json_size(out, json) || *out == 0 || *out > most))
        return wrong(err,
                     "\"%s\" must be a whole number from 1 to %" PRIu64 ", with no quotes or point",
                     key, most);
    json_object_del(units, key);
    return FSDP_OK;
}

static fsdp_status read_units(fsdp_flat_layout *out, fsdp_error *err)
{
    fsdp_status st = take_setting(&out->align, out->units, FSDP_ALIGN_KEY, MAX_ALIGN, err);

    if (st == FSDP_OK)
        st = take_setting(&out->world_size, out->units, FSDP_WORLD_SIZE_KEY, FSDP_MAX_FILES, err);
    if (st != FSDP_OK)
        return st;
    if (out->world_size > 0 && out->align == 0)
        return wrong(err, "\"" FSDP_WORLD_SIZE_KEY
                          "\" is for the padding that goes with \"" FSDP_ALIGN_KEY
                          "\"; set both or neither");
    if (json_object_size(out->units) == 0)
        return wrong(err, "it has no units; write {\"_flat_param\": {\"embed.weight\": [11, 6]}}");
    out->seems_sorted = seems_sorted(out->units);
    snprintf(out->early_bias, sizeof out->early_bias, "%s", find_early_bias(out->units));
    for (void *at = json_object_iter(out->units); st == FSDP_OK && at;
         at = json_object_iter_next(out->units, at))
        st = read_unit(out->units, at, err);
    return st;
}

fsdp_status fsdp_flat_layout_read(fsdp_flat_layout *out, const char *path, fsdp_error *err)
{
    fsdp_buf bytes = {0};
    fsdp_status st = fsdp_os_read_file(&bytes, path, MAX_FILE_SIZE, err);
    const char *text = fsdp_buf_string(&bytes);

    *out = (fsdp_flat_layout){0};
    if (st == FSDP_OK) {
        st = bytes.failed ? fsdp_fail_memory(err) : parse(&out->units, text, bytes.size, err);
        if (st == FSDP_OK)
            st = read_units(out, err);
        if (st != FSDP_OK)
            fsdp_error_prefix(err, "%s", path);
    }
    fsdp_buf_free(&bytes);
    return st;
}
