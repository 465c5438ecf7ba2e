/* Floating-point steps that the GPU and the host spell differently, with equal results. The
 * includer defines HELPER. A 16-bit float travels as the low bits of an unsigned. */
#ifndef GPUCOMM_KERNELS_FLOATS_H
#define GPUCOMM_KERNELS_FLOATS_H

#include "gpucomm/kernels/parameters.h"

#define FLOAT16_NAN 0x7E00u
#define BFLOAT16_NAN 0x7FC0u
#define FLOAT32_NAN 0x7FC00000u
#define FLOAT64_NAN 0x7FF8000000000000ull

#ifdef __CUDACC__

HELPER unsigned bits_of(float value) { return __float_as_uint(value); }
HELPER float float_of(unsigned bits) { return __uint_as_float(bits); }

/* A product that is rounded before it is added to anything. */
HELPER float unfused_product32(float a, float b) { return __fmul_rn(a, b); }
HELPER double unfused_product64(double a, double b) { return __dmul_rn(a, b); }

HELPER unsigned choose_u32(bool condition, unsigned yes, unsigned no)
{
    return condition ? yes : no;
}

HELPER gc_u64 choose_u64(bool condition, gc_u64 yes, gc_u64 no) { return condition ? yes : no; }

HELPER float widen_float16(unsigned bits)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

HELPER unsigned round_to_float16(float value)
{
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#else

#if __FINITE_MATH_ONLY__
#error "gpucomm's reductions need IEEE arithmetic: build without -ffast-math and -Ofast"
#endif

typedef union { float value; unsigned bits; } gc_float_bits;
HELPER unsigned bits_of(float value) { return (gc_float_bits){.value = value}.bits; }
HELPER float float_of(unsigned bits) { return (gc_float_bits){.bits = bits}.value; }

/* Unlike a pragma or a flag, `volatile` binds every compiler and its vectoriser. */
HELPER float unfused_product32(float a, float b)
{
    volatile float product = a * b;
    return product;
}

HELPER double unfused_product64(double a, double b)
{
    volatile double product = a * b;
    return product;
}

/* Masks, where `?:` would become a branch and keep the loop around it from vectorising. */
HELPER unsigned choose_u32(int condition, unsigned yes, unsigned no)
{
    return (yes & -condition) | (no & ~-condition);
}

HELPER gc_u64 choose_u64(long long condition, gc_u64 yes, gc_u64 no)
{
    return (yes & -condition) | (no & ~-condition);
}

/* float32 has 13 more bits of fraction, and an exponent bias that is larger by 112. */
HELPER float widen_float16(unsigned bits)
{
    int magnitude = bits & 0x7FFF;
    unsigned normal = (magnitude << 13) + choose_u32(magnitude >= 0x7C00, 224 << 23, 112 << 23);
    unsigned subnormal = bits_of(magnitude * 0x1p-24f);
    return float_of((bits & 0x8000) << 16 | choose_u32(magnitude < 0x400, subnormal, normal));
}

HELPER unsigned round_to_float16(float value)
{
    unsigned bits = bits_of(value);
    int magnitude = bits & 0x7FFFFFFF;
    unsigned normal = (magnitude - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    /* The last place of 0.5 is float16's smallest step, so the sum does the rounding. */
    unsigned subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    unsigned finite = choose_u32(magnitude < (int)bits_of(0x1p-14f), subnormal, normal);
    return (bits >> 16 & 0x8000) | choose_u32(magnitude >= (int)bits_of(0x1p16f), 0x7C00, finite);
}

#endif

HELPER float widen(int is_bfloat16, unsigned bits)
{
    return is_bfloat16 ? float_of(bits << 16) : widen_float16(bits);
}

/* To the nearest, and to even on a tie. The GPU's own bfloat16 conversion would need sm_80. */
HELPER unsigned narrow(int is_bfloat16, float value)
{
    unsigned bits = bits_of(value);
    if (is_bfloat16)
        return choose_u32(value != value, BFLOAT16_NAN, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    return choose_u32(value != value, FLOAT16_NAN, round_to_float16(value));
}

#endif
