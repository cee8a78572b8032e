#include "tree/role.h"

#include "tensor/dtype.h"
#include "tree/holders.h"
#include "tree/repr.h"

#include <ctype.h>
#include <string.h>

#define TORCH_CPU_RNG_BYTES 5056
#define MERSENNE_TWISTER_WORDS 624

const char *fsdp_role_name(fsdp_role role)
{
    static const char *const names[] = {"unknown", "parameter", "optimizer", "buffer",
                                        "value",   "rng",       "per_rank"};

    return (size_t)role < FSDP_COUNT_OF(names) ? names[role] : NULL;
}

fsdp_role fsdp_node_role(const fsdp_node *node)
{
    if (fsdp_node_type_of(node) != FSDP_NODE_PER_RANK)
        return FSDP_ROLE_UNKNOWN;
    return node->holders ? node->holders->role : FSDP_ROLE_PER_RANK;
}

/* Whether the name has one of the words, in any case, with no small letter joined to it. */
static bool has_word(const char *name, const char *const *words)
{
    for (; *words; words++)
        for (const char *at = name; (at = strcasestr(at, *words)); at++)
            if ((at == name || !isalpha((unsigned char)at[-1]) || isupper((unsigned char)*at)) &&
                !islower((unsigned char)at[strlen(*words)]))
                return true;
    return false;
}

static bool is_vector(const fsdp_tensor_info *info, fsdp_dtype dtype, uint64_t size)
{
    return info->dtype == dtype && info->ndim == 1 && info->elements == size;
}

static bool is_rng_state(const char *name, const fsdp_node *node)
{
    static const char *const words[] = {"rng",           "rngs",        "prng", "random_state",
                                        "random_states", "randomstate", NULL};
    static const char *const words_for_bytes[] = {"random", "generator", "seed", NULL};
    const fsdp_tensor_info *info = fsdp_node_tensor(node);

    if (!info) /* random.getstate() has the twister's words and a position */
        return has_word(name, words) ||
               fsdp_node_count(fsdp_node_child(node, 1)) == MERSENNE_TWISTER_WORDS + 1;
    if (fsdp_dtype_is_float(info->dtype))
        return false;
    return has_word(name, words) || is_vector(info, FSDP_UINT8, TORCH_CPU_RNG_BYTES) ||
           is_vector(info, FSDP_UINT32, MERSENNE_TWISTER_WORDS) ||
           (is_vector(info, FSDP_UINT8, info->elements) && has_word(name, words_for_bytes));
}

static fsdp_role role_of_leaf(const char *name, const fsdp_node *node)
{
    fsdp_role role = node->type == FSDP_NODE_TENSOR ? node->tensor->role : FSDP_ROLE_VALUE;

    if (role == FSDP_ROLE_PARAMETER || role == FSDP_ROLE_OPTIMIZER)
        return role;
    if (is_rng_state(name, node))
        return FSDP_ROLE_RNG;
    if (role == FSDP_ROLE_UNKNOWN &&
        (fsdp_ends_with(name, "running_mean") || fsdp_ends_with(name, "running_var") ||
         fsdp_ends_with(name, "num_batches_tracked")))
        return FSDP_ROLE_BUFFER;
    return role;
}

static int strictness(fsdp_role role)
{
    return fsdp_role_needs_all_copies(role)  ? 3
           : fsdp_role_stays_with_rank(role) ? 2
                                             : role == FSDP_ROLE_BUFFER;
}

static fsdp_role role_under(fsdp_buf *name, const fsdp_node *node)
{
    fsdp_role strictest = FSDP_ROLE_VALUE;

    if (fsdp_node_is_leaf(node))
        return role_of_leaf(fsdp_buf_string(name), node);
    for (size_t i = 0; i < node->items.count; i++) {
        size_t before = fsdp_name_enter(name, node, i, false);
        fsdp_role role = role_under(name, node->items.values[i]);

        strictest = strictness(role) > strictness(strictest) ? role : strictest;
        name->size = before;
    }
    return strictest;
}

fsdp_role fsdp_guess_role(const char *name, const fsdp_node *node)
{
    fsdp_buf path = {0};
    fsdp_role role;

    fsdp_buf_text(&path, name);
    role = role_under(&path, node);
    if (path.failed) /* the one that never loses a copy */
        role = FSDP_ROLE_UNKNOWN;
    fsdp_buf_free(&path);
    return role;
}

static void mark_rngs(fsdp_node *node, bool is_rng)
{
    const fsdp_node *key = fsdp_node_child(node, 1);

    if (node->type == FSDP_NODE_PER_RANK) {
        if (is_rng && node->holders)
            node->holders->role = FSDP_ROLE_RNG;
        return;
    }
    /* get_state() gives (name, key, position, has_gauss, gauss), and a Generator a dict. */
    is_rng |= fsdp_dict_find(node, "bit_generator") ||
              (node->type == FSDP_NODE_TUPLE && node->items.count == 5 &&
               (fsdp_node_role(key) == FSDP_ROLE_RNG ||
                (fsdp_node_tensor(key) &&
                 is_vector(fsdp_node_tensor(key), FSDP_UINT32, MERSENNE_TWISTER_WORDS))));
    for (size_t i = 0; i < fsdp_node_count(node); i++)
        mark_rngs(node->items.values[i], is_rng);
}

void fsdp_mark_numpy_rngs(fsdp_node *root)
{
    mark_rngs(root, false);
}
