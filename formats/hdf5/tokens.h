/* JSON text as one array of tokens that point into it.
 *
 * A manifest can have millions of values, and Jansson's tree of them costs ten times the time and
 * twice the memory of the catalog that is read from it. So this follows the structure itself, and
 * takes plain strings and integers as they stand. Every other scalar goes to Jansson. */
#ifndef FSDP_FORMATS_HDF5_TOKENS_H
#define FSDP_FORMATS_HDF5_TOKENS_H

#include "tree/node.h"

typedef enum {
    FSDP_TOKEN_NULL,
    FSDP_TOKEN_BOOL,
    FSDP_TOKEN_INTEGER,
    FSDP_TOKEN_REAL,
    FSDP_TOKEN_STRING,
    FSDP_TOKEN_ARRAY,
    FSDP_TOKEN_OBJECT,
    FSDP_TOKEN_REPEATED /* stands for a member that its object has twice */
} fsdp_token_type;

/* A container is followed by its contents: an array's items, or an object's keys and values. */
typedef struct fsdp_token {
    fsdp_token_type type;
    uint32_t size; /* a string's bytes, an array's items or an object's members */
    union {
        int64_t integer; /* bools too */
        double real;
        const char *text; /* UTF-8, which may have NULs and does not end with one */
        size_t inner;     /* how many tokens a container has inside */
    };
} fsdp_token;

typedef struct fsdp_tokens {
    const fsdp_token *root;
    fsdp_buf list;
    fsdp_arena decoded; /* strings that differ from their text */
} fsdp_tokens;

/* Bad JSON is FSDP_ERR_DAMAGED. `text` must outlive the tokens. Free them after a failure too. */
fsdp_status fsdp_tokens_parse(fsdp_tokens *out, const char *text, size_t size, fsdp_error *err);
void fsdp_tokens_free(fsdp_tokens *tokens);

/* What follows a value and its contents. */
static inline const fsdp_token *fsdp_token_next(const fsdp_token *token)
{
    bool has_contents = token->type == FSDP_TOKEN_ARRAY || token->type == FSDP_TOKEN_OBJECT;

    return token + 1 + (has_contents ? token->inner : 0);
}

/* The rest take NULL, or a token of another type, and then give NULL, 0 or false. */

static inline bool fsdp_token_is(const fsdp_token *token, fsdp_token_type type)
{
    return token && token->type == type;
}

static inline size_t fsdp_token_count(const fsdp_token *array)
{
    return fsdp_token_is(array, FSDP_TOKEN_ARRAY) ? array->size : 0;
}

/* Both search from the front, so step through a long array with fsdp_token_next(). */
const fsdp_token *fsdp_token_item(const fsdp_token *array, size_t index);
const fsdp_token *fsdp_token_member(const fsdp_token *object, const char *key);

bool fsdp_token_says(const fsdp_token *string, const char *word);

/* Sets `out` to the string, and returns that as a C string. */
const char *fsdp_token_string(fsdp_buf *out, const fsdp_token *string);

/* An integer from 0 up; an array of at most FSDP_MAX_DIMS of those; 16 lowercase hex digits. */
bool fsdp_token_size(uint64_t *out, const fsdp_token *token);
bool fsdp_token_dims(uint64_t *out, size_t *ndim, const fsdp_token *array);
bool fsdp_token_hex64(uint64_t *out, const fsdp_token *string);

/* Appends the bytes that a string of lowercase hex digits stands for. */
bool fsdp_token_hex(fsdp_buf *out, const fsdp_token *string);

#endif
