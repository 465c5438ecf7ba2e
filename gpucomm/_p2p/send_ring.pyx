"""Exportable memory for the small sends of stream communicators, which return before their match.

A slot comes back as soon as its receiver has queued the copy. Its next sender can wait for that
copy on the GPU, so a host that runs ahead needs no more slots for it.
"""

from libc.stdlib cimport calloc, free

from gpucomm._base.threads cimport (
    acquire, assert_held, atomic_load, atomic_store, pthread_atfork, release,
)
from gpucomm._driver.context cimport SEND_RING, enter, leave
from gpucomm._driver.table cimport GC_SUCCESS, Fault, cu
from gpucomm._memory.api cimport (
    ContextBuffers, acquire_context_buffer, forget_context_buffers, release_context_buffer,
    trim_context_buffers,
)
from gpucomm._progress.api cimport place_in_stream, progress_lock, release_event

from gpucomm._base import resources

cdef enum:
    RING_SIZE = 16 << 20
    SMALLEST_SLOT = 512
    LARGEST_SLOT = 1 << 20
    # In one queue. With fewer, a sender's stream would wait for a receiver that is barely behind.
    ENOUGH_SLOTS = 32


# The returned slots of one size and one stream, oldest first. It is never empty.
cdef struct Queue:
    RingSlot *first
    RingSlot *last
    size_t length
    Queue *next


# Under the progress lock, or while it has no user.
cdef struct Ring:
    ContextBuffer buffer
    size_t used  # by slots, from its start
    size_t slots_out
    Queue *queues


cdef ContextBuffers rings


cdef RingSlot *pop(Queue **link) noexcept nogil:
    cdef Queue *queue = link[0]
    cdef RingSlot *slot = queue.first
    queue.first, queue.length = slot.next, queue.length - 1
    if queue.first == NULL:
        link[0] = queue.next
        free(queue)
    release_event(&slot.is_free_after)
    return slot


cdef int forget_slots(ContextBuffer *buffer, Fault *_fault) noexcept nogil:
    cdef Ring *ring = <Ring *>buffer
    while ring.queues != NULL:
        free(pop(&ring.queues))
    ring.used = 0
    return 0


cdef inline bint is_quiet(const RingSlot *slot) noexcept nogil:
    cdef const Event *event = &slot.is_free_after
    return event.handle == NULL or cu.event_query(event.handle) == GC_SUCCESS


cdef bint is_all_quiet(const Ring *ring) noexcept nogil:
    cdef const Queue *queue = ring.queues
    cdef const RingSlot *slot
    while queue != NULL and ring.slots_out == 0:
        slot = queue.first
        while slot != NULL and is_quiet(slot):
            slot = slot.next
        if slot != NULL:
            return False
        queue = queue.next
    return ring.slots_out == 0


cdef Queue **link_to(Ring *ring, size_t size, uint64_t stream_name) noexcept nogil:
    cdef Queue **link = &ring.queues
    while link[0] != NULL and not (
        link[0].first.size == size and link[0].first.stream_name == stream_name
    ):
        link = &link[0].next
    return link


cdef RingSlot *reuse_slot(
    Ring *ring, gc_stream stream, uint64_t stream_name, size_t size, size_t enough,
) noexcept nogil:
    cdef Queue **link = &ring.queues
    while link[0] != NULL:
        if link[0].first.size == size and is_quiet(link[0].first):
            return pop(link)
        link = &link[0].next
    link = link_to(ring, size, stream_name)
    if link[0] != NULL and link[0].length >= enough:
        if cu.stream_wait_event(stream, link[0].first.is_free_after.handle, 0) == GC_SUCCESS:
            return pop(link)
    return NULL


cdef RingSlot *find_slot(
    Ring *ring, gc_stream stream, uint64_t stream_name, size_t size,
) noexcept nogil:
    cdef RingSlot *slot = reuse_slot(ring, stream, stream_name, size, ENOUGH_SLOTS)
    cdef size_t larger = size
    if slot == NULL and ring.used + size > RING_SIZE and is_all_quiet(ring):
        forget_slots(&ring.buffer, NULL)  # they have other sizes
    while slot == NULL and ring.used + size > RING_SIZE and larger <= LARGEST_SLOT:
        slot = reuse_slot(ring, stream, stream_name, larger, 1)
        larger *= 2
    if slot != NULL or ring.used + size > RING_SIZE:
        return slot
    if (slot := <RingSlot *>calloc(1, sizeof(RingSlot))) != NULL:
        slot.address, slot.ring, slot.size = ring.buffer.address + ring.used, &ring.buffer, size
        ring.used += size
    return slot


cdef void allocate_send_ring(Context *context) noexcept nogil:
    cdef ContextBuffer *buffer = NULL
    cdef Fault fault
    if acquire_context_buffer(&rings, context, &buffer, &fault) == 1:
        release_context_buffer(buffer)


cdef RingSlot *take_ring_slot(Context *context, gc_stream stream, size_t size) noexcept nogil:
    cdef uint64_t stream_name = place_in_stream(stream, context).stream
    cdef size_t slot_size = SMALLEST_SLOT
    cdef ContextBuffer *buffer = NULL
    cdef RingSlot *slot = NULL
    cdef Fault fault
    while slot_size < size:
        slot_size *= 2
    if slot_size > LARGEST_SLOT or acquire_context_buffer(&rings, context, &buffer, &fault) != 1:
        return NULL
    cdef int entered = enter(context, &fault)
    acquire(&progress_lock)
    if entered >= 0 and (slot := find_slot(<Ring *>buffer, stream, stream_name, slot_size)) != NULL:
        slot.stream_name = stream_name
        (<Ring *>buffer).slots_out += 1
    release(&progress_lock)
    leave(entered)
    if slot == NULL:
        release_context_buffer(buffer)
    return slot


cdef void return_ring_slot(RingSlot *slot, Event *is_free_after) noexcept nogil:
    assert_held(&progress_lock)
    cdef Ring *ring = <Ring *>slot.ring
    cdef Queue **link = link_to(ring, slot.size, slot.stream_name)
    slot.is_free_after, is_free_after.handle, slot.next = is_free_after[0], NULL, NULL
    if link[0] == NULL:
        link[0] = <Queue *>calloc(1, sizeof(Queue))
    if link[0] == NULL:
        return  # it stays out for good
    (&link[0].first if link[0].first == NULL else &link[0].last.next)[0] = slot
    link[0].last, link[0].length = slot, link[0].length + 1
    ring.slots_out -= 1
    release_context_buffer(&ring.buffer)


def _trim() -> None:
    with nogil:
        trim_context_buffers(&rings)


def _report() -> dict[str, int]:
    return {"bytes": atomic_load(&rings.held_bytes), "growths": atomic_load(&rings.growths)}


def _reset() -> None:
    atomic_store(&rings.growths, 0)


cdef void after_fork_in_child() noexcept nogil:
    forget_context_buffers(&rings)


rings.slot, rings.record_size = SEND_RING, sizeof(Ring)
rings.size, rings.prepare = RING_SIZE, forget_slots
pthread_atfork(NULL, NULL, after_fork_in_child)
resources.register("send_ring", report=_report, reset=_reset, trim=_trim)
