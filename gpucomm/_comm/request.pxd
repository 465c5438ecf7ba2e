cdef object new_request()
# What the transfer needs kept alive: its buffer, or its operation.
cdef void set_pending(object request, object pending) noexcept
# The same for a request in which mpi4py keeps a pickle's buffer. That must hold the result.
cdef object link_pending(object request, object pending)
