#include "table.h"

#include "text.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A longer name does not push the other rows' columns off the screen. */
#define MAX_ALIGNED_WIDTH 72

void add_heading(table *t, const char *heading)
{
    size_t column = 0;

    while (t->headings[column])
        column++;
    t->headings[column] = heading;
}

void add_row(table *t, char *name)
{
    if (t->row_count == t->capacity) {
        t->capacity = 2 * t->capacity + 16;
        t->rows = must(realloc(t->rows, t->capacity * sizeof *t->rows));
    }
    t->rows[t->row_count++] = (row){.cells = {name}, .count = 1};
}

void add_cell(table *t, char *text)
{
    row *last = &t->rows[t->row_count - 1];

    last->cells[last->count++] = text;
}

static size_t width_of(const char *text)
{
    size_t width = 0;

    for (; *text; text++)
        width += (*text & 0xc0) != 0x80;
    return width;
}

static void print_cells(const table *t, const size_t *widths, const char *const *cells,
                        size_t count)
{
    size_t owed = 0; /* spaces are printed only when something follows them */

    for (size_t i = 0; i < count && t->headings[i]; i++) {
        size_t width = width_of(cells[i]), padding = widths[i] > width ? widths[i] - width : 0;
        bool right = t->headings[i][0] == '>';

        owed += right ? padding : 0;
        if (width > 0) {
            printf("%*s%s", (int)owed, "", cells[i]);
            owed = 0;
        }
        owed += (right ? 0 : padding) + 2;
    }
}

static void print_rows(const table *t)
{
    bool bold = isatty(STDOUT_FILENO) && !getenv("NO_COLOR");
    const char *titles[MAX_COLUMNS];
    size_t widths[MAX_COLUMNS] = {0}, columns = 0;

    for (; columns < MAX_COLUMNS && t->headings[columns]; columns++) {
        titles[columns] = t->headings[columns] + (t->headings[columns][0] == '>');
        widths[columns] = strlen(titles[columns]);
    }
    for (const row *r = t->rows; r < t->rows + t->row_count; r++) {
        for (size_t i = 0; i < r->count; i++) {
            size_t width = width_of(r->cells[i]);

            if (width > widths[i] && width <= MAX_ALIGNED_WIDTH)
                widths[i] = width;
        }
    }
    fputs(bold ? "\n\033[1m" : "\n", stdout);
    print_cells(t, widths, titles, columns);
    puts(bold ? "\033[0m" : "");
    for (const row *r = t->rows; r < t->rows + t->row_count; r++) {
        print_cells(t, widths, (const char *const *)r->cells, r->count);
        putchar('\n');
    }
}

void print_table(table *t)
{
    if (t->folds)
        fold_table(t);
    if (t->row_count > 0)
        print_rows(t);
    for (size_t i = 0; i < t->row_count; i++)
        for (size_t k = 0; k < t->rows[i].count; k++)
            free(t->rows[i].cells[k]);
    free(t->rows);
}
