/* The manifest's JSON reader and printer, held against Jansson. */
#include "formats/hdf5/print.h"
#include "formats/hdf5/tokens.h"
#include "support.h"

#include <jansson.h>

static const char *const texts[] = {
    "{\"a\":[0,-0,7,10,-12,999999999999999999,9223372036854775807,-9223372036854775808],\"b\":{}}",
    " [ 1.5 , -2e-3,1E+2,0.0,\ttrue,false\r\n,null , [ ] , [[{\"k\" : { }}]] ] ",
    "[\"\",\"a plain string of over thirty-two characters\",\"q\\\"\\\\\",\"\\n\\/\\u0000\"]",
    "{\"\\u00e9\":\"\\ud83d\\ude00\",\"ü\":\"sixteen plain bytes, and then €\",\"ab\":1,\"ac\":2}",
};

static bool same(const fsdp_token *token, json_t *json)
{
    const char *key;
    size_t index;
    json_t *value;

    json_array_foreach (json, index, value)
        if (!same(fsdp_token_item(token, index), value))
            return false;
    json_object_foreach (json, key, value)
        if (!same(fsdp_token_member(token, key), value))
            return false;
    switch (token ? (int)token->type : -1) {
    case FSDP_TOKEN_NULL:
        return json_is_null(json);
    case FSDP_TOKEN_BOOL:
        return json_is_boolean(json) && token->integer == json_is_true(json);
    case FSDP_TOKEN_INTEGER:
        return json_is_integer(json) && token->integer == json_integer_value(json);
    case FSDP_TOKEN_REAL:
        return json_is_real(json) && token->real == json_real_value(json);
    case FSDP_TOKEN_STRING:
        return json_is_string(json) && token->size == json_string_length(json) &&
               memcmp(token->text, json_string_value(json), token->size) == 0;
    case FSDP_TOKEN_ARRAY:
        return json_is_array(json) && token->size == json_array_size(json);
    case FSDP_TOKEN_OBJECT:
        return json_is_object(json) && token->size >= json_object_size(json);
    default:
        return token != NULL; /* repeated, and Jansson has kept the last */
    }
}

/* Whether it is JSON. The copy has no spare byte, so that a sanitizer sees any read beyond it. */
static bool check_agreement(const char *text, size_t size)
{
    char *copy = memcpy(allocate(fsdp_max(size, 1)), text, size);
    json_error_t why;
    json_t *json = json_loadb(copy, size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &why);
    fsdp_tokens tokens;
    fsdp_status st = fsdp_tokens_parse(&tokens, copy, size, NULL);

    if (json ? st != FSDP_OK || !same(tokens.root, json)
             : st != FSDP_ERR_DAMAGED && json_error_code(&why) != json_error_null_byte_in_key)
        ck_abort_msg("status %d for %.*s", st, (int)size, text);
    fsdp_tokens_free(&tokens);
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
    fsdp_tokens tokens;

    ASSERT_FAILS(fsdp_tokens_parse(&tokens, "[1]\0", 4, &err), FSDP_ERR_DAMAGED, "at byte 3");
    fsdp_tokens_free(&tokens);
    memset(deep, '[', sizeof deep);
    ASSERT_FAILS(fsdp_tokens_parse(&tokens, deep, sizeof deep, &err), FSDP_ERR_DAMAGED, "depth");
    fsdp_tokens_free(&tokens);
}
END_TEST

START_TEST(a_repeated_member_has_neither_value)
{
    const char text[] = "{\"a\":1,\"b\":2,\"\\u0061\":3}";
    fsdp_tokens tokens;
    uint64_t value;

    ASSERT_OK(fsdp_tokens_parse(&tokens, text, strlen(text), &err));
    ck_assert(!fsdp_token_size(&value, fsdp_token_member(tokens.root, "a")));
    ck_assert(fsdp_token_size(&value, fsdp_token_member(tokens.root, "b")) && value == 2);
    fsdp_tokens_free(&tokens);
}
END_TEST

START_TEST(what_is_printed_is_what_jansson_prints)
{
    for (int c = 1; c < 128; c++) {
        char text[] = "seventeen letters?ü";
        fsdp_buf ours = {0};
        json_t *json;
        char *theirs;

        text[c % 17] = (char)c;
        text[c % 2 ? 18 : 20] = '\0';
        json = json_pack("[{ss s[]} I f [ii] s]", "k", text, "e", (json_int_t)INT64_MIN, c / 4.0, 0,
                         c, "00000000000001ab");
        theirs = json_dumps(json, JSON_COMPACT);
        fsdp_print_raw(&ours, "[{");
        fsdp_print_string(fsdp_print_key(&ours, "k"), text);
        fsdp_print_dims(fsdp_print_key(&ours, "e"), 0, NULL);
        fsdp_buf_text(&ours, "}");
        fsdp_print_integer(&ours, INT64_MIN);
        fsdp_print_real(&ours, c / 4.0);
        fsdp_print_dims(&ours, 2, DIMS(0, (uint64_t)c));
        fsdp_print_hex64(&ours, 0x1ab);
        fsdp_buf_text(&ours, "]");
        ck_assert_str_eq(fsdp_buf_string(&ours), theirs);
        fsdp_buf_free(&ours);
        json_decref(json);
        free(theirs);
    }
}
END_TEST

const test_entry tests[] = {
    {&every_cut_and_every_changed_byte_is_read_as_jansson_reads_it, COUNT_OF(texts)},
    {&a_nul_and_deep_nesting_are_refused, 1},
    {&a_repeated_member_has_neither_value, 1},
    {&what_is_printed_is_what_jansson_prints, 1},
    {0}};
