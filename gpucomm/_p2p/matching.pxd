from gpucomm._mpi.table cimport Status
from gpucomm._progress.communicator cimport Channel, Probed


cdef struct ProbeResult:
    bint found
    Status status
    Probed *taken  # the caller's to receive or free, if it asked to take the message


# The first stashed message that matches, or NULL. Needs the channel's match lock.
cdef Probed *find_stashed(Channel *channel, int source, int tag) noexcept nogil
cdef void unstash(Channel *channel, Probed *probed) noexcept nogil

# Every form of probe. Returns MPI's error code.
cdef int probe(
    Channel *channel, int source, int tag, bint blocking, bint take, ProbeResult *result
) noexcept nogil
