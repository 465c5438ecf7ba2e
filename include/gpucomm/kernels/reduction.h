/* The arithmetic of reductions, 16 bytes at a time. The GPU, the emulator and the host all compile
 * this, and get the same bits. The includer defines HELPER, UNROLLED and ROLLED. `kernel` is
 * meant to be a constant wherever it is passed. */
#ifndef GPUCOMM_KERNELS_REDUCTION_H
#define GPUCOMM_KERNELS_REDUCTION_H

#include "gpucomm/kernels/floats.h"
#include "gpucomm/kernels/parameters.h"
#include "gpucomm/kernels/vector.h"

/* Widened 16-bit floats fill both parts, and all other elements the first. */
typedef struct { gc_vector first, second; } gc_operand;

#define STEP(step, field, result) \
    case step: \
        EACH_LANE(a.field) a.field[i] = result; \
        break;

/* Sums and products are unsigned, so they wrap; `1u` keeps narrow ones from becoming ints. */
#define COMBINE_INTEGERS(name, u, s) \
    HELPER gc_vector name(unsigned step, gc_vector a, gc_vector b) \
    { \
        switch (step) { \
            STEP(GC_SUM, u, a.u[i] + b.u[i]) \
            STEP(GC_PROD, u, 1u * a.u[i] * b.u[i]) \
            STEP(GC_MAX, u, a.u[i] > b.u[i] ? a.u[i] : b.u[i]) \
            STEP(GC_MIN, u, a.u[i] < b.u[i] ? a.u[i] : b.u[i]) \
            STEP(GC_SIGNED_MAX, s, a.s[i] > b.s[i] ? a.s[i] : b.s[i]) \
            STEP(GC_SIGNED_MIN, s, a.s[i] < b.s[i] ? a.s[i] : b.s[i]) \
            STEP(GC_LAND, u, (a.u[i] != 0) & (b.u[i] != 0)) \
            STEP(GC_LOR, u, (a.u[i] | b.u[i]) != 0) \
            STEP(GC_LXOR, u, (a.u[i] != 0) ^ (b.u[i] != 0)) \
            STEP(GC_BAND, u64, a.u64[i] & b.u64[i]) \
            STEP(GC_BOR, u64, a.u64[i] | b.u64[i]) \
            STEP(GC_BXOR, u64, a.u64[i] ^ b.u64[i]) \
        } \
        return a; \
    }

COMBINE_INTEGERS(combine_int8, u8, i8)
COMBINE_INTEGERS(combine_int16, u16, i16)
COMBINE_INTEGERS(combine_int32, u32, i32)
COMBINE_INTEGERS(combine_int64, u64, i64)

/* A NaN wins. Equal numbers differ at most in a zero's sign, which `merge` picks from the bits. */
#define EXTREME(f, u, beats, merge) \
    choose_##u(a.f[i] == b.f[i], a.u[i] merge b.u[i], \
               choose_##u((a.f[i] beats b.f[i]) | (a.f[i] != a.f[i]), a.u[i], b.u[i]))

#define COMBINE_FLOATS(name, f, u) \
    HELPER gc_vector name(unsigned step, gc_vector a, gc_vector b) \
    { \
        switch (step) { \
            STEP(GC_SUM, f, a.f[i] + b.f[i]) \
            STEP(GC_PROD, f, a.f[i] * b.f[i]) \
            STEP(GC_MAX, u, EXTREME(f, u, >, &)) \
            STEP(GC_MIN, u, EXTREME(f, u, <, |)) \
        } \
        return a; \
    }

COMBINE_FLOATS(combine_float32, f32, u32)
COMBINE_FLOATS(combine_float64, f64, u64)

#define MULTIPLY_COMPLEX(name, f, product) \
    HELPER gc_vector name(gc_vector a, gc_vector b) \
    { \
        gc_vector c; \
        UNROLLED for (unsigned re = 0; re < GC_VECTOR_BYTES / sizeof(c.f[0]); re += 2) { \
            unsigned im = re + 1; \
            c.f[re] = product(a.f[re], b.f[re]) - product(a.f[im], b.f[im]); \
            c.f[im] = product(a.f[re], b.f[im]) + product(a.f[im], b.f[re]); \
        } \
        return c; \
    }

MULTIPLY_COMPLEX(multiply_complex64, f32, unfused_product32)
MULTIPLY_COMPLEX(multiply_complex128, f64, unfused_product64)

HELPER int is_half(gc_kernel kernel)
{
    return kernel == GC_REDUCE_FLOAT16 || kernel == GC_REDUCE_BFLOAT16;
}

