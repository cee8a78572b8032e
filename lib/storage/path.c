#include "storage/path.h"

#include <stdio.h>
#include <string.h>

static fsdp_path start_of(const char *text, size_t size)
{
    fsdp_path path;

    size = fsdp_min(size, PATH_MAX);
    memcpy(path.text, text, size);
    path.text[size] = '\0';
    return path;
}

static size_t without_slashes(const char *path, size_t size)
{
    while (size > 1 && path[size - 1] == '/')
        size--;
    return size;
}

fsdp_path fsdp_path_of(const char *text)
{
    return start_of(text, strlen(text));
}

fsdp_path fsdp_path_in(const char *directory, const char *format, ...)
{
    fsdp_path path = fsdp_path_of(directory);
    size_t size = strlen(path.text);
    va_list args;

    if (size < PATH_MAX && !fsdp_ends_with(directory, "/"))
        path.text[size++] = '/';
    va_start(args, format);
    vsnprintf(path.text + size, sizeof path.text - size, format, args);
    va_end(args);
    return path;
}

fsdp_path fsdp_path_trimmed(const char *path)
{
    return start_of(path, without_slashes(path, strlen(path)));
}

fsdp_path fsdp_path_above(const char *path)
{
    const char *slash = memrchr(path, '/', without_slashes(path, strlen(path)));
    const char *url = strstr(path, "://");

    if (url && (!slash || slash < url + strlen("://")))
        return fsdp_path_of(path);
    return slash ? start_of(path, without_slashes(path, (size_t)(slash - path) + 1))
                 : fsdp_path_of(".");
}

bool fsdp_path_ascend(fsdp_path *path)
{
    fsdp_path below = *path;

    *path = fsdp_path_above(below.text);
    return strcmp(path->text, below.text) != 0;
}

const char *fsdp_path_base(const char *path)
{
    const char *slash = strrchr(path, '/');

    return slash ? slash + 1 : path;
}

bool fsdp_path_stays_inside(const char *path, size_t size)
{
    return size > 0 && strlen(path) == size && path[0] != '/' && strcmp(path, "..") != 0 &&
           strncmp(path, "../", 3) != 0 && !strstr(path, "/../") && !fsdp_ends_with(path, "/..");
}

bool fsdp_path_ends_in(const char *path, const char *const *endings)
{
    while (endings && *endings && !fsdp_ends_with(path, *endings))
        endings++;
    return endings && *endings;
}
