#include "formats/common/archive/subclass.h"

#include "formats/common/archive/distributed.h"

#include <string.h>

/* NULL if memory runs out. */
static fsdp_py *new_string(fsdp_arena *arena, const char *text)
{
    fsdp_py py = {.type = FSDP_PY_STR, .text = {fsdp_arena_string(arena, text), strlen(text)}};

    return py.text.data ? fsdp_arena_copy(arena, &py, sizeof py) : NULL;
}

static fsdp_py *class_of(fsdp_arena *arena, const fsdp_py *type)
{
    fsdp_buf name = {0};
    fsdp_py *made;

    fsdp_buf_printf(&name, "%s:%s", type->global.module, type->global.name);
    made = name.failed ? NULL : new_string(arena, fsdp_buf_string(&name));
    fsdp_buf_free(&name);
    return made;
}

static fsdp_status make_record(fsdp_py **out, fsdp_arena *arena, const fsdp_py *py,
                               const char *dtype, fsdp_error *err)
{
    const fsdp_py *args = fsdp_py_arg(py, 2), *state = fsdp_py_arg(py, 3);
    fsdp_py *notes[] = {new_string(arena, "__record__"), class_of(arena, fsdp_py_arg(py, 1)),
                        new_string(arena, "__shape__"),  fsdp_py_item(args, 2),
                        new_string(arena, "__stride__"), fsdp_py_item(args, 3),
                        new_string(arena, "__dtype__"),  new_string(arena, dtype)};
    size_t count = FSDP_COUNT_OF(notes) + state->items.count;
    fsdp_py **at = fsdp_arena_alloc(arena, count, sizeof(fsdp_py *));
    fsdp_py record = {.type = FSDP_PY_DICT, .items = {at, (uint32_t)count, (uint32_t)count}};

    for (size_t i = 0; i < count; i++) {
        fsdp_py *item =
            i < FSDP_COUNT_OF(notes) ? notes[i] : state->items.at[i - FSDP_COUNT_OF(notes)];

        if (!at || !item)
            return fsdp_fail_memory(err);
        at[i] = item;
    }
    *out = fsdp_arena_copy(arena, &record, sizeof record);
    return *out ? FSDP_OK : fsdp_fail_memory(err);
}

/* _rebuild_from_type_v2(_rebuild_wrapper_subclass, class, (class, dtype, shape, strides, ...),
 * attributes) */
fsdp_status fsdp_subclass_record(fsdp_py **out, fsdp_arena *arena, const fsdp_py *py,
                                 fsdp_error *err)
{
    const char *rebuilder = fsdp_py_global(fsdp_py_arg(py, 0), "torch._utils");
    const char *dtype = fsdp_py_global(fsdp_py_item(fsdp_py_arg(py, 2), 1), "torch");

    *out = NULL;
    if (!fsdp_py_calls(py, "torch._tensor", "_rebuild_from_type_v2") || !rebuilder ||
        strcmp(rebuilder, "_rebuild_wrapper_subclass") != 0 || fsdp_py_is_distributed(py) ||
        !dtype || !fsdp_py_is(fsdp_py_arg(py, 1), FSDP_PY_GLOBAL) ||
        !fsdp_py_item(fsdp_py_arg(py, 2), 3) || !fsdp_py_is(fsdp_py_arg(py, 3), FSDP_PY_DICT))
        return FSDP_OK;
    return make_record(out, arena, py, dtype, err);
}
