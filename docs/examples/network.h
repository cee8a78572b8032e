/* The model of the example: a residual network that learns a smooth function of four inputs. Its
 * parameters lie end to end in one flat vector. Nothing here knows of ranks or checkpoints. */
#ifndef EXAMPLE_NETWORK_H
#define EXAMPLE_NETWORK_H

#include <stddef.h>
#include <stdint.h>

enum {
    INPUTS = 4,
    WIDTH = 31,
    LAYERS = 4,
    PARAMETER_COUNT =
        2 * (LAYERS + 2) /* a weight and a bias for each layer, the stem and the head */
};

typedef struct {
    char name[32];
    size_t ndim;
    uint64_t shape[2];
    size_t offset; /* in the flat vector */
} parameter;

typedef struct {
    parameter parameters[PARAMETER_COUNT];
    size_t size; /* of the flat vector */
} network;

void network_describe(network *net);
void network_initialise(float *weights, const network *net);

/* Draws one example from `rng`, adds its gradient to `gradients`, and returns its loss. */
float network_learn(float *gradients, const float *weights, const network *net, uint64_t *rng);

#endif
