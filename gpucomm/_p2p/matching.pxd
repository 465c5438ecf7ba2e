from gpucomm._driver.table cimport Fault
from gpucomm._mpi.table cimport Status
from gpucomm._progress.api cimport Communicator, Probed


cdef struct ProbeResult:
    bint found
    Status status
    Probed *taken  # the caller's to receive or free, if it asked to take the message


# The first unexpected message that matches, or NULL. Needs the communicator's match lock.
cdef Probed *find_unexpected(Communicator *comm, int source, int tag) noexcept nogil
cdef void remove_unexpected(Communicator *comm, Probed *probed) noexcept nogil

# Every form of probe.
cdef int probe(
    Communicator *comm, int source, int tag, bint blocking, bint take, ProbeResult *result,
    Fault *fault
) noexcept nogil
