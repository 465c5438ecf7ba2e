# A call's loans are what its queued work needs kept: messages or a collective's arguments, scratch,
# and the owner of the stream, in any nest of tuples and lists. All of this needs the GIL.
from gpucomm._progress.api cimport Operation, Pending


# Waits until the operation has finished or all its work is queued, and then leaves that to the
# program's stream. Where it cannot, it waits for the work.
cdef int finish_in_stream(Operation *operation, tuple loans) except -1
# The same for a request, if it has loans.
cdef int wait_in_stream(Pending pending) except -1
# And without waiting for a peer or a GPU. True if it has finished by this call.
cdef bint test_in_stream(Pending pending) except -1
