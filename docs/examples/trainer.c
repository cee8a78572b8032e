/* Fully sharded training on MPI ranks, with checkpoints.
 *
 *     mpirun -n 4 trainer LAST_STEP SAVE_TO [RESUME_FROM]
 *
 * As in FSDP, each rank owns an equal slice of the flat parameter and of Adam's two moments. A step
 * gathers the weights, learns from this rank's batch, and scatters the summed gradients. */
#include "network.h"

#include <fsdp/fsdp.h>
#include <fsdp/mpi.h>

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BATCH 16
#define LEARNING_RATE 0.003F
#define BETA1 0.9F
#define BETA2 0.999F

typedef struct {
    network net;
    size_t rank, world_size;
    size_t slice;                          /* elements that each rank owns, padding included */
    float *weights, *exp_avg, *exp_avg_sq; /* our slices */
    float *gathered, *gradients;           /* whole, during a step */
    uint64_t rng;                          /* our own stream of examples */
    int64_t step;
} trainer;

/* Puts parameter `p`, as far as our slice of the flat vector `name` has it, into a dict. */
static void put_slice(fsdp_state *state, fsdp_node *dict, const char *key, const trainer *t,
                      const parameter *p, const char *name, float *slice)
{
    fsdp_flat flat = {sizeof flat,        name,     t->slice * t->world_size,
                      t->slice * t->rank, t->slice, slice};
    fsdp_node *tensor = fsdp_make_sharded(state, FSDP_FLOAT32, p->ndim, p->shape);

    fsdp_hold_flat(state, fsdp_put(state, dict, key, tensor), &flat, p->offset);
}

/* One description serves for saving and for loading. Mistakes in it surface there. */
static fsdp_state *describe(trainer *t)
{
    fsdp_state *state = fsdp_state_new();
    fsdp_node *root = fsdp_state_root(state);
    fsdp_node *model = fsdp_put(state, root, "model", fsdp_make_dict(state));
    fsdp_node *optim = fsdp_put(state, root, "optim", fsdp_make_dict(state));

    for (const parameter *p = t->net.parameters; p < t->net.parameters + PARAMETER_COUNT; p++) {
        fsdp_node *slots = fsdp_put(state, optim, p->name, fsdp_make_dict(state));

        put_slice(state, model, p->name, t, p, "weights", t->weights);
        put_slice(state, slots, "exp_avg", t, p, "exp_avg", t->exp_avg);
        put_slice(state, slots, "exp_avg_sq", t, p, "exp_avg_sq", t->exp_avg_sq);
    }
    fsdp_put(state, root, "step", fsdp_make_int(state, t->step));
    fsdp_put(state, root, "rng",
             fsdp_make_per_rank(state, fsdp_make_whole(state, FSDP_UINT64, 0, NULL, &t->rng)));
    return state;
}

static fsdp_status save(trainer *t, fsdp_comm *comm, const char *path, fsdp_error *err)
{
    fsdp_save_options options = {.size = sizeof options, .step = &t->step, .kind = FSDP_KIND_LOCAL};
    fsdp_state *state = describe(t);
    fsdp_report *report;
    fsdp_status st = fsdp_save(&report, comm, path, state, &options, err);

    if (st == FSDP_OK && t->rank == 0)
        printf("saved %s, fingerprint %016" PRIx64 "\n", path,
               fsdp_report_summary(report)->fingerprint);
    fsdp_report_free(report);
    fsdp_state_free(state);
    return st;
}

static fsdp_status resume(trainer *t, fsdp_comm *comm, const char *path, fsdp_error *err)
{
    fsdp_state *state = describe(t);
    const fsdp_finding *note;
    fsdp_report *report;
    fsdp_status st = fsdp_load(&report, comm, path, state, NULL, err);

    fsdp_node_int(&t->step, fsdp_node_find(fsdp_state_root(state), "step"));
    if (st == FSDP_OK && t->rank == 0) {
        printf("resumed %s at step %" PRId64 " on %zu ranks\n", path, t->step, t->world_size);
        for (size_t i = 0; (note = fsdp_report_finding(report, i)); i++)
            printf("note: %s\n", note->message);
    }
    fsdp_report_free(report);
    fsdp_state_free(state);
    return st;
}

