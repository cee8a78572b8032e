/* Text for people. The CLI, unlike the library, simply exits when memory runs out. */
#ifndef CLI_TEXT_H
#define CLI_TEXT_H

#include "cli.h"

__attribute__((returns_nonnull)) void *must(void *allocated);

/* These return a string to free(). */
PRINTF_LIKE(1, 2) char *formatted(const char *format, ...);

/* Text from a file, with control characters and broken UTF-8 as \xNN, safe for a terminal. */
char *escaped(const char *text, size_t size);

/* Appends to such a string, which may be NULL. */
PRINTF_LIKE(2, 3) void extend(char **text, const char *format, ...);

/* A line on stdout, and a line on stderr after the program's name. Both are escaped. */
PRINTF_LIKE(1, 2) void say(const char *format, ...);
PRINTF_LIKE(1, 2) void complain(const char *format, ...);

/* By value: use it within the expression that makes it. */
typedef struct {
    char text[64];
} phrase;

phrase show_bytes(uint64_t bytes);                  /* 1.50 GiB */
phrase show_count(uint64_t count);                  /* 1,234 or 1.23 M */
phrase show_some(uint64_t count, const char *noun); /* 1 tensor, 2 tensors */

#endif
