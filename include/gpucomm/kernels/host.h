/* The reduction kernels' twins, for host memory. */
#ifndef GPUCOMM_KERNELS_HOST_H
#define GPUCOMM_KERNELS_HOST_H

#include <string.h>

/* Inlining gives each kernel and step a loop of its own. */
#ifdef __OPTIMIZE__
#define HELPER static inline __attribute__((always_inline))
#else
#define HELPER static inline
#endif
#define UNROLLED
#define ROLLED
/* Keeps arithmetic between the changes of mode around the call. */
#define OUT_OF_LINE static __attribute__((noinline))

#include "gpucomm/kernels/reduction.h"

/* A thread may flush subnormals to zero, or round another way: PyTorch has a switch for it, and
 * loading a library built with -ffast-math does it unasked. */
#if defined(__x86_64__)
enum { UNUSUAL_MODES = 0xE040 };
typedef unsigned float_mode;
#define READ_MODE(mode) __asm__ volatile("stmxcsr %0" : "=m"(mode) : : "memory")
#define WRITE_MODE(mode) __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory")
#elif defined(__aarch64__)
enum { UNUSUAL_MODES = 0x1C00003 };
typedef gc_u64 float_mode;
#define READ_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode) : : "memory")
#define WRITE_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory")
#else
enum { UNUSUAL_MODES = 0 };
typedef unsigned float_mode;
#define READ_MODE(mode) (mode = 0)
#define WRITE_MODE(mode) (void)mode
#endif

#define IN_USUAL_MODE(call) \
    do { \
        float_mode found, usual; \
        READ_MODE(found); \
        usual = found & ~(float_mode)UNUSUAL_MODES; \
        if (usual != found) WRITE_MODE(usual); \
        call; \
        if (usual != found) WRITE_MODE(found); \
    } while (0)

HELPER void reduce_whole_vectors(gc_kernel kernel, unsigned step, const gc_reduction *job)
{
    for (gc_u64 offset = 0; offset + GC_VECTOR_BYTES <= job->nbytes; offset += GC_VECTOR_BYTES)
        reduce_vector(kernel, step, job, offset, GC_VECTOR_BYTES);
}

#define LOOP(kernel, step) \
    case kernel * GC_STEP_COUNT + step: reduce_whole_vectors(kernel, step, &job); break;
#define NUMBER_LOOPS(kernel) \
    LOOP(kernel, GC_SUM) LOOP(kernel, GC_PROD) LOOP(kernel, GC_MAX) LOOP(kernel, GC_MIN)
#define INTEGER_LOOPS(kernel) \
    NUMBER_LOOPS(kernel) LOOP(kernel, GC_SIGNED_MAX) LOOP(kernel, GC_SIGNED_MIN) \
    LOOP(kernel, GC_LAND) LOOP(kernel, GC_LOR) LOOP(kernel, GC_LXOR) \
    LOOP(kernel, GC_BAND) LOOP(kernel, GC_BOR) LOOP(kernel, GC_BXOR)

/* The job is a copy, so that no store can seem to change it. */
OUT_OF_LINE void reduce_all(gc_kernel kernel, gc_reduction job)
{
    switch (kernel * GC_STEP_COUNT + job.step) {
        INTEGER_LOOPS(GC_REDUCE_INT8)
        INTEGER_LOOPS(GC_REDUCE_INT16)
        INTEGER_LOOPS(GC_REDUCE_INT32)
        INTEGER_LOOPS(GC_REDUCE_INT64)
        NUMBER_LOOPS(GC_REDUCE_FLOAT16)
        NUMBER_LOOPS(GC_REDUCE_BFLOAT16)
        NUMBER_LOOPS(GC_REDUCE_FLOAT32)
        NUMBER_LOOPS(GC_REDUCE_FLOAT64)
        LOOP(GC_REDUCE_FLOAT32, GC_COMPLEX_PROD)
        LOOP(GC_REDUCE_FLOAT64, GC_COMPLEX_PROD)
    }
    unsigned tail = job.nbytes % GC_VECTOR_BYTES;
    if (tail != 0) reduce_vector(kernel, job.step, &job, job.nbytes - tail, tail);
}

/* -O2 vectorises only loops of a known length. */
enum { BATCH = 8 };

HELPER void widen_batch(int is_bfloat16, char *target, const char *source, size_t count)
{
    unsigned short narrow_values[BATCH] = {0};
    float wide_values[BATCH];
    memcpy(narrow_values, source, count * sizeof(short));
    for (int i = 0; i < BATCH; i++) wide_values[i] = widen(is_bfloat16, narrow_values[i]);
    memcpy(target, wide_values, count * sizeof(float));
}

HELPER void narrow_batch(int is_bfloat16, char *target, const char *source, size_t count)
{
    float wide_values[BATCH] = {0};
    unsigned short narrow_values[BATCH];
    memcpy(wide_values, source, count * sizeof(float));
    for (int i = 0; i < BATCH; i++) narrow_values[i] = narrow(is_bfloat16, wide_values[i]);
    memcpy(target, narrow_values, count * sizeof(short));
}

#define CONVERT_ALL(name, convert_batch, target_type, source_type) \
    OUT_OF_LINE void name(int is_bfloat16, char *target, const char *source, size_t count) \
    { \
        for (; count >= BATCH; count -= BATCH) { \
            if (is_bfloat16) \
                convert_batch(1, target, source, BATCH); \
            else \
                convert_batch(0, target, source, BATCH); \
            target += BATCH * sizeof(target_type); \
            source += BATCH * sizeof(source_type); \
        } \
        if (count != 0) convert_batch(is_bfloat16, target, source, count); \
    }

CONVERT_ALL(widen_all, widen_batch, float, short)
CONVERT_ALL(narrow_all, narrow_batch, short, float)

static inline void gc_reduce_on_host(gc_kernel kernel, const gc_reduction *job)
{
    IN_USUAL_MODE(reduce_all(kernel, *job));
}

/* Widening is exact in every mode. */
static inline void gc_widen_on_host(gc_element element, void *target, const void *source, size_t n)
{
    widen_all(element == GC_BFLOAT16, target, source, n);
}

static inline void gc_narrow_on_host(gc_element element, void *target, const void *source, size_t n)
{
    IN_USUAL_MODE(narrow_all(element == GC_BFLOAT16, target, source, n));
}

#endif
