cdef object new_request()
# The same as assigning to `_pending`. Only for gpucomm's Request.
cdef void set_pending(object request, object pending) noexcept
