/* The JSON reader and writer, held against Jansson. */
#include "support.h"
#include "util/json.h"

#include <jansson.h>
#include <math.h>

static const char *const texts[] = {
    "{\"a\":[0,-0,7,10,-12,999999999999999999,9223372036854775807,-9223372036854775808],\"b\":{}}",
    " [ 1.5 , -2e-3,1E+2,0.0,\ttrue,false\r\n,null , [ ] , [[{\"k\" : { }}]] ] ",
    "[\"\",\"a plain string of over thirty-two characters\",\"q\\\"\\\\\",\"\\n\\/\\u0000\"]",
    "{\"\\u00e9\":\"\\ud83d\\ude00\",\"ü\":\"sixteen plain bytes, and then €\",\"ab\":1,\"ac\":2}",
    "[\"\\b\\f\\r\\t\\uD7FF\\uE000\\uDBFF\\uDFFF\\u07ff\\u0800\","
    "\"\xed\x9f\xbf\xf4\x8f\xbf\xbf\xe0\xa0\x80\"]",
    "[1.7976931348623157e308,4.9e-324,1e-400,0.1e1,-0.0,0e0,{\"\\u0001\":0}]",
    "{\"a\":0,\"b\":0,\"c\":0,\"d\":0,\"e\":0,\"f\":0,\"g\":0,\"h\":0,\"i\":0,\"j\":0,\"k\":0,"
    "\"l\":0,"
    "\"m\":0,\"n\":0,\"o\":0,\"p\":0,\"q\":0}",
};

static bool same(const fsdp_json *ours, json_t *json)
{
    const char *key;
    size_t index;
    json_t *value;

    json_array_foreach (json, index, value)
        if (!same(fsdp_json_item(ours, index), value))
            return false;
    json_object_foreach (json, key, value)
        if (!same(fsdp_json_member(ours, key), value))
            return false;
    switch (ours ? (int)ours->type : -1) {
    case FSDP_JSON_NULL:
        return json_is_null(json);
    case FSDP_JSON_BOOL:
        return json_is_boolean(json) && ours->integer == json_is_true(json);
    case FSDP_JSON_INTEGER:
        return json_is_integer(json) && ours->integer == json_integer_value(json);
    case FSDP_JSON_REAL:
        return json_is_real(json) && ours->real == json_real_value(json);
    case FSDP_JSON_STRING:
        return json_is_string(json) && ours->size == json_string_length(json) &&
               memcmp(ours->text, json_string_value(json), ours->size) == 0;
    case FSDP_JSON_ARRAY:
        return json_is_array(json) && ours->size == json_array_size(json);
    case FSDP_JSON_OBJECT:
        return json_is_object(json) && ours->size == json_object_size(json);
    default:
        return false;
    }
}

/* Whether it is JSON. The copy has no spare byte, so that a sanitizer sees any read beyond it. */
static bool check_agreement(const char *text, size_t size)
{
    char *copy = memcpy(allocate(fsdp_max(size, 1)), text, size);
    json_t *json =
        json_loadb(copy, size, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, NULL);
    fsdp_json_document document;
    fsdp_status st = fsdp_json_parse(&document, copy, size, NULL);

    if (json ? st != FSDP_OK || !same(document.root, json) : st != FSDP_ERR_DAMAGED)
        ck_abort_msg("status %d for %.*s", st, (int)size, text);
    fsdp_json_free(&document);
    json_decref(json);
    free(copy);
    return st == FSDP_OK;
}

START_TEST(every_cut_and_every_changed_byte_is_read_as_jansson_reads_it)
{
    size_t size = strlen(texts[_i]);
    char text[128];

    ck_assert(check_agreement(texts[_i], size));
    for (size_t at = 0; at < size; at++) {
        check_agreement(texts[_i], at);
        memcpy(text, texts[_i], size);
        for (int byte = 1; byte < 256; byte++) {
            text[at] = (char)byte;
            check_agreement(text, size);
        }
        memmove(text + at, text + at + 1, size - at - 1);
        check_agreement(text, size - 1);
    }
}
END_TEST

START_TEST(a_nul_and_deep_nesting_are_refused)
{
    static char deep[100000];
    fsdp_json_document document;

    ASSERT_FAILS(fsdp_json_parse(&document, "[1]\0", 4, &err), FSDP_ERR_DAMAGED, "at byte 3");
    fsdp_json_free(&document);
    memset(deep, '[', sizeof deep);
    ASSERT_FAILS(fsdp_json_parse(&document, deep, sizeof deep, &err), FSDP_ERR_DAMAGED, "depth");
    fsdp_json_free(&document);
}
END_TEST

