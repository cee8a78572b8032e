#include "network.h"

#include <math.h>
#include <stdio.h>

/* A linear congruential generator; uniform in [-1, 1). */
static float draw(uint64_t *rng)
{
    *rng = *rng * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (float)(*rng >> 40) / (float)(1 << 23) - 1;
}

static void add_linear(network *net, size_t index, const char *name, size_t outputs, size_t inputs)
{
    parameter *weight = &net->parameters[2 * index], *bias = weight + 1;

    *weight = (parameter){.ndim = 2, .shape = {outputs, inputs}, .offset = net->size};
    *bias = (parameter){.ndim = 1, .shape = {outputs}, .offset = net->size + outputs * inputs};
    snprintf(weight->name, sizeof weight->name, "%s.weight", name);
    snprintf(bias->name, sizeof bias->name, "%s.bias", name);
    net->size = bias->offset + outputs;
}

void network_describe(network *net)
{
    net->size = 0;
    add_linear(net, 0, "stem", WIDTH, INPUTS);
    for (size_t i = 0; i < LAYERS; i++) {
        char name[16];

        snprintf(name, sizeof name, "layers.%zu", i);
        add_linear(net, 1 + i, name, WIDTH, WIDTH);
    }
    add_linear(net, 1 + LAYERS, "head", 1, WIDTH);
}

void network_initialise(float *weights, const network *net)
{
    uint64_t rng = 1;

    for (size_t i = 0; i < net->size; i++)
        weights[i] = 0.15F * draw(&rng);
}

/* `p` is a weight, and its bias follows it. */
static void forward(float *y, const float *x, const float *weights, const parameter *p)
{
    for (size_t row = 0; row < p->shape[0]; row++) {
        y[row] = weights[p[1].offset + row];
        for (size_t column = 0; column < p->shape[1]; column++)
            y[row] += weights[p->offset + row * p->shape[1] + column] * x[column];
    }
}

/* Adds to `gradients` and to `dx`. */
static void backward(float *gradients, float *dx, const float *dy, const float *x,
                     const float *weights, const parameter *p)
{
    for (size_t row = 0; row < p->shape[0]; row++) {
        gradients[p[1].offset + row] += dy[row];
        for (size_t column = 0; column < p->shape[1]; column++) {
            size_t at = p->offset + row * p->shape[1] + column;

            gradients[at] += dy[row] * x[column];
            dx[column] += dy[row] * weights[at];
        }
    }
}

float network_learn(float *gradients, const float *weights, const network *net, uint64_t *rng)
{
    const parameter *stem = net->parameters, *head = &net->parameters[PARAMETER_COUNT - 2];
    float x[WIDTH] = {0}, hidden[LAYERS + 1][WIDTH] = {{0}}, activation[LAYERS][WIDTH] = {{0}};
    float y[WIDTH] = {0}, d_hidden[WIDTH] = {0}, d_inner[WIDTH];

    for (size_t i = 0; i < INPUTS; i++)
        x[i] = draw(rng);
    forward(hidden[0], x, weights, stem);
    for (size_t layer = 0; layer < LAYERS; layer++) {
        forward(activation[layer], hidden[layer], weights, stem + 2 * (layer + 1));
        for (size_t i = 0; i < WIDTH; i++) {
            activation[layer][i] = tanhf(activation[layer][i]);
            hidden[layer + 1][i] = hidden[layer][i] + activation[layer][i];
        }
    }
    forward(y, hidden[LAYERS], weights, head);
    y[0] -= sinf(2 * x[0]) + x[1] * x[2] - x[3] / 2;

    backward(gradients, d_hidden, y, hidden[LAYERS], weights, head);
    for (size_t layer = LAYERS; layer-- > 0;) {
        for (size_t i = 0; i < WIDTH; i++)
            d_inner[i] = d_hidden[i] * (1 - activation[layer][i] * activation[layer][i]);
        backward(gradients, d_hidden, d_inner, hidden[layer], weights, stem + 2 * (layer + 1));
    }
    backward(gradients, d_inner, d_hidden, x, weights, stem);
    return y[0] * y[0] / 2;
}
