from gpucomm._arrays.description cimport Description


cdef enum:
    FOR_WRITING = 1  # refuse what must not be written to
    WITH_STREAM = 2  # find the stream to come after; a DLPack producer is asked to make one wait
    ONLY_LOOKING = 4  # the values will not be used, so lazy transforms do no harm
    WITHOUT_DRIVER = 8  # only the shape is wanted: `memory` says host, whatever it is
    AS_MESSAGE = 16  # so it may be a bundle

# None if the object has no array protocol at all.
cdef Description find_array(object source, int purpose)
# Raises BufferTypeError instead.
cdef Description read_array(object source, int purpose)
# For a persistent request, with the array or the tuple that it was read from. True if that needs no
# other reading, and then `array.stream` is its present stream. It asks the driver nothing.
cdef bint refresh_array(Description array, object spec, bint ordered) except -1
# Whether it is an array whose memory NumPy has allocated, so that the driver need not be asked.
cdef bint is_numpys_memory(object source) noexcept