static void adam(trainer *t, const float *gradients, float scale)
{
    float correction1 = 1 - powf(BETA1, (float)t->step),
          correction2 = 1 - powf(BETA2, (float)t->step);

    for (size_t i = 0; i < t->slice; i++) {
        float g = gradients[i] * scale;

        t->exp_avg[i] = BETA1 * t->exp_avg[i] + (1 - BETA1) * g;
        t->exp_avg_sq[i] = BETA2 * t->exp_avg_sq[i] + (1 - BETA2) * g * g;
        t->weights[i] -= LEARNING_RATE * (t->exp_avg[i] / correction1) /
                         (sqrtf(t->exp_avg_sq[i] / correction2) + 1e-8F);
    }
}

static void take_step(trainer *t)
{
    float loss = 0, total = 0, scale = 1.0F / (float)(BATCH * t->world_size);

    MPI_Allgather(t->weights, (int)t->slice, MPI_FLOAT, t->gathered, (int)t->slice, MPI_FLOAT,
                  MPI_COMM_WORLD);
    memset(t->gradients, 0, t->slice * t->world_size * sizeof(float));
    for (int i = 0; i < BATCH; i++)
        loss += network_learn(t->gradients, t->gathered, &t->net, &t->rng);
    MPI_Reduce_scatter_block(MPI_IN_PLACE, t->gradients, (int)t->slice, MPI_FLOAT, MPI_SUM,
                             MPI_COMM_WORLD);
    t->step++;
    adam(t, t->gradients, scale);
    if (t->step == 1 || t->step % 50 == 0) {
        MPI_Reduce(&loss, &total, 1, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD);
        if (t->rank == 0)
            printf("step %3" PRId64 "  loss %.5f\n", t->step, total * scale);
    }
}

static void set_up(trainer *t, const fsdp_comm *comm)
{
    *t = (trainer){.rank = fsdp_comm_rank(comm), .world_size = fsdp_comm_world_size(comm)};
    network_describe(&t->net);
    t->rng = 1000 + t->rank;
    t->slice = (t->net.size + t->world_size - 1) / t->world_size;
    t->weights = calloc(t->slice * (3 + 2 * t->world_size), sizeof(float));
    if (!t->weights)
        abort();
    t->exp_avg = t->weights + t->slice;
    t->exp_avg_sq = t->exp_avg + t->slice;
    t->gathered = t->exp_avg_sq + t->slice;
    t->gradients = t->gathered + t->slice * t->world_size;
    network_initialise(t->gathered, &t->net);
    memcpy(t->weights, t->gathered + t->slice * t->rank, t->slice * sizeof(float));
}

static fsdp_status train(fsdp_comm *comm, int64_t last_step, const char *save_to,
                         const char *resume_from, fsdp_error *err)
{
    fsdp_status st = FSDP_OK;
    trainer t;

    set_up(&t, comm);
    if (resume_from)
        st = resume(&t, comm, resume_from, err);
    while (st == FSDP_OK && t.step < last_step)
        take_step(&t);
    if (st == FSDP_OK)
        st = save(&t, comm, save_to, err);
    free(t.weights);
    return st;
}

int main(int argc, char **argv)
{
    fsdp_comm *comm;
    fsdp_error err;
    fsdp_status st;

    if (argc != 3 && argc != 4) {
        fputs("usage: trainer LAST_STEP SAVE_TO [RESUME_FROM]\n", stderr);
        return 2;
    }
    MPI_Init(&argc, &argv);
    st = fsdp_comm_from_mpi(&comm, MPI_COMM_WORLD, &err);
    if (st == FSDP_OK)
        st = train(comm, strtoll(argv[1], NULL, 10), argv[2], argv[3], &err);
    /* Every rank has the same status, so one message is enough. */
    if (st != FSDP_OK && fsdp_comm_rank(comm) == 0)
        fprintf(stderr, "trainer: %s\n", err.message);
    fsdp_comm_free(comm);
    MPI_Finalize();
    return st == FSDP_OK ? 0 : 1;
}
