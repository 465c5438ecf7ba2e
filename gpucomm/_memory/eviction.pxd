# Both need the cache's lock.


cdef void start_janitor() noexcept nogil
# Call when a mapping has become idle or unwanted.
cdef void alert_janitor() noexcept nogil
