#include "jobs.h"

#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    ROWS = 6,
    COLUMNS = 32,
    BIASES = 3
};

const job jobs[JOB_COUNT] = {
    [JOB_SAVE] = {"save", "ckpt", SAVE, .ranks = 3},
    [JOB_SAVE_FULL] = {"full save", "ckpt.h5", SAVE_FULL, .ranks = 2},
    [JOB_SAVE_ASYNC] = {"async save", "ckpt", SAVE_ASYNC, 2, .compression = FSDP_COMPRESS_ZSTD},
    [JOB_MERGE] = {"merge", "ckpt.h5", MERGE, 1, .compression = FSDP_COMPRESS_ZSTD},
    [JOB_RESHARD] = {"reshard", "ckpt", RESHARD, 1, .shards = 2},
    [JOB_SAFETENSORS] = {"merge to safetensors", "ckpt.safetensors", MERGE, 1},
    [JOB_TORCH] = {"merge to torch", "ckpt.pt", MERGE, 1},
    [JOB_DCP] = {"reshard to dcp", "ckpt", RESHARD, 1, 2, "dcp"},
    [JOB_HF] = {"merge to hf", "ckpt", MERGE, 1, .format = "hf", .never_replaces = true},
};

/* With one worker, an actor makes the same calls in each run. */
static const fsdp_resources one_worker = {sizeof one_worker, .threads = 1};

typedef struct {
    float weight[ROWS * COLUMNS], bias[BIASES];
    int64_t step;
} model;

static model model_of(version v)
{
    model m = {.step = v};

    for (size_t i = 0; i < COUNT_OF(m.weight); i++)
        m.weight[i] = (float)((size_t)v * 1000 + i);
    for (size_t i = 0; i < BIASES; i++)
        m.bias[i] = -(float)((size_t)v * 1000 + i);
    return m;
}

/* Compares the rows that a rank of that many holds. */
static version identify(const model *m, size_t rank, size_t ranks)
{
    size_t count = COUNT_OF(m->weight) / ranks;

    for (version v = OLD; v < BROKEN; v++) {
        model expected = model_of(v);
        bool same = m->step == v;

        for (size_t i = rank * count; i < (rank + 1) * count; i++)
            same = same && m->weight[i] == expected.weight[i];
        for (size_t i = 0; i < BIASES; i++)
            same = same && m->bias[i] == expected.bias[i];
        if (same)
            return v;
    }
    return BROKEN;
}

static fsdp_state *state_of(model *m, const fsdp_comm *comm)
{
    size_t rows = ROWS / fsdp_comm_world_size(comm), first = rows * fsdp_comm_rank(comm);
    fsdp_state *s = fsdp_state_new();
    fsdp_node *root = fsdp_state_root(s);
    fsdp_node *weight = fsdp_make_sharded(s, FSDP_FLOAT32, 2, DIMS(ROWS, COLUMNS));

    fsdp_hold_box(s, weight, DIMS(first, 0), DIMS(rows, COLUMNS), m->weight + first * COLUMNS);
    fsdp_put(s, root, "weight", weight);
    fsdp_put(s, root, "bias", fsdp_make_whole(s, FSDP_FLOAT32, 1, DIMS(BIASES), m->bias));
    fsdp_put(s, root, "step", fsdp_make_int_variable(s, &m->step));
    fsdp_put(s, root, "object", fsdp_make_object(s, "set", "\x80\x04\x8f.", 4));
    return s;
}

typedef struct {
    const job *job;
    const char *path;
    version version;
    bool overwrite;
} order;

static fsdp_status save(fsdp_comm *comm, const void *context, fsdp_error *err)
{
    const order *o = context;
    model m = model_of(o->version);
    fsdp_state *s = state_of(&m, comm);
    fsdp_save_options options = {sizeof options,
                                 o->overwrite ? FSDP_SAVE_OVERWRITE : 0,
                                 &one_worker,
                                 .step = &m.step,
                                 .kind = o->job->operation == SAVE_FULL ? FSDP_KIND_FULL
                                                                        : FSDP_KIND_SHARDED,
                                 .compression = o->job->compression};
    fsdp_report *report = NULL;
    fsdp_saver *saver = NULL;
    fsdp_status st;

    if (o->job->operation != SAVE_ASYNC) {
        st = fsdp_save(&report, comm, o->path, s, &options, err);
    } else {
        st = fsdp_saver_new(&saver, comm, NULL, err);
        if (st == FSDP_OK)
            st = fsdp_saver_start(saver, o->path, s, &options, err);
        m = model_of(BROKEN); /* training goes on */
        if (st == FSDP_OK)
            st = fsdp_saver_wait(&report, saver, err);
    }
    fsdp_report_free(report);
    fsdp_saver_free(saver);
    fsdp_state_free(s);
    return st;
}

static test_path source_of(version v)
{
    return scratch((const char *[]){"", "source-old", "source-new", "source-other"}[v]);
}

