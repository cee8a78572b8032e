/* Describing a model: its modules, units and parameters. */
#include "model/model.h"

#include "tree/names.h"
#include "util/abi.h"

#include <stdlib.h>

#define MAX_FLAT_SIZE (UINT64_C(1) << 52)

fsdp_model *fsdp_model_new(const fsdp_comm *comm)
{
    fsdp_model *model = calloc(1, sizeof *model);

    if (model) {
        model->rank = fsdp_comm_rank(comm);
        model->world_size = fsdp_comm_world_size(comm);
    }
    return model;
}

void fsdp_model_free(fsdp_model *model)
{
    if (!model)
        return;
    fsdp_plan_free(&model->gradient_plan);
    fsdp_devices_free(&model->devices);
    fsdp_arena_free(&model->arena);
    free(model);
}

fsdp_status fsdp_model_check(const fsdp_model *model, fsdp_error *err)
{
    if (!model)
        return fsdp_fail(err, FSDP_ERR_MEMORY, "the model is NULL, as when memory has run out");
    return fsdp_error_pass(err, &model->failure);
}

static bool is_sound(const fsdp_model *model)
{
    return model && model->failure.status == FSDP_OK;
}

#define refuse(model, ...) fsdp_error_set(&(model)->failure, FSDP_ERR_ARGUMENT, __VA_ARGS__)

static void *need(fsdp_model *model, void *made)
{
    if (!made)
        fsdp_error_set(&model->failure, FSDP_ERR_MEMORY, "out of memory");
    return made;
}

void fsdp_model_use_device(fsdp_model *model, fsdp_device *device)
{
    if (!is_sound(model))
        return;
    fsdp_devices_add(&model->devices, device);
    model->device = need(model, model->devices.failed ? NULL : model) ? device : NULL;
}

/* These two say whether the call should go on. */
static bool takes_module(fsdp_model *model, const fsdp_module *module, const char *name,
                         const char *function)
{
    if (is_sound(model) && (!module || module->model != model || !name))
        refuse(model, "%s: the name or the module is NULL, or the module is another model's",
               function);
    return is_sound(model) && module && name;
}

static bool takes_param(fsdp_model *model, const fsdp_param *param, const char *function)
{
    if (is_sound(model) && (!param || param->module->model != model))
        refuse(model, "%s: the parameter is NULL, or another model's", function);
    return is_sound(model) && param;
}

static const char *path_of(fsdp_model *model, const fsdp_module *parent, const char *name)
{
    fsdp_buf text = {0};
    const char *path;

    fsdp_buf_text(&text, parent ? parent->path : "");
    fsdp_append_clean_name(&text, name ? name : "");
    path =
        need(model, text.failed ? NULL : fsdp_arena_string(&model->arena, fsdp_buf_string(&text)));
    fsdp_buf_free(&text);
    return path;
}

static void add_member(fsdp_model *model, fsdp_module *module, const char *name, fsdp_member member)
{
    fsdp_member *added;

    member.name = need(model, fsdp_arena_string(&model->arena, name));
    added = need(model, fsdp_arena_copy(&model->arena, &member, sizeof member));
    if (!added || !member.name)
        return;
    *(module->last ? &module->last->next : &module->first) = added;
    module->last = added;
}

fsdp_module *fsdp_add_module(fsdp_model *model, fsdp_module *parent, const char *name)
{
    fsdp_module *module;

    if (parent ? !takes_module(model, parent, name, __func__) : !is_sound(model))
        return NULL;
    module = need(model, fsdp_arena_alloc(&model->arena, 1, sizeof *module));
    if (!module)
        return NULL;
    *module = (fsdp_module){.model = model,
                            .id = model->module_count++,
                            .path = path_of(model, parent, name),
                            .unit = parent ? parent->unit : NULL};
    if (parent)
        add_member(model, parent, name, (fsdp_member){.module = module});
    return is_sound(model) ? module : NULL;
}

