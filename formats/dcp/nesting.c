#include "formats/dcp/nesting.h"

#include <stdio.h>
#include <string.h>

/* A custom planner may rename items and leave their paths as they were. */
static bool spells(const fsdp_py *path, const fsdp_py *name)
{
    fsdp_cursor rest = fsdp_cursor_over(name->text.data, name->text.size + 1);
    size_t length = fsdp_py_length(path);

    for (size_t i = 0; i < length; i++) {
        const fsdp_py *part = fsdp_py_item(path, i);
        const char *text = fsdp_py_string(part), *found;
        size_t size = text ? part->text.size : 0;
        char digits[24];

        if (part->type == FSDP_PY_INT && i > 0) {
            size = (size_t)snprintf(digits, sizeof digits, "%" PRId64, part->integer);
            text = digits;
        }
        found = fsdp_take(&rest, size + 1);
        if (!text || !found || memcmp(found, text, size) != 0 ||
            found[size] != (i + 1 < length ? '.' : '\0'))
            return false;
    }
    return rest.left == 0 && length < FSDP_MAX_DEPTH;
}

size_t fsdp_dcp_depth(const fsdp_py *name, const fsdp_py *path)
{
    return spells(path, name) ? fsdp_py_length(path) : 1;
}

static fsdp_node key_for(const fsdp_py *part)
{
    if (part->type == FSDP_PY_INT)
        return (fsdp_node){.type = FSDP_NODE_INT, .integer = part->integer};
    return (fsdp_node){.type = FSDP_NODE_STRING,
                       .text = {.data = part->text.data, .size = part->text.size}};
}

fsdp_status fsdp_dcp_nest(fsdp_node *root, fsdp_arena *arena, const fsdp_py *name,
                          const fsdp_py *path, fsdp_node *item, fsdp_error *err)
{
    size_t depth = fsdp_dcp_depth(name, path);
    fsdp_node *parent = root;

    for (size_t i = 0; i < depth; i++) {
        fsdp_node key = key_for(depth == 1 ? name : fsdp_py_item(path, i));
        fsdp_node *child = fsdp_dict_get(parent, &key);
        bool is_last = i + 1 == depth;

        if (child && (is_last || !child->marked))
            return fsdp_damaged(err, "the item '%s' has the place of another", name->text.data);
        if (!child) {
            child = is_last ? item : fsdp_node_new(arena, FSDP_NODE_DICT);
            if (!fsdp_node_add(arena, parent, fsdp_node_copy(arena, &key), child))
                return fsdp_fail_memory(err);
            child->marked = !is_last;
        }
        parent = child;
    }
    return FSDP_OK;
}

fsdp_status fsdp_dcp_restore_lists(fsdp_node *node, fsdp_arena *arena, fsdp_error *err)
{
    fsdp_node list = {.type = FSDP_NODE_LIST};
    fsdp_status st = FSDP_OK;

    for (size_t i = 0; st == FSDP_OK && i < node->items.count; i++) {
        fsdp_node *next =
            fsdp_dict_get(node, &(fsdp_node){.type = FSDP_NODE_INT, .integer = (int64_t)i});

        if (node->items.values[i]->marked)
            st = fsdp_dcp_restore_lists(node->items.values[i], arena, err);
        if (st == FSDP_OK && next && !fsdp_node_add(arena, &list, NULL, next))
            st = fsdp_fail_memory(err);
    }
    /* A list of plain values would be one leaf, with another name than its items have. */
    if (st == FSDP_OK && list.items.count == node->items.count && !fsdp_node_is_leaf(&list))
        *node = list;
    return st;
}
