#include "formats/per_rank/names.h"

#include "formats/formats.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"
#define SEPARATORS "_-.= "

static bool is_letter(char c)
{
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

static bool is_separator(char c)
{
    return c != '\0' && strchr(SEPARATORS, c);
}

/* If the text is the word, perhaps a separator, and a number: how long those are. Else 0. */
static size_t match(uint64_t *number, const char *text, const char *word)
{
    size_t at = strlen(word), digits;

    if (strncasecmp(text, word, at) != 0)
        return 0;
    at += is_separator(text[at]);
    digits = strspn(text + at, DIGITS);
    if (digits == 0)
        return 0;
    *number = strtoull(text + at, NULL, 10);
    return at + digits;
}

static size_t match_field(fsdp_rank_name *out, const char *text)
{
    static const char *const world_words[] = {"world_size", "world-size", "worldsize"};
    size_t size = match(&out->rank, text, "rank"), of = 0;

    if (size == 0)
        size = match(&out->rank, text, "shard");
    out->says_rank |= size > 0;
    if (size > 0 && is_separator(text[size]))
        of = match(&out->world_size, text + size + 1, "of");
    for (size_t i = 0; size == 0 && i < FSDP_COUNT_OF(world_words); i++)
        size = match(&out->world_size, text, world_words[i]);
    return size + (of > 0 ? of + 1 : 0);
}

/* Cuts out `size` characters, and a separator next to them. */
static void cut(char *text, size_t at, size_t size)
{
    bool before = at > 0 && is_separator(text[at - 1]);

    size += before || is_separator(text[at + size]);
    at -= before;
    memmove(text + at, text + at + size, strlen(text + at + size) + 1);
}

static void cut_last_number(fsdp_rank_name *out)
{
    for (size_t end = strlen(out->family); end > 0; end--) {
        size_t begin = end;

        while (begin > 0 && strchr(DIGITS, out->family[begin - 1]))
            begin--;
        if (begin < end) {
            out->has_number = true;
            out->rank = strtoull(out->family + begin, NULL, 10);
            cut(out->family, begin, end - begin);
            return;
        }
    }
}

fsdp_rank_name fsdp_parse_rank_name(const char *name)
{
    fsdp_rank_name out = {0};
    char *text = out.family;

    snprintf(text, sizeof out.family, "%s", name);
    if (fsdp_has_torch_ending(text))
        text[fsdp_ends_with(text, ".tar") ? strlen(text) - strlen(".tar") : strlen(text)] = '\0';
    if (fsdp_has_torch_ending(text))
        *(char *)memrchr(text, '.', strlen(text)) = '\0';
    for (size_t at = 0; at < strlen(text);) {
        size_t size = at == 0 || !is_letter(text[at - 1]) ? match_field(&out, text + at) : 0;

        if (size > 0)
            cut(text, at, size);
        at = size > 0 ? 0 : at + 1;
    }
    out.has_number = out.says_rank;
    if (!out.says_rank)
        cut_last_number(&out);
    if (!out.has_number)
        text[0] = '\0';
    return out;
}

bool fsdp_has_torch_ending(const char *name)
{
    return fsdp_path_ends_in(name, fsdp_torch_format.endings) ||
           fsdp_path_ends_in(name, fsdp_torch_format.other_endings);
}
