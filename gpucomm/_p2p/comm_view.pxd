from gpucomm._driver.table cimport gc_stream
from gpucomm._message.message cimport Message
from gpucomm._mpi.table cimport SendMode
from gpucomm._p2p.calls cimport Leg
from gpucomm._progress.communicator cimport Channel, Probed


cdef class Match:
    cdef object hold
    cdef Probed *probed
    cdef int source


cdef class Endpoint:
    cdef Channel *channel
    cdef bint is_private
    cdef bint is_ordered
    cdef gc_stream stream
    cdef object stream_owner
    cdef readonly object family

    cdef Endpoint copy(self)
    cdef int check_open(self) except -1
    cdef Message plan(self, Leg *leg, object spec, int peer, int tag, bint is_send)
    cdef Message plan_send(self, Leg *leg, object spec, int dest, int tag, SendMode mode)

    # A nonblocking call writes its handle into `request`, and returns what that must keep alive.
    cpdef send(self, object spec, int dest, int tag, SendMode mode)
    cpdef isend(self, object request, object spec, int dest, int tag, SendMode mode)
    cpdef receive(self, object spec, int source, int tag, object status, Match match=*)
    cpdef ireceive(self, object request, object spec, int source, int tag, Match match=*)
    cpdef exchange(
        self, object request, object send_spec, int dest, int send_tag, object receive_spec,
        int source, int receive_tag, object status)
