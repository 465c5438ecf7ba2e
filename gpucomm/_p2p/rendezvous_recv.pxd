from libc.stdint cimport int64_t

from gpucomm._p2p.receive_state cimport Receive
from gpucomm._progress.api cimport Communicator, Progress, Rts


cdef int64_t unconfirmed_receives  # atomic; over all communicators

# Takes over a receive that has found this RTS. Needs the progress lock.
cdef Progress accept_rts(Receive *receive, const Rts *rts) noexcept nogil
# The program may have read the data of a receive that was left to its stream once the copy is over.
# So this waits for the senders' word on those. Not under the progress lock.
cdef void confirm_receives(Communicator *comm) noexcept nogil
