from libc.stdint cimport int64_t


cdef enum:
    # A merged dimension has two steps or more and a size fits in 63 bits, so this always suffices.
    MAX_LAYOUT_RANK = 64


cdef struct Dimension:
    int64_t count
    int64_t stride


# Ties a run table to one of its copies on a device, which pack.pyx owns.
cdef struct TableLink:
    int64_t is_abandoned  # set atomically when the table goes, which never touches the link again
    TableLink *next


# The runs of an irregular item, in transfer order. Shared by the layouts that repeat it.
cdef struct RunTable:
    int64_t count
    const int64_t *offsets  # from the first run, so offsets[0] is 0
    const int64_t *starts  # bytes before each run; count + 1 entries
    int64_t common_length  # 0 unless all runs are equally long
    int64_t alignment_bits  # every offset and length, or-ed together
    int64_t low, high  # from the first run
    TableLink *uploads


# Which bytes of a buffer travel, and in what order. Constant once built.
cdef struct LayoutData:
    int64_t size
    int64_t low, high  # from the base address: the lowest byte touched, and one past the highest
    int64_t offset  # of the byte that travels first
    bint is_contiguous  # the `size` bytes at `offset`, in order
    int64_t item_size
    RunTable *runs  # NULL if the item is one run
    int rank
    Dimension dims[<int>MAX_LAYOUT_RANK]  # outermost first


cdef inline int64_t run_holding(const RunTable *runs, int64_t byte) noexcept nogil:
    cdef int64_t run = 0, beyond = runs.count, middle
    while beyond - run > 1:
        middle = (run + beyond) // 2
        if runs.starts[middle] <= byte:
            run = middle
        else:
            beyond = middle
    return run


cdef class Layout:
    # `&layout.data` needs no GIL, and is valid while the object lives.
    cdef LayoutData data
    cdef object runs_owner

    cpdef Layout repeated(self, int64_t count, int64_t extent)
