cimport cython
from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_load
from gpucomm._driver.table cimport Fault
from gpucomm._mpi.table cimport Handle
from gpucomm._p2p.rendezvous_recv cimport unconfirmed_receives
from gpucomm._progress.api cimport Communicator, late_failures


@cython.final
cdef class CommState:
    cdef Communicator *comm
    cdef public bint lacks_threads  # it has devices, and some rank is below THREAD_MULTIPLE
    # Weak references to the objects that stand for it, so that `Free` can null them all.
    cdef dict members
    cdef Py_ssize_t next_pruning
    cdef object numbers  # of the arrays inside objects; None at first
    cdef readonly dict collective_locks  # as in mpi4py, one for each collective on objects
    # The scratch of its collectives in flight, from the least recently taken on. None at first.
    cdef object scratch_in_use
    cdef object edges  # of its topology, once a neighbour collective has needed them
    cdef object __weakref__

    cdef CommState subset(self, int rank, int size, object private_comm)
    cpdef attach(self, object mpi_comm, object private_comm)
    cpdef add_member(self, object member)
    cpdef flush(self)
    cdef void anchor_receives(self) noexcept
    cdef int close(self) except -1


cdef int64_t unattached  # atomic; communicators that an operation is about to attach

# Starts the engine, once. MPI must be running.
cdef int start_p2p() except -1
# From here on it belongs to `mpi_comm`, and closes when that is freed.
cdef int attach_communicator(
    Communicator *comm, Handle mpi_comm, Handle private_comm, Fault *fault) noexcept nogil

# A failure that comes after its call has returned, inside a stream or of a freed request, is raised
# once by this. If nothing calls it, the process's exit status tells.
cdef int raise_late_failure(Communicator *comm) except -1


cdef inline bint may_have_late_failures(const Communicator *comm) noexcept nogil:
    return comm.is_on_stream or atomic_load(&unconfirmed_receives) or atomic_load(&late_failures)
