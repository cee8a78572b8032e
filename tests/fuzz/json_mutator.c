/* Most edits of single bytes only make JSON invalid, and get no further. These swap whole values.
 */
#include "util/bytes.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

typedef struct {
    size_t begin, end;
} span;

static size_t draw(unsigned *seed, size_t below)
{
    return (size_t)rand_r(seed) % below;
}

/* The first value from a random place on. Strings are not told apart, which does no harm. */
static span pick_value(const char *text, size_t size, unsigned *seed)
{
    span value = {.begin = 1 + draw(seed, size - 1)};
    int depth = 0;

    while (value.begin < size && !strchr(":,[", text[value.begin - 1]))
        value.begin++;
    for (value.end = value.begin; value.end < size; value.end++) {
        char c = text[value.end];

        depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        if (depth < 0 || (depth == 0 && c == ','))
            break;
    }
    return value;
}

static void put_substitute(fsdp_buf *out, const char *text, size_t size, span old, unsigned *seed)
{
    static const char *const others[] = {"0", "1", "-1", "1.5", "[]", "{}", "\"\"", "null"};
    span other = pick_value(text, size, seed);
    uint64_t number = 0;

    switch (draw(seed, 5)) {
    case 0:
        fsdp_buf_text(out, others[draw(seed, FSDP_COUNT_OF(others))]);
        break;
    case 1:
        fsdp_buf_printf(out, "%" PRIu64, (UINT64_C(1) << draw(seed, 64)) - draw(seed, 2));
        break;
    case 2:
        for (size_t i = old.begin; i < old.end && isdigit((unsigned char)text[i]); i++)
            number = number * 10 + (uint64_t)(text[i] - '0');
        fsdp_buf_printf(out, "%" PRIu64, number + draw(seed, 5) - fsdp_min(number, 2));
        break;
    case 3:
        fsdp_buf_add(out, text + old.begin, old.end - old.begin);
        fsdp_buf_text(out, ",");
        fsdp_buf_add(out, text + old.begin, old.end - old.begin);
        break;
    default:
        fsdp_buf_add(out, text + other.begin, other.end - other.begin);
    }
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    const char *text = (const char *)data;
    fsdp_buf out = {0};
    span old;

    if (size < 2 || draw(&seed, 4) == 0)
        return LLVMFuzzerMutate(data, size, max_size);
    old = pick_value(text, size, &seed);
    fsdp_buf_add(&out, text, old.begin);
    if (old.end < size && text[old.end] == ',' && draw(&seed, 8) == 0)
        old.end++;
    else
        put_substitute(&out, text, size, old, &seed);
    fsdp_buf_add(&out, text + old.end, size - old.end);
    if (!out.failed && out.size > 0 && out.size <= max_size) {
        size = out.size;
        memcpy(data, out.data, size);
    }
    fsdp_buf_free(&out);
    return size;
}