static fsdp_status convert(fsdp_comm *comm, const void *context, fsdp_error *err)
{
    const order *o = context;
    fsdp_write_options options = {sizeof options, o->overwrite ? FSDP_WRITE_OVERWRITE : 0,
                                  &one_worker, o->job->format, o->job->compression};
    fsdp_report *report = NULL;
    fsdp_checkpoint *source;
    fsdp_status st = fsdp_open(&source, source_of(o->version).text, NULL, err);

    if (st == FSDP_OK && o->job->operation == MERGE)
        st = fsdp_merge(&report, source, o->path, &options, err);
    else if (st == FSDP_OK)
        st = fsdp_reshard(&report, source, o->path, o->job->shards, &options, err);
    fsdp_report_free(report);
    fsdp_close(source);
    return st;
}

outcome run_job(const job *j, const char *path, version v, bool overwrite, bool hooked)
{
    return run_group(j->ranks, hooked, j->operation >= MERGE ? convert : save,
                     &(order){j, path, v, overwrite});
}

void write_version(const job *j, const char *path, version v)
{
    outcome o = run_job(j, path, v, true, false);

    ck_assert_msg(count_failures(&o) == 0, "%s: %s", j->name, first_failure(&o));
}

void make_sources(void)
{
    for (version v = OLD; v < BROKEN; v++)
        write_version(&(job){"source", .ranks = 1}, source_of(v).text, v);
}

test_path output_of(const job *j)
{
    char name[64];

    snprintf(name, sizeof name, "disk/run/%s", j->output);
    return scratch(name);
}

static bool read_tensor(void *data, size_t size, fsdp_checkpoint *checkpoint, const char *name,
                        fsdp_error *err)
{
    const fsdp_leaf *leaf = fsdp_checkpoint_find(checkpoint, name);

    return leaf && fsdp_node_tensor(leaf->node)->bytes == size &&
           fsdp_read(data, checkpoint, leaf->node, NULL, NULL, &one_worker, err) == FSDP_OK;
}

static version examine(const char *path, bool verify, fsdp_error *err)
{
    fsdp_verify_options options = {sizeof options, .resources = &one_worker};
    fsdp_checkpoint *checkpoint;
    fsdp_report *report = NULL;
    const fsdp_leaf *step;
    bool sound;
    model m;

    if (fsdp_open(&checkpoint, path, NULL, err) != FSDP_OK)
        return ABSENT;
    sound = read_tensor(m.weight, sizeof m.weight, checkpoint, "weight", err) &&
            read_tensor(m.bias, sizeof m.bias, checkpoint, "bias", err);
    if (sound && verify)
        sound = fsdp_verify(&report, checkpoint, &options, err) == FSDP_OK &&
                fsdp_report_summary(report)->problems == 0;
    /* Some formats hold no values. */
    step = fsdp_checkpoint_find(checkpoint, "step");
    if (sound && !(step && fsdp_node_int(&m.step, step->node)))
        m.step = (int64_t)m.weight[0] / 1000;
    fsdp_report_free(report);
    fsdp_close(checkpoint);
    return sound ? identify(&m, 0, 1) : BROKEN;
}

version read_version(const char *path, fsdp_error *err)
{
    return examine(path, false, err);
}

static bool is_committed(const char *path)
{
    static const char *const markers[] = {"", "/manifest.json", "/.metadata",
                                          "/model.safetensors.index.json"};
    struct stat info;
    test_path marker;

    for (size_t i = 0; i < COUNT_OF(markers); i++) {
        snprintf(marker.text, sizeof marker.text, "%.400s%s", path, markers[i]);
        if (stat(marker.text, &info) == 0 && S_ISREG(info.st_mode))
            return true;
    }
    return false;
}

version version_at(const char *path)
{
    version v = examine(path, true, NULL);

    return v == ABSENT && is_committed(path) ? BROKEN : v;
}

fsdp_status load_version(version *out, fsdp_comm *comm, const char *path, fsdp_error *err)
{
    fsdp_load_options options = {sizeof options, .resources = &one_worker};
    model m = model_of(BROKEN);
    fsdp_state *s = state_of(&m, comm);
    fsdp_status st = fsdp_load(NULL, comm, path, s, &options, err);

    *out = identify(&m, fsdp_comm_rank(comm), fsdp_comm_world_size(comm));
    fsdp_state_free(s);
    return st;
}

/* nftw() passes no context. */
static struct {
    const char *from, *to;
    size_t count;
} walk;

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place)
{
    return place->level > 0 ? remove(path) : 0;
}

static int link_entry(const char *path, const struct stat *info, int type, struct FTW *place)
{
    test_path copy;

    snprintf(copy.text, sizeof copy.text, "%.300s%.200s", walk.to, path + strlen(walk.from));
    if (place->level == 0)
        return 0;
    return type == FTW_D ? mkdir(copy.text, 0777) : link(path, copy.text);
}

void reset_tree(const char *to, const char *from)
{
    walk.from = from;
    walk.to = to;
    mkdir(to, 0777);
    if (nftw(to, remove_entry, 8, FTW_DEPTH | FTW_PHYS) != 0 ||
        (from && nftw(from, link_entry, 8, FTW_PHYS) != 0))
        ck_abort_msg("cannot reset %s", to);
}

static int count_entry(const char *path, const struct stat *info, int type, struct FTW *place)
{
    walk.count += place->level > 0;
    return 0;
}

size_t count_tree(const char *directory)
{
    walk.count = 0;
    nftw(directory, count_entry, 8, FTW_PHYS);
    return walk.count;
}
