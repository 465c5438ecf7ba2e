/* Every kernel. After a change here or to its headers, run ci/ptx to make kernels.ptx anew.
 *
 * The emulator compiles this file as C, with its own versions of the macros below, and runs one
 * thread after another. So kernels are grid-stride loops whose threads never meet, and they reach
 * memory only through AT. */
#include "gpucomm/kernels/parameters.h"

#ifdef __CUDACC__
#define KERNEL(name, type) extern "C" __global__ void name(const type parameters)
#define HELPER static __device__ __forceinline__
#define THREAD_INDEX ((gc_u64)blockIdx.x * blockDim.x + threadIdx.x)
#define THREAD_COUNT ((gc_u64)gridDim.x * blockDim.x)
#define AT(type, address) (*(type *)__cvta_global_to_generic(address))
#define HIGH_PRODUCT(a, b) __umul64hi(a, b)
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
typedef ulonglong2 sixteen_bytes;
#endif

#include "gpucomm/kernels/reduction.h"

HELPER gc_u64 divide(gc_u64 dividend, gc_divisor divisor)
{
    return (HIGH_PRODUCT(dividend, divisor.multiplier) + dividend) >> divisor.shift;
}

/* Returns `*index` modulo the count, and leaves the quotient there. */
HELPER gc_u64 split_off(gc_u64 *index, gc_divisor count)
{
    gc_u64 whole = *index;
    *index = divide(whole, count);
    return whole - *index * count.value;
}

/* Where a unit of an irregular item lies, from the item's first byte. */
HELPER gc_u64 offset_in_item(gc_move move, gc_u64 unit)
{
    gc_u64 run = unit, into_run;
    if (move.run_units.value != 0) {
        into_run = split_off(&run, move.run_units) * move.width;
    } else {
        gc_u64 starts = move.table + 8 * move.run_count, position = unit * move.width;
        gc_u64 beyond = move.run_count;
        for (run = 0; beyond - run > 1;) {
            gc_u64 middle = (run + beyond) / 2;
            if (AT(gc_u64, starts + 8 * middle) <= position)
                run = middle;
            else
                beyond = middle;
        }
        into_run = position - AT(gc_u64, starts + 8 * run);
    }
    return AT(gc_u64, move.table + 8 * run) + into_run;
}

/* Takes the irregular item's share out of `*index`. */
HELPER gc_u64 address_in_first_item(gc_move move, gc_u64 *index)
{
    if (move.table == 0) return move.first;
    return move.first + offset_in_item(move, split_off(index, move.item_units));
}

/* All threads take the same branches, which cost little beside the load that follows. */
HELPER void move_unit(gc_move move, gc_u64 unit, gc_u64 strided)
{
    gc_u64 packed = move.packed + unit * move.width;
    gc_u64 to = move.unpack ? strided : packed, from = move.unpack ? packed : strided;
    switch (move.width) {
    case 16: AT(sixteen_bytes, to) = AT(sixteen_bytes, from); break;
    case 8: AT(gc_u64, to) = AT(gc_u64, from); break;
    case 4: AT(unsigned, to) = AT(unsigned, from); break;
    case 2: AT(unsigned short, to) = AT(unsigned short, from); break;
    default: AT(unsigned char, to) = AT(unsigned char, from);
    }
}

#define MOVE_KERNEL(name, type, loop_style, most_axes) \
    KERNEL(name, type) \
    { \
        const gc_move move = parameters.move; \
        ROLLED for (gc_u64 unit = THREAD_INDEX; unit < move.units; unit += THREAD_COUNT) { \
            gc_u64 index = move.skipped + unit, address = address_in_first_item(move, &index); \
            loop_style for (unsigned i = 0; i < most_axes; i++) { \
                if (i == move.axis_count) break; \
                const gc_axis axis = parameters.axes[i]; \
                address += split_off(&index, axis.count) * axis.stride; \
            } \
            move_unit(move, unit, address + index * move.outer_stride); \
        } \
    }

MOVE_KERNEL(gc_move_few_axes, gc_few_axes, UNROLLED, GC_FEW_AXES)
MOVE_KERNEL(gc_move_many_axes, gc_many_axes, ROLLED, GC_MANY_AXES)

#define REDUCTION_KERNEL(number, name, type) \
    KERNEL(name, type) \
    { \
        gc_u64 offset = THREAD_INDEX * GC_VECTOR_BYTES; \
        ROLLED for (; offset < parameters.nbytes; offset += THREAD_COUNT * GC_VECTOR_BYTES) { \
            gc_u64 left = parameters.nbytes - offset; \
            if (left > GC_VECTOR_BYTES) left = GC_VECTOR_BYTES; \
            reduce_vector(number, parameters, offset, left); \
        } \
    }

GC_REDUCTION_KERNELS(REDUCTION_KERNEL)
