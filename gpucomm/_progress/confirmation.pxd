# A mask of sources names the ranks whose GPUs have had a part in some data, at any remove, and have
# not yet confirmed that they are sound. A bit stands for a place on the node, modulo 64.
from libc.stdint cimport uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._progress.communicator cimport Communicator
from gpucomm._progress.operation cimport Operation


# All are for a stream communicator, and need the progress lock.

# Those of what this rank sends now.
cdef uint64_t own_sources(const Communicator *comm) noexcept nogil
# For data that is about to come: fails the operation if one is known to have failed.
cdef int check_sources(Operation *operation, int rank, uint64_t sources) noexcept nogil
# Call as work is queued for peers: their control messages are then read promptly for a while.
cdef void note_queued_work(Communicator *comm, Context *context) noexcept nogil
# For data that the program's work may use from now on.
cdef void add_sources(Communicator *comm, uint64_t sources) noexcept nogil
# For data that has arrived. With `may_be_read`, the communicator's next call waits for the answers.
cdef void ask_sources(Communicator *comm, uint64_t sources, bint may_be_read) noexcept nogil
# Tells every rank, once, that this one's queued work has failed.
cdef void report_spoiled(Communicator *comm, const char *text) noexcept nogil
# The same if its GPU has failed, after a call has failed whose work peers may rely on.
cdef void report_if_broken(Communicator *comm) noexcept nogil

# The next call's wait. Not under the lock.
cdef void await_confirmation(Communicator *comm) noexcept nogil
# For the progress thread: whether to read the stream communicators' control messages at this tick.
cdef bint expects_questions() noexcept nogil
