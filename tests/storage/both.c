#include "both.h"

#include <unistd.h>

/* These programs divert no system calls, so it does not matter whose they are. */
void act_as(int actor)
{
}

int choose_driver(int run)
{
    if (run % DRIVERS) {
        rmdir(scratch_directory.text);
        scratch_directory = (test_path){BUCKET};
    }
    return run / DRIVERS;
}

size_t count_stored(const char *directory)
{
    fsdp_file_type type = fsdp_storage_info(directory).type;
    size_t count = type == FSDP_REGULAR;
    fsdp_buf names = {0};

    if (type == FSDP_DIRECTORY)
        ASSERT_OK(fsdp_storage_list(&names, directory, &err));
    for (const char *name = NULL; (name = fsdp_next_name(&names, name));)
        count += count_stored(fsdp_path_in(directory, "%s", name).text);
    fsdp_buf_free(&names);
    return count;
}

static void put(const char *path, const fsdp_buf *contents)
{
    ASSERT_OK(fsdp_storage_make_directories(&(size_t){0}, fsdp_path_above(path).text, &err));
    ASSERT_OK(fsdp_storage_write(path, contents, &err));
}

void copy_stored(const char *from, const char *to)
{
    fsdp_buf contents = {0};

    if (fsdp_storage_info(from).type == FSDP_DIRECTORY) {
        ASSERT_OK(fsdp_storage_list(&contents, from, &err));
        for (const char *name = NULL; (name = fsdp_next_name(&contents, name));)
            copy_stored(fsdp_path_in(from, "%s", name).text, fsdp_path_in(to, "%s", name).text);
    } else {
        ASSERT_OK(fsdp_storage_read(&contents, from, FSDP_GIB, &err));
        put(to, &contents);
    }
    fsdp_buf_free(&contents);
}

void write_stored(const char *path, const char *text)
{
    put(path, &(fsdp_buf){(char *)text, strlen(text)});
}

test_path find_stored(const char *directory, const char *part)
{
    test_path found = {""};
    fsdp_buf names = {0};

    ASSERT_OK(fsdp_storage_list(&names, directory, &err));
    for (const char *name = NULL; (name = fsdp_next_name(&names, name));)
        if (!found.text[0] && strstr(name, part))
            snprintf(found.text, sizeof found.text, "%.300s/%.200s", directory, name);
    fsdp_buf_free(&names);
    ck_assert_msg(found.text[0], "%s has no %s", directory, part);
    return found;
}

void expect_job(const job *j, const char *path, version v, bool overwrite, fsdp_status expected)
{
    outcome o = run_job(j, path, v, overwrite, false);

    for (size_t i = 0; i < o.ranks; i++)
        ck_assert_msg(o.of[i].status == expected, "%s: status %d: %s", j->name, o.of[i].status,
                      o.of[i].message);
}
