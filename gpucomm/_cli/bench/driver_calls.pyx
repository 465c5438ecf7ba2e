"""Counts gpucomm's calls into the driver, whichever driver that is.

While counting, each entry of the function table is a stand-in that counts and passes the call on.
At other times the table is the driver's own, so nothing is paid.
"""

from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_load, atomic_store
from gpucomm._driver.table cimport cu, gc_driver_entries, gc_driver_entry

cdef extern from * nogil:
    """
    #include "gpucomm/driver.h"

    #define GC_SLOT(field) (offsetof(gc_driver, field) / sizeof(void *))
    #define GC_SLOTS (sizeof(gc_driver) / sizeof(void *))

    /* C cannot forward a parameter list that a macro holds. But no entry takes a float, so on the
     * 64-bit Linux ABIs its arguments, a 64-byte handle included, lie in the first 14 words. */
    typedef uintptr_t gc_word;
    #define GC_WORDS(T) T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n
    typedef gc_result (*gc_any_entry)(GC_WORDS(gc_word));

    static void *gc_originals[GC_SLOTS];
    static int64_t gc_calls[GC_SLOTS], gc_polls;

    static gc_result gc_count(size_t slot, gc_result code)
    {
        int is_poll = slot == GC_SLOT(event_query)
            || (slot == GC_SLOT(stream_query) && code == GC_NOT_READY);
        __atomic_fetch_add(is_poll ? &gc_polls : &gc_calls[slot], 1, __ATOMIC_RELAXED);
        return code;
    }

    #define GC_DEFINE_STAND_IN(field, symbol, capability, parameters) \\
        static gc_result gc_counted_##field(GC_WORDS(gc_word)) \\
        { \\
            gc_any_entry original = (gc_any_entry)gc_originals[GC_SLOT(field)]; \\
            return gc_count(GC_SLOT(field), original(GC_WORDS())); \\
        }
    GC_DRIVER_ENTRIES(GC_DEFINE_STAND_IN)

    #define GC_NAME_STAND_IN(field, symbol, capability, parameters) (void *)gc_counted_##field,
    static void *const gc_stand_ins[GC_SLOTS] = {GC_DRIVER_ENTRIES(GC_NAME_STAND_IN)};
    """
    const size_t SLOTS "GC_SLOTS"
    void **originals "gc_originals"
    void **stand_ins "gc_stand_ins"
    int64_t *calls "gc_calls"
    int64_t polls "gc_polls"


cdef inline void put(size_t slot, void *function) noexcept:
    """Another thread may be reading the slot, and either value serves it."""
    atomic_store(<int64_t *>&cu + slot, <int64_t>function)


def start():
    """Count from zero, on every thread."""
    cdef void **table = <void **>&cu
    cdef size_t slot
    atomic_store(&polls, 0)
    for slot in range(SLOTS):
        atomic_store(&calls[slot], 0)
        if table[slot] != NULL and table[slot] != stand_ins[slot]:
            originals[slot] = table[slot]
            put(slot, stand_ins[slot])


def stop():
    """The calls by symbol, and the completion polls, which those leave out.

    A poll is any cuEventQuery, or a cuStreamQuery that finds its stream busy.
    """
    cdef const gc_driver_entry *entries = gc_driver_entries()
    cdef size_t slot
    counts = {}
    for slot in range(SLOTS):
        if originals[slot] != NULL:
            put(slot, originals[slot])
        if atomic_load(&calls[slot]):
            counts[entries[slot].symbol.decode()] = atomic_load(&calls[slot])
    return counts, atomic_load(&polls)