START_TEST(a_repeated_key_is_refused_with_its_place)
{
    const char plain[] = "{\"é\":1,\r\n \"é\":2}", escaped[] = "{\"a\":1,\"b\":2,\"\\u0061\":3}";
    fsdp_json_document document;

    ASSERT_FAILS(fsdp_json_parse(&document, escaped, strlen(escaped), &err), FSDP_ERR_DAMAGED,
                 "duplicate key 'a'");
    fsdp_json_free(&document);
    ASSERT_FAILS(fsdp_json_parse(&document, plain, strlen(plain), &err), FSDP_ERR_DAMAGED,
                 "line 2");
    fsdp_json_free(&document);
}
END_TEST

/* Jansson 2.14.1 began to print the fewest digits, unless it is given a precision. */
static void check_written(fsdp_buf *ours, json_t *json, size_t flags)
{
    char *theirs = json_dumps(json, flags | JSON_ENCODE_ANY | JSON_REAL_PRECISION(17));

    ck_assert_str_eq(fsdp_buf_string(ours), theirs);
    fsdp_buf_free(ours);
    json_decref(json);
    free(theirs);
}

START_TEST(what_is_written_is_what_jansson_writes)
{
    for (int c = 1; c < 128; c++) {
        char text[] = "seventeen letters?ü";
        fsdp_buf ours = {0};
        fsdp_json_writer w = {.out = &ours};

        text[c % 17] = (char)c;
        text[c % 2 ? 18 : 20] = '\0';
        fsdp_json_open(&w, NULL, '[');
        fsdp_json_open(&w, NULL, '{');
        fsdp_json_put_string(&w, text, text);
        fsdp_json_put_dims(&w, "e", 0, NULL);
        fsdp_json_close(&w, '}');
        fsdp_json_put_int(&w, NULL, INT64_MIN);
        fsdp_json_put_dims(&w, NULL, 2, DIMS(0, (uint64_t)c));
        fsdp_json_put_hex64(&w, NULL, 0x1ab);
        fsdp_json_close(&w, ']');
        check_written(&ours,
                      json_pack("[{ss s[]} I [ii] s]", text, text, "e", (json_int_t)INT64_MIN, 0, c,
                                "00000000000001ab"),
                      JSON_COMPACT);
    }
}
END_TEST

START_TEST(floats_are_written_as_jansson_writes_them)
{
    static const double digits[] = {-0.0, 1, -1.25, 1.0 / 3};

    for (int power = -324; power <= 308; power++) {
        for (size_t i = 0; i < COUNT_OF(digits); i++) {
            double value = digits[i] * pow(10, power);
            fsdp_buf ours = {0};

            fsdp_json_put_real(&(fsdp_json_writer){.out = &ours}, NULL, value);
            ck_assert(check_agreement(ours.data, ours.size));
            check_written(&ours, json_real(value), 0);
        }
    }
}
END_TEST

START_TEST(only_what_jansson_takes_for_text_is_stored)
{
    for (int pair = 0; pair < 0x10000; pair++) {
        char text[] = {(char)(pair >> 8), (char)pair, '\x80', '\x80'};
        size_t size = pair < 0xe000 ? 2 : pair < 0xf000 ? 3 : 4;
        json_t *json = json_stringn(text, size);
        fsdp_buf ours = {0};

        fsdp_json_put_text(&(fsdp_json_writer){.out = &ours}, NULL, text, size);
        if (ours.failed != !json ||
            fsdp_json_is_text(text, size) != (json && !memchr(text, 0, size)))
            ck_abort_msg("bytes %04x", pair);
        fsdp_buf_free(&ours);
        json_decref(json);
    }
}
END_TEST

const test_entry tests[] = {
    {&every_cut_and_every_changed_byte_is_read_as_jansson_reads_it, COUNT_OF(texts)},
    {&a_nul_and_deep_nesting_are_refused, 1},
    {&a_repeated_key_is_refused_with_its_place, 1},
    {&what_is_written_is_what_jansson_writes, 1},
    {&floats_are_written_as_jansson_writes_them, 1},
    {&only_what_jansson_takes_for_text_is_stored, 1},
    {0}};
