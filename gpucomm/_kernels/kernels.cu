/* Every kernel. After a change here or to its headers, run ci/ptx to make kernels.ptx anew.
 *
 * The emulator compiles this file as C, with its own versions of the macros below, and runs one
 * thread after another. So kernels are grid-stride loops whose threads never meet, and they reach
 * memory only through LOAD and STORE. */
#include "gpucomm/kernels/parameters.h"

#ifdef __CUDACC__
#define KERNEL(name, type) \
    extern "C" __global__ __launch_bounds__(256, 4) void name(const type by_value)
#define PARAMETERS (&by_value)
#define HELPER static __device__ __forceinline__
#define THREAD_INDEX ((gc_u64)blockIdx.x * blockDim.x + threadIdx.x)
#define THREAD_COUNT ((gc_u64)gridDim.x * blockDim.x)
#define LOAD(type, address) (*(const type *)__cvta_global_to_generic(address))
#define STORE(type, address, value) (*(type *)__cvta_global_to_generic(address) = (value))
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
            if (LOAD(gc_u64, starts + 8 * middle) <= position)
                run = middle;
            else
                beyond = middle;
        }
        into_run = position - LOAD(gc_u64, starts + 8 * run);
    }
    return LOAD(gc_u64, move.table + 8 * run) + into_run;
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
    case 16: STORE(sixteen_bytes, to, LOAD(sixteen_bytes, from)); break;
    case 8: STORE(gc_u64, to, LOAD(gc_u64, from)); break;
    case 4: STORE(unsigned, to, LOAD(unsigned, from)); break;
    case 2: STORE(unsigned short, to, LOAD(unsigned short, from)); break;
    default: STORE(unsigned char, to, LOAD(unsigned char, from));
    }
}

#define MOVE_KERNEL(name, type, loop_style, most_axes) \
    KERNEL(name, type) \
    { \
        const gc_move move = PARAMETERS->move; \
        ROLLED for (gc_u64 unit = THREAD_INDEX; unit < move.units; unit += THREAD_COUNT) { \
            gc_u64 index = move.skipped + unit, address = address_in_first_item(move, &index); \
            loop_style for (unsigned i = 0; i < most_axes; i++) { \
                if (i == move.axis_count) break; \
                const gc_axis axis = PARAMETERS->axes[i]; \
                address += split_off(&index, axis.count) * axis.stride; \
            } \
            move_unit(move, unit, address + index * move.outer_stride); \
        } \
    }

MOVE_KERNEL(gc_move_few_axes, gc_few_axes, UNROLLED, GC_FEW_AXES)
MOVE_KERNEL(gc_move_many_axes, gc_many_axes, ROLLED, GC_MANY_AXES)

/* The vector that starts `shift` bytes into the first of two, from 1 to 15. */
HELPER gc_vector straddling(gc_vector first, gc_vector second, unsigned shift)
{
    gc_u64 low = shift < 8 ? first.u64[0] : first.u64[1];
    gc_u64 middle = shift < 8 ? first.u64[1] : second.u64[0];
    gc_u64 high = shift < 8 ? second.u64[0] : second.u64[1];
    unsigned bits = shift % 8 * 8;
    first.u64[0] = low >> bits | middle << 1 << (63 - bits);
    first.u64[1] = middle >> bits | high << 1 << (63 - bits);
    return first;
}

/* Stores are aligned. So are loads: a source that is out of step takes two for each vector, of
 * which the next thread makes one too. */
