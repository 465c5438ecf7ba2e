/* Sixteen bytes, as elements of any type. Loading and storing take any address, and touch only its
 * first `nbytes`, from 1 to 16. The includer defines HELPER, UNROLLED and ROLLED; a kernel also
 * LOAD and STORE. */
#ifndef GPUCOMM_KERNELS_VECTOR_H
#define GPUCOMM_KERNELS_VECTOR_H

#include "gpucomm/kernels/parameters.h"

typedef union {
    unsigned char u8[16];
    unsigned short u16[8];
    unsigned u32[4];
    gc_u64 u64[2];
    signed char i8[16];
    short i16[8];
    int i32[4];
    long long i64[2];
    float f32[4];
    double f64[2];
} gc_vector;

#define EACH_LANE(lanes) UNROLLED for (unsigned i = 0; i < GC_VECTOR_BYTES / sizeof(lanes[0]); i++)

#ifdef LOAD

typedef union { gc_vector vector; sixteen_bytes whole; } aligned_vector;

HELPER gc_vector load_aligned(gc_u64 address)
{
    aligned_vector loaded;
    loaded.whole = LOAD(sixteen_bytes, address);
    return loaded.vector;
}

HELPER void store_aligned(gc_u64 address, gc_vector vector)
{
    aligned_vector stored = {vector};
    STORE(sixteen_bytes, address, stored.whole);
}

/* Each operand goes by its own alignment. Only the thread at the tail parts from its warp. */
HELPER gc_vector load_vector(gc_u64 address, unsigned nbytes)
{
    gc_vector loaded;
    gc_u64 misfit = address | nbytes % GC_VECTOR_BYTES;
    if (misfit % GC_VECTOR_BYTES == 0) {
        loaded = load_aligned(address);
    } else if (nbytes == GC_VECTOR_BYTES && address % 4 == 0) {
        EACH_LANE(loaded.u32) loaded.u32[i] = LOAD(unsigned, address + 4 * i);
    } else {
        /* Shifts, since a lane chosen at run time would put the vector in local memory. */
        gc_u64 low = 0, high = 0;
        ROLLED while (nbytes-- > 0) {
            high = high << 8 | low >> 56;
            low = low << 8 | LOAD(unsigned char, address + nbytes);
        }
        loaded.u64[0] = low, loaded.u64[1] = high;
    }
    return loaded;
}

HELPER void store_vector(gc_u64 address, unsigned nbytes, gc_vector vector)
{
    gc_u64 misfit = address | nbytes % GC_VECTOR_BYTES;
    if (misfit % GC_VECTOR_BYTES == 0) {
        store_aligned(address, vector);
    } else if (nbytes == GC_VECTOR_BYTES && address % 4 == 0) {
        EACH_LANE(vector.u32) STORE(unsigned, address + 4 * i, vector.u32[i]);
    } else {
        gc_u64 low = vector.u64[0], high = vector.u64[1];
        ROLLED for (unsigned i = 0; i < nbytes; i++) {
            STORE(unsigned char, address + i, (unsigned char)low);
            low = low >> 8 | high << 56;
            high >>= 8;
        }
    }
}

#else

#include <string.h>

HELPER gc_vector load_vector(gc_u64 address, unsigned nbytes)
{
    gc_vector vector = {{0}};
    memcpy(&vector, (const void *)address, nbytes);
    return vector;
}

HELPER void store_vector(gc_u64 address, unsigned nbytes, gc_vector vector)
{
    memcpy((void *)address, &vector, nbytes);
}

#endif

#endif
