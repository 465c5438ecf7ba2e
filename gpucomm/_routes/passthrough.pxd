from gpucomm._driver.pointer cimport Memory


# NULL if MPI may be given this memory's address; else why not.
cdef const char *why_not_passed(const Memory *memory) noexcept nogil
