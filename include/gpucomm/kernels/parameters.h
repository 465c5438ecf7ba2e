/* The kernels, and the one structure that each takes by value. The launcher, the CUDA source and
 * the emulator all read this, so it is C and C++ at once, and includes nothing. */
#ifndef GPUCOMM_KERNELS_PARAMETERS_H
#define GPUCOMM_KERNELS_PARAMETERS_H

typedef unsigned long long gc_u64;

/* A GPU has no 64-bit divide, so the host turns each divisor into a multiply and a shift. */
typedef struct { gc_u64 value, multiplier; unsigned shift; } gc_divisor;

/* Offsets and strides are two's complement: sums of them wrap to the right address. */
typedef struct { gc_divisor count; gc_u64 stride; } gc_axis;

/* A copy between a layout and packed bytes, in units of `width` bytes. A unit's index is split
 * over the irregular item if there is one, then over the axes, innermost first. What is left
 * counts steps of `outer_stride`. */
typedef struct {
    gc_u64 first;          /* the address of the layout's unit 0 */
    gc_u64 packed;         /* the address of the first unit that moves */
    gc_u64 skipped, units; /* how many units lie before that one, and how many move */
    gc_u64 outer_stride;
    unsigned width, unpack, axis_count;
    /* An irregular item's table: `run_count` offsets, then as many starts. Else zero. */
    gc_u64 table, run_count;
    gc_divisor item_units;
    gc_divisor run_units; /* its value is zero unless all runs are equally long */
} gc_move;

/* A launch costs more the more bytes its parameters take. */
enum { GC_FEW_AXES = 3, GC_MANY_AXES = 64 };
typedef struct { gc_move move; gc_axis axes[GC_FEW_AXES]; } gc_few_axes;
typedef struct { gc_move move; gc_axis axes[GC_MANY_AXES]; } gc_many_axes;

typedef enum {
    GC_SUM, GC_PROD, GC_MAX, GC_MIN, GC_LAND, GC_LOR, GC_LXOR, GC_BAND, GC_BOR, GC_BXOR
} gc_operator;

typedef enum {
    GC_INT8, GC_UINT8, GC_INT16, GC_UINT16, GC_INT32, GC_UINT32, GC_INT64, GC_UINT64,
    GC_FLOAT16, GC_BFLOAT16, GC_FLOAT32, GC_FLOAT64, GC_COMPLEX64, GC_COMPLEX128, GC_BOOL
} gc_element;

/* A step is an operator or one of these, which let a kernel serve several types of element. */
enum { GC_SIGNED_MAX = GC_BXOR + 1, GC_SIGNED_MIN, GC_COMPLEX_PROD, GC_STEP_COUNT };

/* A thread has GC_LOADS loads of a vector in flight. One load of a whole warp reads a row. */
enum { GC_VECTOR_BYTES = 16, GC_LOADS = 8, GC_WARP = 32, GC_ROW_BYTES = GC_WARP * GC_VECTOR_BYTES };

/* The addresses that one launch can list, and so the ranks of a node that it can serve. */
enum { GC_MAX_LISTED = 32 };

/* Combines `count` operands of `nbytes` each, in order, and writes the result to every target. An
 * operand past those that are listed lies at `first + i * stride`, except that number `own_index`
 * lies at `own`. Wide data is 16-bit floats on their way through a reduction in two stages: a
 * gc_operand for every vector, whole even at the tail. */
typedef struct {
    gc_u64 first, stride, own, nbytes;
    /* After `head` bytes every operand is aligned. The `body` that follows is whole tiles. */
    gc_u64 head, body;
    int count, own_index, target_count;
    unsigned step, operands_are_wide, target_is_wide;
    /* These low bits of a load's number pick its operand, and the others its row of a tile. */
    unsigned operand_bits;
    gc_u64 operands[GC_MAX_LISTED], targets[GC_MAX_LISTED];
} gc_reduction;

/* Each copy has threads of its own, at least GC_COPY_THREADS, so all links are busy at once. */
enum { GC_COPY_THREADS = 64 };
typedef struct { gc_u64 target, source, nbytes; unsigned first_thread, threads; } gc_copy;
typedef struct { gc_u64 count; gc_copy copies[GC_MAX_LISTED]; } gc_copies;

/* X(number, entry name, parameter type) */
#define GC_REDUCTION_KERNELS(X) \
    X(GC_REDUCE_INT8, gc_reduce_int8, gc_reduction) \
    X(GC_REDUCE_INT16, gc_reduce_int16, gc_reduction) \
    X(GC_REDUCE_INT32, gc_reduce_int32, gc_reduction) \
    X(GC_REDUCE_INT64, gc_reduce_int64, gc_reduction) \
    X(GC_REDUCE_FLOAT16, gc_reduce_float16, gc_reduction) \
    X(GC_REDUCE_BFLOAT16, gc_reduce_bfloat16, gc_reduction) \
    X(GC_REDUCE_FLOAT32, gc_reduce_float32, gc_reduction) \
    X(GC_REDUCE_FLOAT64, gc_reduce_float64, gc_reduction)
#define GC_KERNELS(X) \
    X(GC_MOVE_FEW_AXES, gc_move_few_axes, gc_few_axes) \
    X(GC_MOVE_MANY_AXES, gc_move_many_axes, gc_many_axes) \
    X(GC_COPY_MANY, gc_copy_many, gc_copies) \
    GC_REDUCTION_KERNELS(X)

#define GC_NUMBER_KERNEL(number, name, type) number,
typedef enum { GC_KERNELS(GC_NUMBER_KERNEL) GC_KERNEL_COUNT } gc_kernel;

#ifndef __CUDACC__

#define GC_NAME_KERNEL(number, name, type) #name,
static inline const char *gc_kernel_name(gc_kernel kernel)
{
    static const char *const names[] = {GC_KERNELS(GC_NAME_KERNEL)};
    return names[kernel];
}

/* For a value from 1 to 2^63, and dividends under 2^63. The true multiplier has 65 bits; the top
 * one is left out, and the kernel adds the dividend for it. */
static inline gc_divisor gc_divide_by(gc_u64 value)
{
    unsigned shift = value > 1 ? 64 - __builtin_clzll(value - 1) : 0;
    unsigned __int128 excess = (1ull << shift) - value;
    return (gc_divisor){value, (gc_u64)((excess << 64) / value) + 1, shift};
}

#endif

#endif
