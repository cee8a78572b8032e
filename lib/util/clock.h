/* Measuring and passing time. */
#ifndef FSDP_UTIL_CLOCK_H
#define FSDP_UTIL_CLOCK_H

/* Seconds on a clock that never jumps. */
double fsdp_seconds(void);

/* Between two looks at something that has been awaited since `start`. */
void fsdp_pause(double start);

#endif
