# A quick test of any argument. If it is false, `holds_device_memory` has the answer.
cdef bint is_plainly_on_host(object spec) except -1
