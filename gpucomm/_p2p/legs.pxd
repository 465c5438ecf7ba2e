from gpucomm._message.message cimport Message
from gpucomm._mpi.table cimport Status
from gpucomm._p2p.calls cimport Leg
from gpucomm._progress.operation cimport Operation


cdef class Pending:
    cdef Operation *operation


# Either leg may be NULL. Both need the GIL, and drop it while they call MPI or the driver.
cdef int run(Leg *send, Message sent, Leg *receive, Message received, Status *status) except -1
# Writes the handle into `request`, if there is one. Returns what that must keep alive.
cdef object start(object request, Leg *send, Message sent, Leg *receive, Message received)
