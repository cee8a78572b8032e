/* Loops that the compiler turns into vector instructions. */
#ifndef FSDP_UTIL_VECTOR_H
#define FSDP_UTIL_VECTOR_H

#include <stddef.h>
#include <stdint.h> /* for __GLIBC__ */

/* Builds a static function twice, and has the loader pick the copy for this CPU. Both give the same
 * bits. ThreadSanitizer is not ready when the loader picks. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define FSDP_FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FSDP_FOR_EACH_CPU
#endif

/* A sum that is kept in this many parts can be vectorised without changing its order. */
#define FSDP_LANES 8

/* Unrolled early, this loop would be left to the weaker of GCC's two vectorisers. */
#define FSDP_EACH_LANE(i) _Pragma("GCC unroll 1") for (size_t i = 0; (i) < FSDP_LANES; (i)++)

#endif
