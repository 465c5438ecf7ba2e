# Declarations only: there is no module behind this file.

cdef extern from "<unistd.h>" nogil:
    int getentropy(void *buffer, size_t size)
