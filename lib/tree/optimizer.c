#include "tree/optimizer.h"

#include <ctype.h>
#include <string.h>

#define USUAL_PREFIX "model."

bool fsdp_node_is_optimizer(const fsdp_node *node)
{
    const fsdp_node *groups = fsdp_dict_find(node, "param_groups");

    return groups && fsdp_node_is_container(groups);
}

/* Whether the name has one of these, with no letter next to it. */
static bool has_word(const char *name, const char *const *words)
{
    for (; *words; words++)
        for (const char *at = name; (at = strcasestr(at, *words)); at++)
            if ((at == name || !isalpha((unsigned char)at[-1])) &&
                !isalpha((unsigned char)at[strlen(*words)]))
                return true;
    return false;
}

/* Names decide, since DCP flattens the dicts and other trainers have their own. A mere value, such
 * as "args.optimizer", is a setting; but plain SGD has nothing but its groups. */
static bool is_optimizer_state(const fsdp_entry *entry)
{
    static const char *const groups[] = {"param_groups", NULL};
    static const char *const states[] = {"optim",     "optims",     "optimizer", "optimizers",
                                         "optimiser", "optimisers", "exp_avg",   "momentum_buffer",
                                         "opt_state", "adam",       "adamw",     NULL};
    const fsdp_tensor *tensor = fsdp_entry_tensor(entry);
    const char *name = entry->leaf.name;

    if (tensor)
        return tensor->role == FSDP_ROLE_OPTIMIZER || has_word(name, states) ||
               strncmp(name, "opt.", strlen("opt.")) == 0;
    return has_word(name, groups) ||
           (entry->node->type == FSDP_NODE_OBJECT && !strchr(name, '.') && has_word(name, states));
}

bool fsdp_catalog_has_optimizer(const fsdp_catalog *catalog)
{
    for (size_t i = 0; i < catalog->entry_count; i++)
        if (is_optimizer_state(&catalog->entries[i]))
            return true;
    return false;
}

/* The name of some parameter, or NULL if the optimizer only numbers them. */
static const fsdp_node *some_parameter(const fsdp_node *optimizer)
{
    const fsdp_node *group = fsdp_node_child(fsdp_dict_find(optimizer, "param_groups"), 0);
    const fsdp_node *places[] = {fsdp_node_child(fsdp_dict_find(group, "params"), 0),
                                 fsdp_node_child(fsdp_dict_find(group, "param_names"), 0),
                                 fsdp_node_key(fsdp_dict_find(optimizer, "state"), 0)};

    for (size_t i = 0; i < FSDP_COUNT_OF(places); i++)
        if (fsdp_node_type_of(places[i]) == FSDP_NODE_STRING)
            return places[i];
    return NULL;
}

static bool names_parameter(const fsdp_leaf *leaf, const fsdp_node *parameter)
{
    size_t at = leaf->name_size - parameter->text.size;

    return leaf->node->type == FSDP_NODE_TENSOR && leaf->name_size >= parameter->text.size &&
           memcmp(leaf->name + at, parameter->text.data, parameter->text.size) == 0 &&
           (at == 0 || leaf->name[at - 1] == '.');
}

/* The shortest prefix under which that parameter is a tensor; but "model." beats an "ema.". */
size_t fsdp_find_model(const char **prefix, const fsdp_catalog *catalog, const fsdp_node *optimizer)
{
    const fsdp_node *parameter = some_parameter(optimizer);
    size_t best = SIZE_MAX;

    *prefix = "";
    for (size_t i = 0; parameter && i < catalog->entry_count; i++) {
        const fsdp_leaf *leaf = &catalog->entries[i].leaf;
        size_t size = leaf->name_size - parameter->text.size;

        if (!names_parameter(leaf, parameter))
            continue;
        if (size == strlen(USUAL_PREFIX) && memcmp(leaf->name, USUAL_PREFIX, size) == 0) {
            *prefix = leaf->name;
            return size;
        }
        if (size < best) {
            *prefix = leaf->name;
            best = size;
        }
    }
    return best == SIZE_MAX ? 0 : best;
}
