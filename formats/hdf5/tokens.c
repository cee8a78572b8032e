#include "formats/hdf5/tokens.h"

#include "tree/json.h"

#include <string.h>

#define MAX_NESTING 2048 /* as in Jansson */
#define MAX_PLAIN_DIGITS 18

typedef struct {
    fsdp_tokens *out;
    const char *start, *at, *end;
    int depth;
} parser;

static fsdp_status bad_json(const parser *p, const char *why, fsdp_error *err)
{
    return fsdp_damaged(err, "bad JSON at byte %zu: %s", (size_t)(p->at - p->start), why);
}

/* The next character that is not white space, or NUL at the end. */
static char peek(parser *p)
{
    while (p->at < p->end && (*p->at == ' ' || *p->at == '\n' || *p->at == '\t' || *p->at == '\r'))
        p->at++;
    return (char)(p->at < p->end ? *p->at : '\0');
}

static bool take(parser *p, char wanted)
{
    bool found = peek(p) == wanted;

    p->at += found;
    return found;
}

static fsdp_status add(parser *p, fsdp_token token, fsdp_error *err)
{
    fsdp_token *room = fsdp_buf_extend(&p->out->list, sizeof token);

    if (!room)
        return fsdp_fail_memory(err);
    *room = token;
    return FSDP_OK;
}

static fsdp_token token_for(const json_t *scalar, fsdp_arena *arena)
{
    size_t size = json_string_length(scalar);

    if (json_is_string(scalar))
        return (fsdp_token){FSDP_TOKEN_STRING, (uint32_t)size,
                            .text = fsdp_arena_copy(arena, json_string_value(scalar), size)};
    if (json_is_real(scalar))
        return (fsdp_token){FSDP_TOKEN_REAL, .real = json_real_value(scalar)};
    if (json_is_integer(scalar))
        return (fsdp_token){FSDP_TOKEN_INTEGER, .integer = json_integer_value(scalar)};
    return (fsdp_token){json_is_null(scalar) ? FSDP_TOKEN_NULL : FSDP_TOKEN_BOOL,
                        .integer = json_is_true(scalar)};
}

/* Has Jansson read the scalar that reaches up to `end`. */
static fsdp_status delegate(parser *p, const char *end, fsdp_error *err)
{
    json_error_t why;
    json_t *scalar =
        json_loadb(p->at, (size_t)(end - p->at), JSON_DECODE_ANY | JSON_ALLOW_NUL, &why);
    fsdp_token token;

    if (!scalar)
        return json_error_code(&why) == json_error_out_of_memory ? fsdp_fail_memory(err)
                                                                 : bad_json(p, why.text, err);
    token = token_for(scalar, &p->out->decoded);
    json_decref(scalar);
    p->at = end;
    if (token.type == FSDP_TOKEN_STRING && !token.text)
        return fsdp_fail_memory(err);
    return add(p, token, err);
}

static fsdp_status parse_string(parser *p, fsdp_error *err)
{
    const char *text = p->at + 1;
    size_t left = (size_t)(p->end - text), size = fsdp_json_plain_size(text, left);

    if (size < left && text[size] == '"') {
        p->at = text + size + 1;
        return add(p, (fsdp_token){FSDP_TOKEN_STRING, (uint32_t)size, .text = text}, err);
    }
    while (size < left && text[size] != '"')
        size += text[size] == '\\' ? 2 : 1;
    return delegate(p, text + fsdp_min(size + 1, left), err);
}

static bool is_in_word(char c)
{
    return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || c == 'E' || c == '-' || c == '+' ||
           c == '.';
}

/* A number, null, true or false. */
static fsdp_status parse_word(parser *p, fsdp_error *err)
{
    const char *end = p->at;
    bool is_plain = true;
    int64_t value = 0;

    for (; end < p->end && is_in_word(*end); end++) {
        is_plain = is_plain && *end >= '0' && *end <= '9' && end - p->at < MAX_PLAIN_DIGITS &&
                   (end == p->at || value > 0);
        if (is_plain)
            value = value * 10 + (*end - '0');
    }
    if (end == p->at)
        return bad_json(p, "a value is missing", err);
    if (!is_plain)
        return delegate(p, end, err);
    p->at = end;
    return add(p, (fsdp_token){FSDP_TOKEN_INTEGER, .integer = value}, err);
}

static fsdp_status parse_key(parser *p, fsdp_error *err)
{
    fsdp_status st = peek(p) == '"' ? parse_string(p, err) : bad_json(p, "a key is missing", err);

    return st != FSDP_OK || take(p, ':') ? st : bad_json(p, "a colon is missing", err);
}

static fsdp_status parse_value(parser *p, fsdp_error *err);

