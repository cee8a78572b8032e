#include "formats/hdf5/envelope.h"

#include "formats/hdf5/print.h"
#include "util/crc.h"

#include <stdio.h>
#include <string.h>

#define OPENING "{\"crc64\":\""
#define SEAL_SIZE (sizeof OPENING - 1 + 16 + 2) /* up to and with the comma */
#define FORMAT_MEMBER "\"format\":\"fsdp-ckpt\""
#define ID_MEMBER "\"save_id\":\""

void fsdp_envelope_begin(fsdp_buf *out, const fsdp_save_id *id, size_t version, bool uses_zstd)
{
    fsdp_buf_text(out, OPENING "0000000000000000\"," FORMAT_MEMBER);
    fsdp_print_size(fsdp_print_key(out, "version"), version);
    fsdp_print_raw(fsdp_print_key(out, "features"), uses_zstd ? "[\"zstd\"]" : "[]");
    fsdp_print_string(fsdp_print_key(out, "save_id"), id->text);
}

static void make_seal(char seal[SEAL_SIZE + 1], const char *text, size_t size)
{
    snprintf(seal, SEAL_SIZE + 1, OPENING "%016" PRIx64 "\",",
             fsdp_crc64(0, text + SEAL_SIZE, size - SEAL_SIZE));
}

fsdp_status fsdp_envelope_end(fsdp_buf *out, size_t size, fsdp_error *err)
{
    char seal[SEAL_SIZE + 1];

    fsdp_buf_text(out, "}");
    while (!out->failed && out->size + 1 < size)
        fsdp_buf_text(out, " ");
    fsdp_buf_text(out, "\n");
    if (out->failed)
        return fsdp_fail_memory(err);
    if (size > 0 && out->size != size)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "the header does not fit in %zu bytes", size);
    make_seal(seal, out->data, out->size);
    memcpy(out->data, seal, SEAL_SIZE);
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

static bool is_sealed(const char *text, size_t size)
{
    char seal[SEAL_SIZE + 1];

    make_seal(seal, text, size);
    return memcmp(seal, text, SEAL_SIZE) == 0;
}

void fsdp_envelope_repair(char *text, size_t size)
{
    fsdp_buf padded = {0};
    char *trial = fsdp_buf_extend(&padded, size);
    bool is_sound = size < SEAL_SIZE || is_sealed(text, size);

    for (size_t end = SEAL_SIZE; trial && !is_sound && end < size; end++) {
        if (text[end - 1] != '}')
            continue;
        memcpy(trial, text, end);
        memset(trial + end, ' ', size - end);
        trial[size - 1] = '\n';
        is_sound = is_sealed(trial, size);
        if (is_sound)
            memcpy(text, trial, size);
    }
    for (size_t bit = 0; !is_sound && bit < 8 * size; bit++) {
        char byte = text[bit / 8];

        text[bit / 8] = (char)(byte ^ 1 << bit % 8);
        is_sound = is_sealed(text, size);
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
    if (size < SEAL_SIZE)
        return fsdp_damaged(err, "it is truncated");
    if (!is_sealed(text, size))
        return fsdp_damaged(err, "its checksum does not match: it is damaged, or was edited");
    return find_id(id, text, size, err);
}

static fsdp_status check_version(const fsdp_token *json, fsdp_error *err)
{
    const fsdp_token *features = fsdp_token_member(json, "features");
    uint64_t version;

    if (!fsdp_token_size(&version, fsdp_token_member(json, "version")))
        return fsdp_damaged(err, "it has no format version");
    if (version < FSDP_H5_FIRST_VERSION || version > FSDP_H5_VERSION)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "it has format version %" PRIu64 ", and this release reads up to %d; "
                         "upgrade fsdp-ckpt",
                         version, FSDP_H5_VERSION);
    if (!fsdp_token_is(features, FSDP_TOKEN_ARRAY))
        return fsdp_damaged(err, "it has no list of features");
    for (const fsdp_token *at = features + 1; at < fsdp_token_next(features); at++) {
        bool is_named = at->type == FSDP_TOKEN_STRING;

        if (!fsdp_token_says(at, "zstd"))
            return fsdp_fail(
                err, FSDP_ERR_UNSUPPORTED,
                "it needs the feature '%.*s', which this release lacks; upgrade fsdp-ckpt",
                is_named ? (int)fsdp_min(at->size, 100) : 1, is_named ? at->text : "?");
    }
    return FSDP_OK;
}

fsdp_status fsdp_envelope_parse_unchecked(fsdp_tokens *out, fsdp_save_id *id, const char *text,
                                          size_t size, fsdp_error *err)
{
    fsdp_status st = find_id(id, text, size, err);

    *out = (fsdp_tokens){0};
    if (st == FSDP_OK)
        st = fsdp_tokens_parse(out, text, size, err);
    return st == FSDP_OK ? check_version(out->root, err) : st;
}

fsdp_status fsdp_envelope_parse(fsdp_tokens *out, fsdp_save_id *id, const char *text, size_t size,
                                fsdp_error *err)
{
    fsdp_status st = fsdp_envelope_id(id, text, size, err);

    *out = (fsdp_tokens){0};
    return st == FSDP_OK ? fsdp_envelope_parse_unchecked(out, id, text, size, err) : st;
}
