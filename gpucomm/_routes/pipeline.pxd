from libc.stdint cimport int64_t

from gpucomm._memory.pinned cimport Slot
from gpucomm._mpi.table cimport Handle
from gpucomm._progress.control cimport Partner
from gpucomm._progress.events cimport Marker
from gpucomm._progress.operation cimport Operation
from gpucomm._routes.bounce cimport Ring


cdef enum:
    # The top of GPUCOMM_PIPELINE_DEPTH, and no less than RING_SLOTS: a receiver has room for
    # every chunk that a sender announces, whatever either has set.
    MAX_DEPTH = 8
    LARGEST_CHUNK = 1 << 30  # an MPI before version 4 counts in ints


cdef struct Chunk:
    char *address  # where it stops on its way; NULL if that is its destination
    int64_t offset
    int64_t size
    Slot *slot
    int ring_slot
    Marker copied
    Handle request
    bint has_request
    bint was_handed


# A message in chunks, each of which is started, then handed on, then retired, in order.
cdef struct Pipeline:
    char *buffer  # the user's, or a landing area that stands in for it
    int64_t size
    int64_t chunk_size
    int64_t bytes_started
    int64_t bytes_handed
    int64_t started
    int64_t handed
    int64_t retired
    Chunk chunks[MAX_DEPTH]
    bint is_passed  # MPI is given the device buffer itself

    # Sending: a ring means the bounce route, and none the staged route.
    Ring *ring
    int64_t taken

    # Receiving: chunks come out of a peer's ring, out of a landing area, or else through MPI.
    char *peer_ring
    const char *landed
    bint to_device  # by way of pinned memory


# All need the engine's lock. `push` and `pull` return whether anything moved.
cdef void plan_push(Pipeline *pipeline, int64_t size, int64_t largest_chunk) noexcept nogil
cdef bint push(Operation *operation, const Partner *receiver, Pipeline *pipeline) noexcept nogil
cdef bint pull(Operation *operation, const Partner *sender, Pipeline *pipeline) noexcept nogil
# False if no such chunk can be due.
cdef bint announce_chunk(Pipeline *pipeline, int64_t ring_offset, int64_t size) noexcept nogil


cdef inline bint is_empty(const Pipeline *pipeline) noexcept nogil:
    return pipeline.retired == pipeline.started