static fsdp_status find_in_group(size_t *out, const fsdp_model *model, const size_t *group,
                                 size_t size, fsdp_error *err)
{
    size_t found = 0;

    for (size_t i = 0; i < size; i++) {
        if (group[i] >= model->world_size)
            return fsdp_fail(err, FSDP_ERR_ARGUMENT, "its group has rank %zu, in a world of %zu",
                             group[i], model->world_size);
        if (group[i] == model->rank) {
            *out = i;
            found++;
        }
    }
    return found == 1 ? FSDP_OK
                      : fsdp_fail(err, FSDP_ERR_ARGUMENT,
                                  "its group must have this rank, %zu, once", model->rank);
}

static fsdp_status choose_sharding(fsdp_sharding *out, const fsdp_model *model,
                                   const fsdp_unit_options *options, fsdp_error *err)
{
    size_t size = options->group_size > 0 ? options->group_size : model->world_size;

    *out = (fsdp_sharding){.is_flat = !(options->flags & FSDP_UNIT_PER_PARAM),
                           .is_replicated = options->strategy == FSDP_NO_SHARD,
                           .chunk_count = 1,
                           .alignment = fsdp_max(options->alignment, 1)};
    if ((unsigned)options->strategy > FSDP_HYBRID_SHARD)
        return fsdp_fail(
            err, FSDP_ERR_ARGUMENT,
            "its strategy is none of FULL_SHARD, SHARD_GRAD_OP, NO_SHARD and HYBRID_SHARD");
    if (out->is_replicated)
        return FSDP_OK;
    if (options->group_size == 0 && (options->group || options->strategy == FSDP_HYBRID_SHARD))
        return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                         "a hybrid unit, or one with a group, needs a group_size");
    out->chunk_count = size;
    out->chunk = model->rank % size;
    if (options->group)
        return find_in_group(&out->chunk, model, options->group, size, err);
    if (model->world_size % size != 0)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "groups of %zu do not divide a world of %zu", size,
                         model->world_size);
    return FSDP_OK;
}

fsdp_module *fsdp_add_unit(fsdp_model *model, fsdp_module *parent, const char *name,
                           const fsdp_unit_options *options)
{
    fsdp_module *unit = fsdp_add_module(model, parent, name);
    fsdp_unit_options opts;

    if (!unit)
        return NULL;
    unit->unit = unit;
    if (fsdp_import_options(&opts, sizeof opts, options, FSDP_UNIT_PER_PARAM, &model->failure) ==
            FSDP_OK &&
        choose_sharding(&unit->sharding, model, &opts, &model->failure) == FSDP_OK)
        return unit;
    fsdp_error_prefix(&model->failure, "unit '%s'", unit->path);
    return NULL;
}

static bool contains(const fsdp_module *outer, const fsdp_module *inner)
{
    for (const fsdp_member *member = outer->first; member; member = member->next)
        if (member->module && contains(member->module, inner))
            return true;
    return outer == inner;
}

void fsdp_adopt_module(fsdp_model *model, fsdp_module *parent, const char *name,
                       fsdp_module *module)
{
    if (!takes_module(model, parent, name, __func__) ||
        !takes_module(model, module, name, __func__))
        return;
    if (contains(module, parent))
        refuse(model, "module '%s' cannot be put inside itself", module->path);
    else
        add_member(model, parent, name, (fsdp_member){.module = module});
}

static fsdp_status join_unit(fsdp_param *param, fsdp_error *err)
{
    const fsdp_tensor_info *info = &param->tensor->info;
    fsdp_sharding *flat = &param->unit->sharding;

    if (!flat->is_flat)
        return info->ndim > 0 || flat->is_replicated
                   ? FSDP_OK
                   : fsdp_fail(
                         err, FSDP_ERR_ARGUMENT,
                         "a scalar cannot be chunked; give it a dimension, or FSDP_PARAM_IGNORED");
    if (flat->is_bound)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT, "its unit '%s' is bound already",
                         param->unit->path);
    if (flat->first && flat->first->tensor->info.dtype != info->dtype)
        return fsdp_fail(err, FSDP_ERR_ARGUMENT,
                         "it is %s, but its flat unit '%s' is %s; give it a unit of its own",
                         fsdp_dtype_name(info->dtype), param->unit->path,
                         fsdp_dtype_name(flat->first->tensor->info.dtype));
    param->flat_offset = fsdp_ceil_div(flat->size, flat->alignment) * flat->alignment;
    flat->size = param->flat_offset + info->elements;
    if (flat->size > MAX_FLAT_SIZE)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "its unit would have over 2^52 elements");
    *(flat->last ? &flat->last->next_in_unit : &flat->first) = param;
    flat->last = param;
    return FSDP_OK;
}

