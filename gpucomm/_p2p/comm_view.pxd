cimport cython

from gpucomm._driver.table cimport gc_stream
from gpucomm._message.message cimport Message
from gpucomm._mpi.table cimport SendMode
from gpucomm._p2p.calls cimport Call
from gpucomm._p2p.state cimport CommState
from gpucomm._progress.api cimport Communicator, Probed


cdef class Match:
    cdef object hold
    cdef Probed *probed
    cdef int source


@cython.no_gc_clear
cdef class CommView:
    cdef readonly CommState state
    cdef Communicator *comm  # the state's
    cdef bint is_private
    cdef bint is_ordered
    cdef gc_stream stream
    cdef object stream_owner

    cdef CommView copy(self)
    cdef int check_open(self) except -1
    cdef Message plan(self, Call *call, object spec, int peer, int tag, bint is_send)
    cdef Message plan_send(self, Call *call, object spec, int dest, int tag, SendMode mode)

    # A nonblocking call writes its handle into `request`, and returns what that must keep alive.
    cpdef send(self, object spec, int dest, int tag, SendMode mode)
    cpdef isend(self, object request, object spec, int dest, int tag, SendMode mode)
    cpdef receive(self, object spec, int source, int tag, object status, Match match=*)
    cpdef ireceive(self, object request, object spec, int source, int tag, Match match=*)
    cpdef exchange(
        self, object request, object send_spec, int dest, int send_tag, object receive_spec,
        int source, int receive_tag, object status)


cdef object discard_message(CommView comm_view, int source, int tag)
