/* UTF-8 text. Surrogates are decoded and encoded like other characters, as in Python's pickles. */
#ifndef FSDP_UTIL_UTF8_H
#define FSDP_UTIL_UTF8_H

#include "util/bytes.h"

/* Decodes the first of `size` > 0 bytes' characters, and returns its size; 0 if it is not UTF-8. */
size_t fsdp_utf8_decode(uint32_t *code, const char *text, size_t size);

/* Writes one character, and returns its size, which is 4 at most. */
size_t fsdp_utf8_encode(char *out, uint32_t code);

static inline bool fsdp_is_surrogate(uint32_t code)
{
    return code >= 0xd800 && code < 0xe000;
}

/* Whether it is neither a control character nor a surrogate. */
static inline bool fsdp_is_printable(uint32_t code)
{
    return code >= ' ' && !(code >= 0x7f && code < 0xa0) && !fsdp_is_surrogate(code);
}

#endif
