#include "formats/hdf5/envelope.h"

#include "core/crc.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OPENING "{\"crc64\":\""
#define SEAL_SIZE (sizeof OPENING - 1 + 16 + 2) /* up to and with the comma */
#define FORMAT_MEMBER "\"format\":\"fsdp-ckpt\""
#define ID_MEMBER "\"save_id\":\""

json_t *fsdp_json_new_hex64(uint64_t value)
{
    return json_sprintf("%016" PRIx64, value);
}

bool fsdp_json_hex64(uint64_t *out, const json_t *json)
{
    const char *text = json_string_value(json);

    if (!text || json_string_length(json) != 16 || strspn(text, "0123456789abcdef") != 16)
        return false;
    *out = strtoull(text, NULL, 16);
    return true;
}

json_t *fsdp_envelope_new(const fsdp_save_id *id, bool uses_zstd)
{
    return json_pack("{ss si s[s*] ss}", "format", "fsdp-ckpt", "version", FSDP_H5_VERSION,
                     "features", uses_zstd ? "zstd" : NULL, "save_id", id->text);
}

static void make_seal(char seal[SEAL_SIZE + 1], const char *text, size_t size)
{
    snprintf(seal, SEAL_SIZE + 1, OPENING "%016" PRIx64 "\",",
             fsdp_crc64(0, text + SEAL_SIZE, size - SEAL_SIZE));
}

fsdp_status fsdp_envelope_print(fsdp_buf *out, json_t *json, size_t size, fsdp_error *err)
{
    size_t start = out->size;
    char seal[SEAL_SIZE + 1];
    fsdp_status st;

    /* The seal's comma will take the place of the object's opening brace. */
    fsdp_buf_extend(out, SEAL_SIZE - 1);
    st = fsdp_json_print(out, json, err);
    json_decref(json);
    while (st == FSDP_OK && !out->failed && out->size - start + 1 < size)
        fsdp_buf_text(out, " ");
    fsdp_buf_text(out, "\n");
    if (st != FSDP_OK || out->failed)
        return fsdp_fail_memory(err);
    if (size > 0 && out->size - start != size)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "the header does not fit in %zu bytes", size);
    make_seal(seal, out->data + start, out->size - start);
    memcpy(out->data + start, seal, SEAL_SIZE);
    return FSDP_OK;
}

static bool has_at(const char *text, size_t size, size_t offset, const char *expected)
{
    return fsdp_within(offset, strlen(expected), size) &&
           memcmp(text + offset, expected, strlen(expected)) == 0;
}

bool fsdp_envelope_resembles(const char *text, size_t size)
{
    return has_at(text, size, 0, OPENING) || has_at(text, size, SEAL_SIZE, FORMAT_MEMBER);
}

fsdp_status fsdp_envelope_id(fsdp_save_id *id, const char *text, size_t size, fsdp_error *err)
{
    char seal[SEAL_SIZE + 1], digits[FSDP_SAVE_ID_SIZE + 1] = "";
    const char *member;

    if (size < SEAL_SIZE)
        return fsdp_damaged(err, "it is truncated");
    make_seal(seal, text, size);
    if (memcmp(seal, text, SEAL_SIZE) != 0)
        return fsdp_damaged(err, "its checksum does not match: it is damaged, or was edited");
    member = memmem(text, size, ID_MEMBER, strlen(ID_MEMBER));
    if (member && fsdp_within((size_t)(member - text), strlen(ID_MEMBER) + FSDP_SAVE_ID_SIZE, size))
        memcpy(digits, member + strlen(ID_MEMBER), FSDP_SAVE_ID_SIZE);
    return fsdp_save_id_parse(id, digits, "", "") ? FSDP_OK
                                                  : fsdp_damaged(err, "it has no save id");
}

static fsdp_status check_version(const json_t *json, fsdp_error *err)
{
    const json_t *features = json_object_get(json, "features");
    uint64_t version;

    if (!fsdp_json_size(&version, json_object_get(json, "version")))
        return fsdp_damaged(err, "it has no format version");
    if (version != FSDP_H5_VERSION)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "it has format version %" PRIu64 ", and this release reads version %d; "
                         "upgrade fsdp-ckpt",
                         version, FSDP_H5_VERSION);
    if (!json_is_array(features))
        return fsdp_damaged(err, "it has no list of features");
    for (size_t i = 0; i < json_array_size(features); i++) {
        const char *feature = json_string_value(json_array_get(features, i));

        if (!feature || strcmp(feature, "zstd") != 0)
            return fsdp_fail(
                err, FSDP_ERR_UNSUPPORTED,
                "it needs the feature '%s', which this release lacks; upgrade fsdp-ckpt",
                feature ? feature : "?");
    }
    return FSDP_OK;
}

fsdp_status fsdp_envelope_parse(json_t **out, fsdp_save_id *id, const char *text, size_t size,
                                fsdp_error *err)
{
    fsdp_status st = fsdp_envelope_id(id, text, size, err);

    *out = NULL;
    if (st == FSDP_OK)
        st = fsdp_json_parse(out, text, size, err);
    if (st == FSDP_OK)
        st = check_version(*out, err);
    if (st != FSDP_OK) {
        json_decref(*out);
        *out = NULL;
    }
    return st;
}