static fsdp_status shape_param(fsdp_param *param, fsdp_arena *arena, fsdp_dtype dtype, size_t ndim,
                               const uint64_t *shape, uint64_t flags, fsdp_error *err)
{
    fsdp_tensor *tensor;
    fsdp_status st;

    if (flags & ~(FSDP_PARAM_FROZEN | FSDP_PARAM_IGNORED))
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED,
                         "its flags are unknown to fsdp-ckpt " FSDP_VERSION);
    st = fsdp_tensor_new(&tensor, arena, dtype, ndim, shape, err);
    if (st != FSDP_OK)
        return st;
    param->tensor = tensor;
    param->is_frozen = flags & FSDP_PARAM_FROZEN;
    param->unit = flags & FSDP_PARAM_IGNORED ? NULL : param->module->unit;
    return param->unit ? join_unit(param, err) : FSDP_OK;
}

fsdp_param *fsdp_add_param(fsdp_model *model, fsdp_module *module, const char *name,
                           fsdp_dtype dtype, size_t ndim, const uint64_t *shape, uint64_t flags)
{
    fsdp_param *param;

    if (!takes_module(model, module, name, __func__))
        return NULL;
    param = need(model, fsdp_arena_alloc(&model->arena, 1, sizeof *param));
    if (!param)
        return NULL;
    *param = (fsdp_param){
        .id = model->param_count++, .path = path_of(model, module, name), .module = module};
    if (param->path &&
        shape_param(param, &model->arena, dtype, ndim, shape, flags, &model->failure) != FSDP_OK)
        fsdp_error_prefix(&model->failure, "parameter '%s'", param->path);
    if (is_sound(model))
        add_member(model, module, name, (fsdp_member){.param = param});
    return is_sound(model) ? param : NULL;
}

void fsdp_shard_along(fsdp_model *model, fsdp_param *param, size_t dim)
{
    if (!takes_param(model, param, __func__))
        return;
    if (!param->unit || fsdp_param_is_flat(param) || dim >= param->tensor->info.ndim)
        refuse(model, "'%s' has no dimension %zu, or is not in a per-parameter unit", param->path,
               dim);
    else
        param->dim = dim;
}

void fsdp_tie_param(fsdp_model *model, fsdp_module *module, const char *name, fsdp_param *param)
{
    if (takes_module(model, module, name, __func__) && takes_param(model, param, __func__))
        add_member(model, module, name, (fsdp_member){.param = param});
}

fsdp_param *fsdp_add_buffer(fsdp_model *model, fsdp_module *module, const char *name,
                            fsdp_dtype dtype, size_t ndim, const uint64_t *shape, void *data)
{
    fsdp_param *buffer = fsdp_add_param(model, module, name, dtype, ndim, shape,
                                        FSDP_PARAM_FROZEN | FSDP_PARAM_IGNORED);

    if (buffer) {
        buffer->is_buffer = true;
        buffer->device = model->device;
        buffer->data = data;
    }
    return buffer;
}

static void bind_data(fsdp_model *model, void **field, void *data)
{
    model->moves += *field && *field != data;
    *field = data;
}

void fsdp_bind_unit(fsdp_model *model, fsdp_module *unit, void *data, void *gradients)
{
    if (!takes_module(model, unit, "", __func__))
        return;
    if (!unit->sharding.is_flat) {
        refuse(model, "'%s' is not a flat unit; bind its parameters one by one", unit->path);
        return;
    }

    unit->sharding.is_bound = true;
    bind_data(model, &unit->sharding.data, data);
    unit->sharding.device = model->device;
    unit->sharding.gradients = gradients;
}

void fsdp_bind_param(fsdp_model *model, fsdp_param *param, void *data, void *gradient)
{
    if (!takes_param(model, param, __func__))
        return;
    if (fsdp_param_is_flat(param)) {
        refuse(model, "'%s' is part of a flat parameter; bind its unit", param->path);
        return;
    }
    bind_data(model, &param->data, data);
    param->device = model->device;
    param->gradient = gradient;
}
