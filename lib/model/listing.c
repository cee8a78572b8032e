#include "model/listing.h"

#include "tree/names.h"

typedef struct {
    fsdp_listing *out;
    fsdp_arena *arena;
    fsdp_buf name, items;
} walk;

static void visit(walk *w, fsdp_param *param, fsdp_module *module)
{
    const char **first_name =
        param ? &w->out->param_names[param->id] : &w->out->module_names[module->id];
    fsdp_listed item = {fsdp_arena_string(w->arena, fsdp_buf_string(&w->name)), param, module,
                        *first_name != NULL};

    w->items.failed |= !item.name || w->name.failed;
    fsdp_buf_add(&w->items, &item, sizeof item);
    if (!item.is_alias)
        *first_name = item.name;
    for (const fsdp_member *member = param ? NULL : module->first; member; member = member->next) {
        size_t before = w->name.size;

        fsdp_append_clean_name(&w->name, member->name);
        visit(w, member->param, member->module);
        w->name.size = before;
    }
}

fsdp_status fsdp_list(fsdp_listing *out, fsdp_arena *arena, fsdp_module *root, fsdp_error *err)
{
    walk w = {.out = out, .arena = arena};
    fsdp_status st;

    if (!root)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                         "the module is NULL; fsdp_model_check() says why it was not made");
    st = fsdp_model_check(root->model, err);
    if (st != FSDP_OK)
        return st;
    *out = (fsdp_listing){.model = root->model,
                          .param_count = root->model->param_count,
                          .module_count = root->model->module_count};
    out->param_names = fsdp_arena_alloc(arena, out->param_count, sizeof(char *));
    out->module_names = fsdp_arena_alloc(arena, out->module_count, sizeof(char *));
    if (!out->param_names || !out->module_names)
        return fsdp_fail_memory(err);
    visit(&w, NULL, root);
    out->items = w.items.failed ? NULL : fsdp_arena_copy(arena, w.items.data, w.items.size);
    out->count = out->items ? w.items.size / sizeof *out->items : 0;
    fsdp_buf_free(&w.name);
    fsdp_buf_free(&w.items);
    return out->items ? FSDP_OK : fsdp_fail_memory(err);
}

const char *fsdp_listed_param(const fsdp_listing *listing, const fsdp_param *param)
{
    return param && param->module->model == listing->model && param->id < listing->param_count
               ? listing->param_names[param->id]
               : NULL;
}

const char *fsdp_listed_module(const fsdp_listing *listing, const fsdp_module *module)
{
    return module && module->model == listing->model && module->id < listing->module_count
               ? listing->module_names[module->id]
               : NULL;
}

/* `name` is the one under the root of the call, if it has one. */
static fsdp_status busy(const fsdp_module *owner, const char *name, const char *state,
                        fsdp_error *err)
{
    const char *noun = owner->unit == owner ? "unit" : "module";

    if (!name || !*name)
        name = owner->path;
    if (!*name)
        return fsdp_fail(err, FSDP_ERR_BUSY, "the root %s is %s", noun, state);
    return fsdp_fail(err, FSDP_ERR_BUSY, "%s '%s' is %s", noun, name, state);
}

static const fsdp_module *owner_of(const fsdp_param *param)
{
    return param->unit ? param->unit : param->module;
}

fsdp_status fsdp_check_module_idle(const fsdp_listing *listing, const fsdp_module *module,
                                   fsdp_error *err)
{
    if (module->phase == FSDP_IDLE)
        return FSDP_OK;
    return busy(module, fsdp_listed_module(listing, module),
                module->phase == FSDP_FORWARD ? "in a forward pass; mark it idle first"
                                              : "in a backward pass; mark it idle first",
                err);
}

fsdp_status fsdp_check_idle(const fsdp_listing *listing, const fsdp_param *param, fsdp_error *err)
{
    const fsdp_module *owner = owner_of(param);

    if (param->is_summoned)
        return busy(owner, fsdp_listed_module(listing, owner), "summoned; release it first", err);
    return fsdp_check_module_idle(listing, owner->phase != FSDP_IDLE ? owner : param->module, err);
}

fsdp_status fsdp_check_all_idle(const fsdp_listing *listing, fsdp_error *err)
{
    fsdp_status st = fsdp_model_check(listing->model, err);

    /* Parameters first, so that a unit is named where one can be. */
    for (size_t i = 0; st == FSDP_OK && i < listing->count; i++)
        if (listing->items[i].param)
            st = fsdp_check_idle(listing, listing->items[i].param, err);
    for (size_t i = 0; st == FSDP_OK && i < listing->count; i++)
        if (listing->items[i].module)
            st = fsdp_check_module_idle(listing, listing->items[i].module, err);
    return st;
}

static const fsdp_param *find_summoned(const fsdp_module *module)
{
    const fsdp_param *found = NULL;

    for (const fsdp_member *member = module->first; member && !found; member = member->next)
        found = member->module               ? find_summoned(member->module)
                : member->param->is_summoned ? member->param
                                             : NULL;
    return found;
}

static void set_phase(fsdp_module *module, fsdp_phase phase)
{
    module->phase = phase;
    for (const fsdp_member *member = module->first; member; member = member->next)
        if (member->module)
            set_phase(member->module, phase);
}

fsdp_status fsdp_mark(fsdp_module *module, fsdp_phase phase, fsdp_error *err)
{
    const fsdp_param *summoned;

    if (!module || (unsigned)phase > FSDP_BACKWARD)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                         "the module is NULL, or the phase is none of idle, forward and backward");
    summoned = phase == FSDP_IDLE ? NULL : find_summoned(module);
    if (summoned)
        return busy(owner_of(summoned), NULL, "summoned; release it before a pass", err);
    set_phase(module, phase);
    return FSDP_OK;
}
