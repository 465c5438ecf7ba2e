from gpucomm._message.message cimport Message


cdef Message host_bytes(object owner, char *address, Py_ssize_t size)
