/* Atomics, a clock and assertions for Cython code that runs without the GIL. */
#ifndef GPUCOMM_THREADS_H
#define GPUCOMM_THREADS_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* Set in test builds. Elsewhere the compiler drops every assertion. */
#ifndef GPUCOMM_ASSERTIONS
#define GPUCOMM_ASSERTIONS 0
#endif

static inline void gc_abort(const char *text, const char *more)
{
    fprintf(stderr, "gpucomm: %s%s\n", text, more);
    abort();
}

#define gc_assert(holds, rule) \
    (GPUCOMM_ASSERTIONS && !(holds) ? gc_abort("an invariant is broken: ", rule) : (void)0)

static inline int64_t gc_load(const int64_t *cell) { return __atomic_load_n(cell, __ATOMIC_SEQ_CST); }

static inline void gc_store(int64_t *cell, int64_t value)
{
    __atomic_store_n(cell, value, __ATOMIC_SEQ_CST);
}

/* For a store that only has to come after this thread's earlier writes. It costs no more than a
 * plain one on x86, where gc_store takes a bus lock. */
static inline void gc_publish(int64_t *cell, int64_t value)
{
    __atomic_store_n(cell, value, __ATOMIC_RELEASE);
}

/* Returns the new value. */
static inline int64_t gc_add(int64_t *cell, int64_t amount)
{
    return __atomic_add_fetch(cell, amount, __ATOMIC_SEQ_CST);
}

/* Returns the old value. */
static inline int64_t gc_exchange(int64_t *cell, int64_t value)
{
    return __atomic_exchange_n(cell, value, __ATOMIC_SEQ_CST);
}

static inline double gc_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif
