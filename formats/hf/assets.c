#include "formats/hf/assets.h"

#include "tensor/dtype.h"

#include <fnmatch.h>
#include <string.h>

#define CONFIG "config.json"
#define MAX_CONFIG_SIZE (64 * FSDP_MIB)
#define JSON_SPACE " \t\r\n"

static bool is_asset(const char *name)
{
    static const char *const patterns[] = {CONFIG,
                                           "generation_config.json",
                                           "*processor_config.json",
                                           "tokenizer*.json",
                                           "tokenizer.model*",
                                           "special_tokens_map.json",
                                           "added_tokens.json",
                                           "normalizer.json",
                                           "tekken.json",
                                           "vocab*.json",
                                           "vocab.txt",
                                           "merges.txt",
                                           "bpe.codes",
                                           "spiece.model",
                                           "spm*.model",
                                           "sentencepiece*.model",
                                           "*.spm",
                                           "*.tiktoken",
                                           "tiktoken.model",
                                           "chat_template.*",
                                           "configuration_*.py",
                                           "modeling_*.py",
                                           "tokenization_*.py",
                                           "feature_extraction_*.py",
                                           "*processing_*.py"};

    for (size_t i = 0; i < FSDP_COUNT_OF(patterns); i++)
        if (fnmatch(patterns[i], name, FNM_PERIOD) == 0)
            return true;
    return false;
}

static bool has_file(const char *directory, const char *name)
{
    return fsdp_storage_info(fsdp_path_in(directory, "%s", name).text).type == FSDP_REGULAR;
}

/* The first with a config.json of: the source, its huggingface/ (verl's), and its parent. */
static bool look_around(fsdp_path *out, const char *source)
{
    /* "." and a link have another parent than their text says. */
    const fsdp_path places[] = {fsdp_path_of(source), fsdp_path_in(source, "huggingface"),
                                fsdp_path_above(source), fsdp_path_in(source, "..")};

    for (size_t i = 0; i < FSDP_COUNT_OF(places); i++) {
        *out = places[i];
        if (has_file(out->text, CONFIG))
            return true;
    }
    return false;
}

static void add_to_list(fsdp_buf *list, const char *name)
{
    fsdp_buf_printf(list, "%s%s", list->size > 0 ? ", " : "", name);
}

/* Custom code may import any module beside it, but a run's directory has scripts of its own. */
static void name_doubtful(const fsdp_buf *all, bool has_code, fsdp_report *report)
{
    fsdp_buf listed = {0};

    for (const char *name = NULL; (name = fsdp_next_name(all, name));)
        if (strcmp(name, "additional_chat_templates") == 0 ||
            (has_code && fsdp_ends_with(name, ".py") && !is_asset(name)))
            add_to_list(&listed, name);
    if (listed.size > 0)
        fsdp_report_remark(report, "did not copy what the model may need too: %s",
                           fsdp_buf_string(&listed));
    fsdp_buf_free(&listed);
}

static fsdp_status list_assets(fsdp_hf_assets *assets, fsdp_report *report, fsdp_error *err)
{
    const char *directory = assets->directory.text;
    fsdp_buf all = {0}, listed = {0};
    fsdp_status st = fsdp_storage_list(&all, directory, err);
    bool has_code = false;

    for (const char *name = NULL; st == FSDP_OK && (name = fsdp_next_name(&all, name));) {
        if (!is_asset(name) || !has_file(directory, name))
            continue;
        fsdp_buf_add(&assets->names, name, strlen(name) + 1);
        add_to_list(&listed, name);
        has_code |= fsdp_ends_with(name, ".py");
    }
    if (listed.size > 0)
        fsdp_report_remark(report, "copied from %s: %s", directory, fsdp_buf_string(&listed));
    name_doubtful(&all, has_code, report);
    fsdp_buf_free(&all);
    fsdp_buf_free(&listed);
    return st == FSDP_OK ? fsdp_buf_check(&assets->names, err) : st;
}

fsdp_status fsdp_hf_find_assets(fsdp_hf_assets *assets, const fsdp_target *target, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;

    if (target->options->assets)
        assets->directory = fsdp_path_of(target->options->assets);
    if (target->options->assets || look_around(&assets->directory, target->source_path))
        st = list_assets(assets, target->report, err);
    if (st == FSDP_OK && target->options->assets && assets->names.size == 0)
        return fsdp_fail(err, FSDP_ERR_NOT_FOUND,
                         "%s has no " CONFIG " and no tokenizer files; give the directory that "
                         "save_pretrained wrote them to",
                         target->options->assets);
    if (st == FSDP_OK && (assets->names.size == 0 || !has_file(assets->directory.text, CONFIG)))
        fsdp_report_remark(target->report,
                           "found no " CONFIG " %s %s, and from_pretrained needs one; copy it to "
                           "the output, or give its directory with --assets",
                           target->options->assets ? "in" : "beside",
                           target->options->assets ? target->options->assets : target->source_path);
    return st;
}

/* If `at` is the end of a key whose value is a string, the start of that value; else NULL. */
static const char *string_value(const char *at)
{
    at += strspn(at, JSON_SPACE);
    if (*at != ':')
        return NULL;
    at += 1 + strspn(at + 1, JSON_SPACE);
    return *at == '"' ? at + 1 : NULL;
}