HELPER gc_operand to_operand(gc_kernel kernel, gc_vector stored)
{
    gc_operand operand = {stored, stored};
    if (is_half(kernel)) {
        EACH_LANE(stored.u32) {
            operand.first.f32[i] = widen(kernel == GC_REDUCE_BFLOAT16, stored.u32[i] & 0xFFFF);
            operand.second.f32[i] = widen(kernel == GC_REDUCE_BFLOAT16, stored.u32[i] >> 16);
        }
    }
    return operand;
}

HELPER gc_operand combine(gc_kernel kernel, unsigned step, gc_operand a, gc_operand b)
{
    switch (kernel) {
    case GC_REDUCE_INT8: a.first = combine_int8(step, a.first, b.first); break;
    case GC_REDUCE_INT16: a.first = combine_int16(step, a.first, b.first); break;
    case GC_REDUCE_INT32: a.first = combine_int32(step, a.first, b.first); break;
    case GC_REDUCE_INT64: a.first = combine_int64(step, a.first, b.first); break;
    case GC_REDUCE_FLOAT32:
        a.first = step == GC_COMPLEX_PROD ? multiply_complex64(a.first, b.first)
                                          : combine_float32(step, a.first, b.first);
        break;
    case GC_REDUCE_FLOAT64:
        a.first = step == GC_COMPLEX_PROD ? multiply_complex128(a.first, b.first)
                                          : combine_float64(step, a.first, b.first);
        break;
    default:
        a.first = combine_float32(step, a.first, b.first);
        a.second = combine_float32(step, a.second, b.second);
    }
    return a;
}

/* Processors disagree on which NaN an operation gives, so all become the same one. */
HELPER gc_vector to_stored(gc_kernel kernel, gc_operand total)
{
    gc_vector a = total.first;
    if (kernel == GC_REDUCE_FLOAT32) {
        EACH_LANE(a.u32) a.u32[i] = a.f32[i] != a.f32[i] ? FLOAT32_NAN : a.u32[i];
    } else if (kernel == GC_REDUCE_FLOAT64) {
        EACH_LANE(a.u64) a.u64[i] = a.f64[i] != a.f64[i] ? FLOAT64_NAN : a.u64[i];
    } else if (is_half(kernel)) {
        EACH_LANE(a.u32) {
            a.u32[i] = narrow(kernel == GC_REDUCE_BFLOAT16, total.first.f32[i]) |
                       narrow(kernel == GC_REDUCE_BFLOAT16, total.second.f32[i]) << 16;
        }
    }
    return a;
}

HELPER gc_u64 address_of_operand(const gc_reduction *job, int index)
{
    if (index < GC_MAX_LISTED) return job->operands[index];
    return index == job->own_index ? job->own : job->first + index * job->stride;
}

HELPER gc_operand load_operand(
    gc_kernel kernel, const gc_reduction *job, int index, gc_u64 offset, unsigned nbytes)
{
    gc_u64 address = address_of_operand(job, index) + offset;
    if (is_half(kernel) && job->operands_are_wide) {
        gc_operand wide = {load_vector(address + offset, GC_VECTOR_BYTES),
                           load_vector(address + offset + GC_VECTOR_BYTES, GC_VECTOR_BYTES)};
        return wide;
    }
    return to_operand(kernel, load_vector(address, nbytes));
}

HELPER void store_total(
    gc_kernel kernel, const gc_reduction *job, gc_u64 offset, unsigned nbytes, gc_operand total)
{
    if (is_half(kernel) && job->target_is_wide) {
        gc_u64 address = job->targets[0] + 2 * offset;
        store_vector(address, GC_VECTOR_BYTES, total.first);
        store_vector(address + GC_VECTOR_BYTES, GC_VECTOR_BYTES, total.second);
        return;
    }
    gc_vector stored = to_stored(kernel, total);
    ROLLED for (int index = 0; index < job->target_count; index++)
        store_vector(job->targets[index] + offset, nbytes, stored);
}

/* Every load comes before the stores, so a target may be one of the operands. */
HELPER void reduce_vector(
    gc_kernel kernel, unsigned step, const gc_reduction *job, gc_u64 offset, unsigned nbytes)
{
    gc_operand total = load_operand(kernel, job, 0, offset, nbytes);
    ROLLED for (int index = 1; index < job->count; index++)
        total = combine(kernel, step, total, load_operand(kernel, job, index, offset, nbytes));
    store_total(kernel, job, offset, nbytes, total);
}

#endif
