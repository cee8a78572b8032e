#include "formats/hdf5/envelope.h"

#include "util/crc.h"

#include <stdio.h>
#include <string.h>

#define OPENING "{\"crc64\":\""
#define CRC_MEMBER_SIZE (sizeof OPENING - 1 + 16 + 2) /* up to and with the comma */
#define FORMAT_MEMBER "\"format\":\"fsdp-ckpt\""
#define ID_MEMBER "\"save_id\":\""

void fsdp_envelope_begin(fsdp_json_writer *w, const fsdp_save_id *id, size_t version,
                         bool uses_zstd)
{
    fsdp_json_open(w, NULL, '{');
    fsdp_json_put_hex64(w, "crc64", 0);
    fsdp_json_put_string(w, "format", "fsdp-ckpt");
    fsdp_json_put_size(w, "version", version);
    fsdp_json_put_raw(w, "features", uses_zstd ? "[\"zstd\"]" : "[]");
    fsdp_json_put_string(w, "save_id", id->text);
}

static void print_crc_member(char member[CRC_MEMBER_SIZE + 1], const char *text, size_t size)
{
    snprintf(member, CRC_MEMBER_SIZE + 1, OPENING "%016" PRIx64 "\",",
             fsdp_crc64(0, text + CRC_MEMBER_SIZE, size - CRC_MEMBER_SIZE));
}

fsdp_status fsdp_envelope_end(fsdp_buf *out, size_t size, fsdp_error *err)
{
    char member[CRC_MEMBER_SIZE + 1];

    fsdp_buf_text(out, "}");
    while (!out->failed && out->size + 1 < size)
        fsdp_buf_text(out, " ");
    fsdp_buf_text(out, "\n");
    if (out->failed)
        return fsdp_fail_memory(err);
    if (size > 0 && out->size != size)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "the header does not fit in %zu bytes", size);
    print_crc_member(member, out->data, out->size);
    memcpy(out->data, member, CRC_MEMBER_SIZE);
    return FSDP_OK;
}

static bool has_at(const char *text, size_t size, size_t offset, const char *expected)
{
    return fsdp_within(offset, strlen(expected), size) &&
           memcmp(text + offset, expected, strlen(expected)) == 0;
}

bool fsdp_envelope_resembles(const char *text, size_t size)
{
    return has_at(text, size, 0, OPENING) || has_at(text, size, CRC_MEMBER_SIZE, FORMAT_MEMBER);
}

static bool crc_matches(const char *text, size_t size)
{
    char member[CRC_MEMBER_SIZE + 1];

    print_crc_member(member, text, size);
    return memcmp(member, text, CRC_MEMBER_SIZE) == 0;
}

void fsdp_envelope_repair(char *text, size_t size)
{
    fsdp_buf padded = {0};
    char *trial = fsdp_buf_extend(&padded, size);
    bool is_sound = size < CRC_MEMBER_SIZE || crc_matches(text, size);

    for (size_t end = CRC_MEMBER_SIZE; trial && !is_sound && end < size; end++) {
        if (text[end - 1] != '}')
            continue;
        memcpy(trial, text, end);
        memset(trial + end, ' ', size - end);
        trial[size - 1] = '\n';
        is_sound = crc_matches(trial, size);
        if (is_sound)
            memcpy(text, trial, size);
    }
    for (size_t bit = 0; !is_sound && bit < 8 * size; bit++) {
        char byte = text[bit / 8];

        text[bit / 8] = (char)(byte ^ 1 << bit % 8);
        is_sound = crc_matches(text, size);
        if (!is_sound)
            text[bit / 8] = byte;
    }
    fsdp_buf_free(&padded);
}

static fsdp_status find_id(fsdp_save_id *id, const char *text, size_t size, fsdp_error *err)
{
    const char *member = memmem(text, size, ID_MEMBER, strlen(ID_MEMBER));
    char digits[FSDP_SAVE_ID_SIZE + 1] = "";

    if (member && fsdp_within((size_t)(member - text), strlen(ID_MEMBER) + FSDP_SAVE_ID_SIZE, size))
        memcpy(digits, member + strlen(ID_MEMBER), FSDP_SAVE_ID_SIZE);
    return fsdp_save_id_parse(id, digits, "", "") ? FSDP_OK
                                                  : fsdp_damaged(err, "it has no save id");
}

fsdp_status fsdp_envelope_id(fsdp_save_id *id, const char *text, size_t size, fsdp_error *err)
{
    if (size < CRC_MEMBER_SIZE)
        return fsdp_damaged(err, "it is truncated");
    if (!crc_matches(text, size))
        return fsdp_damaged(err, "its checksum does not match: it is damaged, or was edited");
    return find_id(id, text, size, err);
}

static fsdp_status check_version(const fsdp_json *json, fsdp_error *err)
{
    const fsdp_json *features = fsdp_json_member(json, "features");
    uint64_t version;

    if (!fsdp_json_size(&version, fsdp_json_member(json, "version")))
        return fsdp_damaged(err, "it has no format version");
    if (version < FSDP_H5_FIRST_VERSION || version > FSDP_H5_VERSION)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "it has format version %" PRIu64 ", and this release reads up to %d; "
                         "upgrade fsdp-ckpt",
                         version, FSDP_H5_VERSION);
    if (!fsdp_json_is(features, FSDP_JSON_ARRAY))
        return fsdp_damaged(err, "it has no list of features");
    FSDP_JSON_EACH (at, features) {
        bool is_named = at->type == FSDP_JSON_STRING;

        if (!fsdp_json_equals(at, "zstd"))
            return fsdp_fail(
                err, FSDP_ERR_UNSUPPORTED,
                "it needs the feature '%.*s', which this release lacks; upgrade fsdp-ckpt",
                is_named ? (int)fsdp_min(at->size, 100) : 1, is_named ? at->text : "?");
    }
    return FSDP_OK;
}

fsdp_status fsdp_envelope_parse_unchecked(fsdp_json_document *out, fsdp_save_id *id,
                                          const char *text, size_t size, fsdp_error *err)
{
    fsdp_status st = find_id(id, text, size, err);

    *out = (fsdp_json_document){0};
    if (st == FSDP_OK)
        st = fsdp_json_parse(out, text, size, err);
    return st == FSDP_OK ? check_version(out->root, err) : st;
}