static size_t match_dtype(const char *value)
{
    for (fsdp_dtype dtype = FSDP_FLOAT16; value && dtype <= FSDP_FLOAT64; dtype++) {
        size_t size = strlen(fsdp_dtype_name(dtype));

        if (strncmp(value, fsdp_dtype_name(dtype), size) == 0 && value[size] == '"')
            return size;
    }
    return 0;
}

/* Edits the text, since Python's JSON may have Infinity in it, and so that all else stays as it
 * was. The key is "dtype", or "torch_dtype" before transformers 4.56; sub-models have their own. */
static void retype(fsdp_buf *out, const char *config, size_t size, fsdp_dtype dtype)
{
    static const char *const keys[] = {"\"dtype\"", "\"torch_dtype\""};
    const char *copied = config;

    for (const char *at = config; (at = strchr(at, '"')); at++) {
        for (size_t i = 0; i < FSDP_COUNT_OF(keys); i++) {
            size_t key_size = strlen(keys[i]);
            const char *value =
                strncmp(at, keys[i], key_size) == 0 ? string_value(at + key_size) : NULL;

            if (match_dtype(value) == 0)
                continue;
            fsdp_buf_add(out, copied, (size_t)(value - copied));
            fsdp_buf_text(out, fsdp_dtype_name(dtype));
            copied = value + match_dtype(value);
        }
    }
    fsdp_buf_add(out, copied, size - (size_t)(copied - config));
}

static fsdp_status write_part(fsdp_files *files, size_t file, uint64_t offset, const fsdp_buf *part,
                              fsdp_error *err)
{
    fsdp_status st = fsdp_buf_check(part, err);

    if (st == FSDP_OK)
        st = fsdp_files_write(files, file, offset, part->size, part->data, err);
    return fsdp_files_blame(files, file, st, err);
}

/* The float dtype of the most elements, if any. */
static fsdp_dtype main_dtype(const fsdp_catalog *catalog)
{
    uint64_t elements[FSDP_FLOAT64 + 1] = {0};
    fsdp_dtype most = FSDP_DTYPE_INVALID;

    for (size_t i = 0; i < catalog->tensor_count; i++) {
        const fsdp_tensor_info *info = &catalog->tensors[i]->info;

        if (info->dtype < FSDP_FLOAT16 || info->dtype > FSDP_FLOAT64)
            continue;
        elements[info->dtype] += info->elements;
        if (elements[info->dtype] > elements[most])
            most = info->dtype;
    }
    return most;
}

/* Without a cast to follow, the copy is exact, and a dtype other than the weights' draws a note. */
static fsdp_status copy_config(fsdp_files *files, size_t file, const char *path,
                               const fsdp_target *target, fsdp_error *err)
{
    bool follows = fsdp_dtype_size(target->options->dtype) > 1; /* no model computes in float8 */
    fsdp_dtype dtype = follows ? target->options->dtype : main_dtype(target->catalog);
    fsdp_buf old = {0}, new = {0};
    fsdp_status st = fsdp_storage_read(&old, path, MAX_CONFIG_SIZE, err);
    bool differs = false;

    fsdp_buf_string(&old);
    if (st == FSDP_OK)
        st = fsdp_buf_check(&old, err);
    if (st == FSDP_OK && dtype != FSDP_DTYPE_INVALID) {
        retype(&new, fsdp_buf_string(&old), old.size, dtype);
        differs = strcmp(fsdp_buf_string(&old), fsdp_buf_string(&new)) != 0;
        st = fsdp_buf_check(&new, err);
    }
    if (st == FSDP_OK)
        st = write_part(files, file, 0, follows ? &new : &old, err);
    if (differs && follows)
        fsdp_report_remark(target->report, "changed the dtype in " CONFIG " to %s",
                           fsdp_dtype_name(dtype));
    else if (differs)
        fsdp_report_remark(target->report,
                           "the weights are %s, but from_pretrained may cast them to the other "
                           "dtype that " CONFIG " has; asking for a dtype here sets both",
                           fsdp_dtype_name(dtype));
    fsdp_buf_free(&old);
    fsdp_buf_free(&new);
    return st;
}

static fsdp_status copy_file(fsdp_files *files, size_t file, const char *path, fsdp_error *err)
{
    size_t step = fsdp_driver_for(path)->limits(0).request_size;
    fsdp_file_info info = {.size = 1};
    fsdp_status st = FSDP_OK;
    fsdp_buf part = {0};

    for (uint64_t at = 0; st == FSDP_OK && at < info.size; at += step) {
        part.size = 0;
        st = fsdp_storage_read_part(&part, &info, path, at, step, err);
        if (st == FSDP_OK)
            st = write_part(files, file, at, &part, err);
    }
    fsdp_buf_free(&part);
    return st;
}

fsdp_status fsdp_hf_copy_asset(fsdp_files *files, size_t file, const fsdp_hf_assets *assets,
                               const char *name, const fsdp_target *target, fsdp_error *err)
{
    fsdp_status st = fsdp_files_blame(files, file, fsdp_files_create(files, file, err), err);
    fsdp_path path = fsdp_path_in(assets->directory.text, "%s", name);

    if (st != FSDP_OK)
        return st;
    return strcmp(name, CONFIG) == 0 ? copy_config(files, file, path.text, target, err)
                                     : copy_file(files, file, path.text, err);
}

void fsdp_hf_assets_free(fsdp_hf_assets *assets)
{
    fsdp_buf_free(&assets->names);
}