static fsdp_status parse_container(parser *p, fsdp_token_type type, char closer, fsdp_error *err)
{
    fsdp_buf *list = &p->out->list;
    size_t place = list->size / sizeof(fsdp_token);
    fsdp_token container = {.type = type};
    fsdp_status st = ++p->depth > MAX_NESTING
                         ? bad_json(p, "it is over the maximum parsing depth", err)
                         : add(p, container, err);

    for (; st == FSDP_OK && !take(p, closer); container.size++) {
        if (container.size > 0 && !take(p, ','))
            return bad_json(p, "a comma or a closing bracket is missing", err);
        if (type == FSDP_TOKEN_OBJECT)
            st = parse_key(p, err);
        if (st == FSDP_OK)
            st = parse_value(p, err);
    }
    if (st != FSDP_OK)
        return st;
    p->depth--;
    container.inner = list->size / sizeof container - place - 1;
    ((fsdp_token *)list->data)[place] = container;
    return FSDP_OK;
}

static fsdp_status parse_value(parser *p, fsdp_error *err)
{
    if (take(p, '['))
        return parse_container(p, FSDP_TOKEN_ARRAY, ']', err);
    if (take(p, '{'))
        return parse_container(p, FSDP_TOKEN_OBJECT, '}', err);
    return peek(p) == '"' ? parse_string(p, err) : parse_word(p, err);
}

fsdp_status fsdp_tokens_parse(fsdp_tokens *out, const char *text, size_t size, fsdp_error *err)
{
    parser p = {out, text, text, text + size, 0};
    fsdp_status st;

    *out = (fsdp_tokens){0};
    st = size > UINT32_MAX ? bad_json(&p, "it is over 4 GiB", err) : parse_value(&p, err);
    if (st == FSDP_OK && (peek(&p) != '\0' || p.at < p.end))
        st = bad_json(&p, "there is more after the end", err);
    if (st == FSDP_OK)
        out->root = (const fsdp_token *)out->list.data;
    return st;
}

void fsdp_tokens_free(fsdp_tokens *tokens)
{
    fsdp_buf_free(&tokens->list);
    fsdp_arena_free(&tokens->decoded);
    tokens->root = NULL;
}

const fsdp_token *fsdp_token_item(const fsdp_token *array, size_t index)
{
    const fsdp_token *item = index < fsdp_token_count(array) ? array + 1 : NULL;

    for (; item && index > 0; index--)
        item = fsdp_token_next(item);
    return item;
}

const fsdp_token *fsdp_token_member(const fsdp_token *object, const char *key)
{
    static const fsdp_token repeated = {.type = FSDP_TOKEN_REPEATED};
    const fsdp_token *found = NULL;
    size_t size = strlen(key);

    if (!fsdp_token_is(object, FSDP_TOKEN_OBJECT))
        return NULL;
    for (const fsdp_token *at = object + 1; at < fsdp_token_next(object);
         at = fsdp_token_next(at + 1))
        if (at->size == size && memcmp(at->text, key, size) == 0)
            found = found ? &repeated : at + 1;
    return found;
}

bool fsdp_token_says(const fsdp_token *string, const char *word)
{
    return fsdp_token_is(string, FSDP_TOKEN_STRING) && string->size == strlen(word) &&
           memcmp(string->text, word, string->size) == 0;
}

const char *fsdp_token_string(fsdp_buf *out, const fsdp_token *string)
{
    if (!fsdp_token_is(string, FSDP_TOKEN_STRING))
        return NULL;
    out->size = 0;
    fsdp_buf_add(out, string->text, string->size);
    return fsdp_buf_string(out);
}

bool fsdp_token_size(uint64_t *out, const fsdp_token *token)
{
    bool is_size = fsdp_token_is(token, FSDP_TOKEN_INTEGER) && token->integer >= 0;

    *out = is_size ? (uint64_t)token->integer : 0;
    return is_size;
}

bool fsdp_token_dims(uint64_t *out, size_t *ndim, const fsdp_token *array)
{
    *ndim = fsdp_token_count(array);
    if (!fsdp_token_is(array, FSDP_TOKEN_ARRAY) || *ndim > FSDP_MAX_DIMS)
        return false;
    for (size_t d = 0; d < *ndim; d++)
        if (!fsdp_token_size(&out[d], array + 1 + d))
            return false;
    return true;
}

/* `count` is 16 at most. */
static bool read_hex(uint64_t *out, const char *digits, size_t count)
{
    *out = 0;
    for (const char *at = digits; at < digits + count; at++) {
        if ((*at < '0' || *at > '9') && (*at < 'a' || *at > 'f'))
            return false;
        *out = *out << 4 | (uint64_t)(*at <= '9' ? *at - '0' : *at - 'a' + 10);
    }
    return true;
}

bool fsdp_token_hex64(uint64_t *out, const fsdp_token *string)
{
    return fsdp_token_is(string, FSDP_TOKEN_STRING) && string->size == 16 &&
           read_hex(out, string->text, 16);
}

bool fsdp_token_hex(fsdp_buf *out, const fsdp_token *string)
{
    uint64_t byte;

    if (!fsdp_token_is(string, FSDP_TOKEN_STRING) || string->size % 2 != 0)
        return false;
    for (size_t i = 0; i < string->size; i += 2) {
        if (!read_hex(&byte, string->text + i, 2))
            return false;
        fsdp_buf_uint(out, byte, 1);
    }
    return true;
}
