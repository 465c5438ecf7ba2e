from libc.stdint cimport uint64_t

from gpucomm._driver.table cimport gc_address


cdef enum:
    MAX_QUESTIONS = 256


# About one allocation. It travels there and back.
cdef struct Question:
    gc_address base
    uint64_t buffer_id
    uint64_t is_gone


# Both are safe on any thread without the GIL.

# Call before offering memory that a peer may keep mapped. After the first call it costs nothing.
cdef void answer_importers() noexcept nogil
# Sets `is_gone` where the exporter has freed the allocation, and everywhere if it cannot be
# reached. One that is there but silent for a second, as a suspended one is, has freed nothing.
cdef void ask_exporter(uint64_t process, Question *questions, int count) noexcept nogil