HELPER void copy_part(gc_copy copy, gc_u64 thread)
{
    enum { VECTORS = GC_LOADS / 2 };
    unsigned shift = (copy.source - copy.target) % GC_VECTOR_BYTES;
    gc_u64 margin = shift ? GC_VECTOR_BYTES : 0; /* keeps those loads inside the source */
    gc_u64 head = -copy.target % GC_VECTOR_BYTES + margin, body = 0;
    if (copy.nbytes > head + margin)
        body = (copy.nbytes - head - margin) / GC_VECTOR_BYTES * GC_VECTOR_BYTES;
    gc_u64 byte = thread < head ? thread : thread + body;
    if (byte < copy.nbytes)
        STORE(unsigned char, copy.target + byte, LOAD(unsigned char, copy.source + byte));

    gc_u64 source = copy.source + head - shift, stride = (gc_u64)copy.threads * GC_VECTOR_BYTES;
    ROLLED for (gc_u64 start = thread * GC_VECTOR_BYTES; start < body; start += VECTORS * stride) {
        gc_vector first[VECTORS] = {{{0}}}, second[VECTORS] = {{{0}}};
        UNROLLED for (int i = 0; i < VECTORS; i++) {
            gc_u64 at = start + i * stride;
            if (at < body) first[i] = load_aligned(source + at);
            if (at < body && shift) second[i] = load_aligned(source + at + GC_VECTOR_BYTES);
        }
        UNROLLED for (int i = 0; i < VECTORS; i++) {
            gc_u64 at = start + i * stride;
            if (shift) first[i] = straddling(first[i], second[i], shift);
            if (at < body) store_aligned(copy.target + head + at, first[i]);
        }
    }
}

KERNEL(gc_copy_many, gc_copies)
{
    ROLLED for (unsigned i = 0; i < PARAMETERS->count; i++) {
        gc_u64 thread = THREAD_INDEX - PARAMETERS->copies[i].first_thread;
        if (thread < PARAMETERS->copies[i].threads) {
            copy_part(PARAMETERS->copies[i], thread);
            break;
        }
    }
}

/* A warp takes a tile at a time, and makes all its loads before it uses any: so it waits for all
 * peers at once. A register cannot be picked at run time, so each vector moves up in its turn. */
HELPER void reduce_body(gc_kernel kernel, const gc_reduction *job)
{
    const unsigned bits = job->operand_bits, mask = (1u << bits) - 1;
    const gc_u64 tile = (GC_LOADS >> bits) * GC_ROW_BYTES, end = job->head + job->body;
    gc_u64 start = THREAD_INDEX / GC_WARP * tile + THREAD_INDEX % GC_WARP * GC_VECTOR_BYTES;
    gc_operand total = {{{0}}, {{0}}};
    int base = 0;
    ROLLED for (start += job->head; start < end;) {
        gc_vector loaded[GC_LOADS] = {{{0}}};
        UNROLLED for (unsigned load = 0; load < GC_LOADS; load++) {
            int index = base + (load & mask);
            gc_u64 at = start + (load >> bits) * GC_ROW_BYTES;
            if (index < job->count) loaded[load] = load_aligned(job->operands[index] + at);
        }
        ROLLED for (unsigned load = 0; load < GC_LOADS; load++) {
            int index = base + (load & mask);
            gc_u64 at = start + (load >> bits) * GC_ROW_BYTES;
            if (index < job->count) {
                gc_operand operand = to_operand(kernel, loaded[0]);
                total = index == 0 ? operand : combine(kernel, job->step, total, operand);
            }
            if (index == job->count - 1) store_total(kernel, job, at, GC_VECTOR_BYTES, total);
            UNROLLED for (int i = 0; i < GC_LOADS - 1; i++) loaded[i] = loaded[i + 1];
        }
        base += GC_LOADS;
        if (base >= job->count) base = 0, start += THREAD_COUNT / GC_WARP * tile;
    }
}

/* The head, and all that follows the body. The last threads take it, as the least busy. */
HELPER void reduce_rest(gc_kernel kernel, const gc_reduction *job)
{
    gc_u64 start = job->head + job->body - (job->head ? GC_VECTOR_BYTES : 0);
    ROLLED for (gc_u64 vector = THREAD_COUNT - 1 - THREAD_INDEX;; vector += THREAD_COUNT) {
        int is_head = job->head && vector == 0;
        gc_u64 offset = is_head ? 0 : start + vector * GC_VECTOR_BYTES;
        if (offset >= job->nbytes) break;
        gc_u64 left = is_head ? job->head : job->nbytes - offset;
        if (left > GC_VECTOR_BYTES) left = GC_VECTOR_BYTES;
        reduce_vector(kernel, job->step, job, offset, left);
    }
}

#define REDUCTION_KERNEL(number, name, type) \
    KERNEL(name, type) \
    { \
        reduce_rest(number, PARAMETERS); \
        reduce_body(number, PARAMETERS); \
    }

GC_REDUCTION_KERNELS(REDUCTION_KERNEL)
