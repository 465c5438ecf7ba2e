from libc.stdint cimport int64_t, uint64_t

from gpucomm._progress.communicator cimport Communicator


# What a wait is for. Several can hold at once.
cdef enum:
    FOR_PEER = 1
    FOR_STREAM = 2
    FOR_SLOT = 4
    FOR_ORDER = 8


# What an operation or a blocking call says of itself. Zeroed, it says nothing.
cdef struct Activity:
    const char *label  # of its communicator
    const char *kind
    const char *relation
    int peer
    int tag
    int64_t size

    # Cleared at each look. Whatever finds that it has to wait adds its bit.
    int obstacles

    uint64_t range_id
    double last_moved
    bint was_reported


# Whether a setting asks for ranges or reports. Constant after import.
cdef bint is_tracing
cdef bint is_reporting

# On a thread that is in a call on the communicator. The result lasts as long as the communicator.
cdef const char *label_of(Communicator *comm) noexcept nogil


cdef inline void describe(
    Activity *activity, const char *label, const char *kind, const char *relation, int peer,
    int tag, int64_t size,
) noexcept nogil:
    """Reads as "KIND RELATION rank PEER, tag TAG, SIZE bytes". The strings must outlast it.

    A null relation leaves out the peer, and a negative tag or size leaves out that.
    """
    activity.label, activity.kind, activity.relation = label, kind, relation
    activity.peer, activity.tag, activity.size = peer, tag, size


# Call these only if `is_tracing`. The engine does so for an operation that is described before it
# is submitted. They need no GIL, and any thread may call them, one at a time for each activity.
cdef void begin_activity(Activity *activity) noexcept nogil
# After each look at something unfinished. Reports it, once, when it has been still for too long.
cdef void check_activity(Activity *activity, bint has_moved) noexcept nogil
cdef void end_activity(Activity *activity) noexcept nogil
