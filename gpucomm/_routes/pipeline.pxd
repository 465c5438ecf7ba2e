from libc.stdint cimport int64_t

from gpucomm._driver.context cimport StreamRole
from gpucomm._memory.api cimport PoolName, Shortage, Slot
from gpucomm._mpi.table cimport Handle
from gpucomm._progress.api cimport Event, Progress
from gpucomm._routes.route cimport Transfer


cdef enum:
    # The top of GPUCOMM_PIPELINE_DEPTH.
    MAX_DEPTH = 8
    LARGEST_CHUNK = 1 << 30  # an MPI before version 4 counts in ints


cdef struct Chunk:
    char *address  # where it stops on its way; NULL if that is its destination
    int64_t offset
    int64_t size
    Slot *slot
    Event copied
    Handle request
    bint has_request
    bint was_sent


# A message in chunks, each of which is started, then handed on, then retired, in order.
cdef struct Pipeline:
    int64_t bytes_started
    int64_t started
    int64_t handed
    int64_t retired
    Chunk chunks[MAX_DEPTH]


# What one end of a route does with a chunk. Each function gives false if it must wait.
cdef struct Stages:
    int depth  # how many chunks may be under way
    bint (*start)(Transfer *, Pipeline *) noexcept nogil  # NULL if control messages start them
    bint (*hand_on)(Transfer *, Chunk *) noexcept nogil
    bint (*retire)(Transfer *, Chunk *) noexcept nogil


cdef int usual_depth  # GPUCOMM_PIPELINE_DEPTH

# All need the progress lock, and leave any failure in the transfer's operation.

# For a route's `send`. It does nothing until the data is ready and the CTS has come.
cdef bint push(Transfer *transfer, Pipeline *pipeline, const Stages *stages) noexcept nogil
# For its `receive`, from the CTS on. Its last copies go into the internal stream for `role`.
cdef Progress pull(
    Transfer *transfer, Pipeline *pipeline, const Stages *stages, StreamRole role) noexcept nogil
# For its `receive` until then: sends the CTS once the buffer is free.
cdef Progress clear_to_send(Transfer *transfer, int64_t largest_chunk) noexcept nogil

# The parts that stages are made of.

cdef Chunk *start_chunk(Pipeline *pipeline, char *address, int64_t size) noexcept nogil
# In a pinned slot. NULL if there is none yet, and then `why` is set.
cdef Chunk *start_in_slot(
    Transfer *transfer, Pipeline *pipeline, PoolName pool, int64_t size, Shortage *why
) noexcept nogil
cdef void copy_chunk(
    Transfer *transfer, Chunk *chunk, StreamRole role, void *target, const void *source
) noexcept nogil
cdef void send_chunk(Transfer *transfer, Chunk *chunk) noexcept nogil
# The size of the next chunk that has arrived through MPI, or 0.
cdef int64_t probe_chunk(Transfer *transfer, const Pipeline *pipeline) noexcept nogil
cdef void receive_chunk(Transfer *transfer, Chunk *chunk, char *target) noexcept nogil
# Whether MPI is done with it.
cdef bint has_crossed(Transfer *transfer, Chunk *chunk) noexcept nogil
# Whole stages: copy it up from its `address`, if it has one; wait for that, and return its slot.
cdef bint upload_chunk(Transfer *transfer, Chunk *chunk) noexcept nogil
cdef bint end_upload(Transfer *transfer, Chunk *chunk) noexcept nogil


cdef inline int64_t bytes_left(const Transfer *transfer, const Pipeline *pipeline) noexcept nogil:
    return transfer.size - pipeline.bytes_started


cdef inline bint is_empty(const Pipeline *pipeline) noexcept nogil:
    return pipeline.retired == pipeline.started
