#include "bundle.h"

#include "exercise.h"
#include "util/crc.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SEPARATOR "\n>>> "
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyz0123456789_-./@"
#define FLAT_LAYOUT "layout.json"
#define MAX_FILES 16

static char scratch[PATH_MAX];
static fsdp_path directory;

static int remove_one(const char *path, const struct stat *info, int type, struct FTW *walk)
{
    return remove(path);
}

static void remove_scratch(void)
{
    nftw(scratch, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

void begin_directory(void)
{
    if (!scratch[0]) {
        snprintf(scratch, sizeof scratch, "%s/fsdp-fuzz-XXXXXX",
                 getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
        require(mkdtemp(scratch) && atexit(remove_scratch) == 0, "cannot make a scratch directory");
        directory = fsdp_path_in(scratch, "in");
    }
    remove_scratch();
    require(mkdir(scratch, 0700) == 0 && mkdir(directory.text, 0700) == 0, directory.text);
}

/* A name can fail, by being a directory's or a link's: the file is then simply absent. */
void put_file(const char *name, const fsdp_buf *contents)
{
    fsdp_path path = fsdp_path_in(directory.text, "%s", name);
    FILE *file;

    if (strchr(name, '/'))
        mkdir(fsdp_path_above(path.text).text, 0700);
    file = fopen(path.text, "wbx");
    if (file) {
        require(contents->size == 0 || fwrite(contents->data, contents->size, 1, file) == 1, name);
        require(fclose(file) == 0, name);
    }
}

void link_case(const char *name)
{
    fsdp_path from = fsdp_path_in(TEST_DATA, "%s", name);
    fsdp_buf names = {0};
    struct stat info;

    fsdp_storage_list(&names, from.text, NULL);
    for (const char *file = NULL; (file = fsdp_next_name(&names, file));) {
        fsdp_path source = fsdp_path_in(from.text, "%s", file);
        fsdp_path link = fsdp_path_in(directory.text, "%s", file);

        if (stat(source.text, &info) == 0 && S_ISREG(info.st_mode) && access(link.text, F_OK) != 0)
            require(symlink(source.text, link.text) == 0, link.text);
    }
    fsdp_buf_free(&names);
}

void run_directory(size_t variant)
{
    exercise(directory.text, NULL, scratch, variant);
}

/* Takes the bytes up to `mark`, or all that are left, and steps over the mark. */
static void take_until(fsdp_buf *out, fsdp_cursor *in, const char *mark)
{
    const char *end = memmem(in->at, in->left, mark, strlen(mark));
    size_t size = end ? (size_t)(end - in->at) : in->left;

    out->size = 0;
    fsdp_buf_add(out, fsdp_take(in, size + (end ? strlen(mark) : 0)), size);
}

static bool is_harmless(fsdp_buf *name)
{
    return name->size < NAME_MAX && strspn(fsdp_buf_string(name), NAME_LETTERS) == name->size &&
           fsdp_path_stays_inside(name->data, name->size);
}

void run_bundle(const uint8_t *data, size_t size, finish_fn finish)
{
    fsdp_buf name = {0}, contents = {0}, linked = {0};
    fsdp_path path = {""}, layout = {""};
    fsdp_cursor in = fsdp_cursor_over(data, size);
    size_t count = 0;

    begin_directory();
    take_until(&contents, &in, SEPARATOR);
    while (in.left > 0 && count < MAX_FILES) {
        take_until(&name, &in, "\n");
        take_until(&contents, &in, SEPARATOR);
        if (!is_harmless(&name))
            continue;
        if (name.data[0] == '@') {
            linked.size = 0;
            fsdp_buf_text(&linked, name.data + 1);
            continue;
        }
        finish(&contents, name.data);
        put_file(name.data, &contents);
        if (strcmp(name.data, FLAT_LAYOUT) == 0)
            layout = fsdp_path_in(directory.text, "%s", name.data);
        else if (count++ == 0)
            path = fsdp_path_in(directory.text, "%s", name.data);
    }
    if (linked.size > 0)
        link_case(fsdp_buf_string(&linked));
    exercise(count == 1 && linked.size == 0 ? path.text : directory.text,
             *layout.text ? layout.text : NULL, scratch, fsdp_crc64(0, data, size));
    fsdp_buf_free(&name);
    fsdp_buf_free(&contents);
    fsdp_buf_free(&linked);
}
