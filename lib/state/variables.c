#include "state/variables.h"

#include "state/state.h"

#include <string.h>

static fsdp_node *bind(fsdp_state *state, fsdp_node *node, void *variable)
{
    if (node && !variable) {
        fsdp_error_set(&state->failure, FSDP_ERR_ARGUMENT, "a variable's address is NULL");
        return NULL;
    }
    if (node) {
        node->bound = true;
        node->variable = variable;
        fsdp_value_refresh(node);
    }
    return node;
}

fsdp_node *fsdp_make_int_variable(fsdp_state *state, int64_t *variable)
{
    return bind(state, fsdp_make_int(state, 0), variable);
}

fsdp_node *fsdp_make_float_variable(fsdp_state *state, double *variable)
{
    return bind(state, fsdp_make_float(state, 0), variable);
}

void fsdp_value_refresh(fsdp_node *leaf)
{
    if (leaf->bound)
        memcpy(&leaf->integer, leaf->variable, sizeof leaf->integer);
    for (size_t i = 0; i < fsdp_node_count(leaf); i++)
        fsdp_value_refresh(leaf->items.values[i]);
}

static bool has_variables(const fsdp_node *leaf)
{
    for (size_t i = 0; i < fsdp_node_count(leaf); i++)
        if (has_variables(leaf->items.values[i]))
            return true;
    return leaf->bound;
}

bool fsdp_value_fits(const fsdp_node *leaf, const fsdp_node *value)
{
    if (leaf->fixed)
        return fsdp_node_equal(leaf, value);
    /* Python writes a float that happens to be whole, such as weight_decay=0, as an int. */
    if (leaf->bound)
        return !value->big && (value->type == leaf->type || value->type == FSDP_NODE_INT);
    if (!has_variables(leaf))
        return true;
    if (!fsdp_node_is_sequence(value) || value->items.count != leaf->items.count)
        return false;
    for (size_t i = 0; i < leaf->items.count; i++)
        if (!fsdp_value_fits(leaf->items.values[i], value->items.values[i]))
            return false;
    return true;
}

void fsdp_value_assign(fsdp_node *leaf, const fsdp_node *value)
{
    if (leaf->bound) {
        if (leaf->type == value->type)
            leaf->integer = value->integer;
        else
            leaf->real = (double)value->integer;
        memcpy(leaf->variable, &leaf->integer, sizeof leaf->integer);
    } else if (has_variables(leaf)) {
        for (size_t i = 0; i < leaf->items.count; i++)
            fsdp_value_assign(leaf->items.values[i], value->items.values[i]);
    } else if (!leaf->fixed) {
        *leaf = *value;
        leaf->marked = true;
    }
}
