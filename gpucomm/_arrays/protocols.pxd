from gpucomm._arrays.description cimport Described, Description
from gpucomm._driver.table cimport gc_stream


cdef enum:
    FOR_WRITING = 1  # refuse what must not be written to
    WITH_STREAM = 2  # find the stream to come after; a DLPack producer is asked to make one wait
    ONLY_LOOKING = 4  # the values will not be used, so lazy transforms do no harm
    WITHOUT_DRIVER = 8  # only the shape is wanted: `memory` says host, whatever it is

# None if the object has no array protocol at all.
cdef Description find_array(object source, int purpose)
# Raises BufferTypeError instead.
cdef Description read_array(object source, int purpose)


# Whether `read_numpy` may be used with this NumPy.
cdef bint numpy_layout_is_known() except -1

# Each fills a new description, up to but not including `locate`.
cdef int read_numpy(Description array, object source) except -1
cdef int read_described(Description array, Described source) except -1
cdef int read_buffer(Description array, object source, bint writable) except -1
cdef int read_interface(Description array, object source, object interface) except -1
cdef int read_cupy(Description array, object source) except -1

# NULL where a CUDA array interface names no stream, or stream 0.
cdef gc_stream interface_stream(object interface) except? NULL
