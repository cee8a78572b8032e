/* Starting the library's own threads. */
#ifndef FSDP_UTIL_THREAD_H
#define FSDP_UTIL_THREAD_H

#include <pthread.h>
#include <stdbool.h>

/* Starts a thread that leaves all signals to the host's own. False if the system refuses. */
bool fsdp_thread_start(pthread_t *thread, void *(*body)(void *), void *context);

#endif
