from gpucomm._message.message cimport Message


# For memory of our own, which need not be looked up, and so serves when the driver has failed.
cdef Message host_bytes(object owner, char *address, Py_ssize_t size)
