#include "bundle.h"

#include "exercise.h"
#include "util/crc.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEPARATOR "\n>>> "
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyz0123456789_-./@"
#define FLAT_LAYOUT "layout.json"
#define MAX_FILES 16

static char scratch[PATH_MAX];
static fsdp_buf directory;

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
        fsdp_path_join(&directory, scratch, "in");
    }
    remove_scratch();
    require(mkdir(scratch, 0700) == 0 && mkdir(directory.data, 0700) == 0, directory.data);
}

/* A name can fail, by being a directory's or a link's: the file is then simply absent. */
void put_file(const char *name, const fsdp_buf *contents)
{
    fsdp_buf path = {0}, parent = {0};
    FILE *file;

    fsdp_path_join(&path, directory.data, name);
    if (strchr(name, '/'))
        mkdir(fsdp_path_parent(&parent, path.data), 0700);
    file = fopen(path.data, "wbx");
    if (file) {
        require(contents->size == 0 || fwrite(contents->data, contents->size, 1, file) == 1, name);
        require(fclose(file) == 0, name);
    }
    fsdp_buf_free(&path);
    fsdp_buf_free(&parent);
}

void link_case(const char *name)
{
    fsdp_buf from = {0}, names = {0}, source = {0}, link = {0};
    struct stat info;

    fsdp_os_list(&names, fsdp_path_join(&from, TEST_DATA, name), NULL);
    for (const char *file = NULL; (file = fsdp_next_name(&names, file));)
        if (stat(fsdp_path_join(&source, from.data, file), &info) == 0 && S_ISREG(info.st_mode) &&
            access(fsdp_path_join(&link, directory.data, file), F_OK) != 0)
            require(symlink(source.data, link.data) == 0, link.data);
    fsdp_buf_free(&from);
    fsdp_buf_free(&names);
    fsdp_buf_free(&source);
    fsdp_buf_free(&link);
}

void run_directory(size_t variant)
{
    exercise(directory.data, NULL, scratch, variant);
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
    fsdp_buf name = {0}, contents = {0}, path = {0}, layout = {0}, linked = {0};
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
            fsdp_path_join(&layout, directory.data, name.data);
        else if (count++ == 0)
            fsdp_path_join(&path, directory.data, name.data);
    }
    if (linked.size > 0)
        link_case(fsdp_buf_string(&linked));
    exercise(count == 1 && linked.size == 0 ? path.data : directory.data, layout.data, scratch,
             fsdp_crc64(0, data, size));
    fsdp_buf_free(&name);
    fsdp_buf_free(&contents);
    fsdp_buf_free(&path);
    fsdp_buf_free(&layout);
    fsdp_buf_free(&linked);
}
