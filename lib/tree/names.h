/* Changing one dotted name: dropping the parts that PyTorch's wrappers add, or replacing a prefix.
 * And listing names in a message. */
#ifndef FSDP_TREE_NAMES_H
#define FSDP_TREE_NAMES_H

#include "util/bytes.h"

/* Appends the dotted parts of `name` that are not a wrapper's, each after a dot unless `out` is
 * empty. Only whole parts are dropped, and never "module", which a real submodule may be called. */
void fsdp_append_clean_name(fsdp_buf *out, const char *name);

/* Appends `name` less each wrapper's part that a dot follows, and that dot. */
void fsdp_append_unwrapped(fsdp_buf *out, const char *name, size_t size);

/* `rule` is "OLD=NEW". If OLD is a prefix of the name and ends where a word does, so that
 * "layers.1" does not fit "layers.10", appends the new name and returns true. Between whole parts,
 * it makes no difference whether either side ends in a dot. */
bool fsdp_append_renamed(fsdp_buf *out, const char *name, size_t size, const char *rule);

/* The first few of some names, for a message. Start from {0}, and free `text`. */
typedef struct fsdp_name_list {
    size_t count;
    fsdp_buf text;
} fsdp_name_list;

void fsdp_name_list_add(fsdp_name_list *list, const char *name);

/* Once, at the end: "'a', 'b' and 3 more". */
const char *fsdp_name_list_text(fsdp_name_list *list);

#endif
