from gpucomm._message.message cimport Message
from gpucomm._p2p.calls cimport Call
from gpucomm._progress.api cimport Communicator, Operation, Pending


# These two need the GIL. The call is a synchronous send on the private communicator.
cdef Pending start_out_of_band(Call *call, Message message, size_t size)
cdef void ask_for_out_of_band(Communicator *comm, int source, int first, int count) noexcept


# The permission to post one out-of-band buffer. Zeroed, but for the first four fields, it is
# withheld.
cdef struct Credit:
    Operation *holder
    Operation *send
    int peer
    int tag
    bint is_granted
    bint is_eager  # granted before its receiver asked
    Credit *next


# Safe anywhere, under the progress lock too.
cdef void discard_later(Communicator *comm, int source, int sequence_number) noexcept nogil
# Those that have arrived. Needs the progress lock.
cdef void discard_out_of_band_from(Communicator *comm, int source) noexcept nogil
