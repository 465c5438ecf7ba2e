from gpucomm._collectives.planning cimport Call
from gpucomm._p2p.legs cimport Pending


# Whether the call has any dealings with a GPU, or copies to make for MPI's own collective.
cdef bint needs_equipment(Call call) noexcept
# Marks the streams and takes the memory, on the caller's thread. A driver's failure goes into
# the operation, which must still run, since the other ranks will.
cdef int equip(Pending pending, Call call) except -1
