from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_address
from gpucomm._progress.api cimport Control, IpcEventHandle
from gpucomm._routes.route cimport Refusal, Transfer


# The first field of the route's state.
cdef struct SingleCopy:
    # The sender's.
    IpcEventHandle ready_event
    IpcEventHandle unacknowledged
    # The receiver's.
    bint waits_on_host


# As the functions of a Route.
cdef bint send(Transfer *transfer) noexcept nogil
cdef bint on_control(Transfer *transfer, const Control *control) noexcept nogil
cdef bint release_single_copy(Transfer *transfer) noexcept nogil
# `source_context` is as for `start_copy`.
cdef int receive_from(
    Transfer *transfer, gc_address source, Context *source_context, Refusal *refusal) noexcept nogil
