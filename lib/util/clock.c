#include "util/clock.h"

#include <math.h>
#include <sched.h>
#include <time.h>

/* A copy of a window takes tens of microseconds, and a training step perhaps seconds. */
#define HOT_SECONDS 0.0005
#define LONGEST_NAP_SECONDS 0.001

double fsdp_seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void fsdp_pause(double start)
{
    double waited = fsdp_seconds() - start, nap = fmin(waited / 16, LONGEST_NAP_SECONDS);

    if (waited < HOT_SECONDS)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)(nap * 1e9)}, NULL);
}
