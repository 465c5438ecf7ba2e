"""The unfinished operations, and which of them a turn of the engine looks at.

A program may leave thousands of requests open, and a look at one costs a call into MPI. So once
the patient operations are a crowd, a round visits only the oldest, those that last moved or got a
note, and the next few of a search that goes round them all. Every other one is visited every round.
"""

from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_load, monotonic_seconds
from gpucomm._progress.operation cimport WAITING

# A visit that finds something to do is not counted against these.
cdef enum:
    OLDEST_VISITS = 4
    SEARCH_VISITS = 4
    VIEW_SIZE = 16
    CROWD = OLDEST_VISITS + SEARCH_VISITS + VIEW_SIZE

# However slowly the callers would search: a sender gives up on a receive that does not answer.
cdef double FEWEST_LAPS_PER_SECOND = 2


cdef struct Queue:
    Operation *first
    Operation *last
    int64_t length


cdef Queue urgent, patient
cdef Operation *in_view[VIEW_SIZE]
cdef int next_view_index = 0
cdef Operation *search_position = NULL
# A lap ends by count, since operations may join the queue faster than the search goes along it.
cdef int64_t visits_left_in_lap = 0
cdef double last_round = 0


cdef void enrol(Operation *operation) noexcept nogil:
    cdef Queue *queue = &patient if operation.is_patient else &urgent
    operation.previous, operation.next = queue.last, NULL
    if queue.last == NULL:
        queue.first = operation
    else:
        queue.last.next = operation
    queue.last = operation
    queue.length += 1
    keep_in_view(operation)


cdef void strike_off(Operation *operation) noexcept nogil:
    global search_position
    cdef Queue *queue = &patient if operation.is_patient else &urgent
    if operation.previous == NULL:
        queue.first = operation.next
    else:
        operation.previous.next = operation.next
    if operation.next == NULL:
        queue.last = operation.previous
    else:
        operation.next.previous = operation.previous
    queue.length -= 1
    if search_position == operation:
        search_position = operation.next
    if in_view[operation.view_index] == operation:
        in_view[operation.view_index] = NULL


cdef void keep_in_view(Operation *operation) noexcept nogil:
    global next_view_index
    if operation.is_patient and in_view[operation.view_index] != operation:
        operation.view_index = next_view_index
        in_view[next_view_index] = operation
        next_view_index = (next_view_index + 1) % VIEW_SIZE


cdef void make_urgent(Operation *operation) noexcept nogil:
    if operation.is_patient and not atomic_load(&operation.finished):
        strike_off(operation)
        operation.is_patient = False
        enrol(operation)


cdef bint is_crowded() noexcept nogil:
    return patient.length > CROWD


cdef bint visit_oldest(Queue *queue, int64_t idle_visits, Visit visit) noexcept nogil:
    cdef bint moved = False
    cdef Operation *operation
    cdef Operation *position = queue.first
    while position != NULL and idle_visits > 0:
        operation, position = position, position.next
        if visit(operation) == WAITING:
            idle_visits -= 1
        else:
            moved = True
    return moved


cdef bint search(int64_t idle_visits, Visit visit) noexcept nogil:
    global search_position, visits_left_in_lap
    cdef bint moved = False
    cdef Operation *operation
    if search_position == NULL or visits_left_in_lap == 0:
        search_position, visits_left_in_lap = patient.first, patient.length
    while search_position != NULL and visits_left_in_lap > 0 and idle_visits > 0:
        operation, search_position = search_position, search_position.next
        visits_left_in_lap -= 1
        if visit(operation) == WAITING:
            idle_visits -= 1
        else:
            moved = True
    return moved


cdef bint visit_all(Visit visit) noexcept nogil:
    cdef bint moved = visit_oldest(&urgent, urgent.length, visit)
    return visit_oldest(&patient, patient.length, visit) or moved


cdef bint visit_due(Visit visit, double rate) noexcept nogil:
    global last_round
    cdef int index
    if not is_crowded():
        return visit_all(visit)
    rate = max(rate, FEWEST_LAPS_PER_SECOND * patient.length)
    # A caller that comes seldom searches further, so the time to find an operation has a bound.
    cdef double earned = min((monotonic_seconds() - last_round) * rate, <double>patient.length)
    cdef bint moved = visit_oldest(&urgent, urgent.length, visit)
    moved |= visit_oldest(&patient, OLDEST_VISITS, visit)
    for index in range(VIEW_SIZE):
        if in_view[index] != NULL:
            moved |= visit(in_view[index]) != WAITING
    moved |= search(SEARCH_VISITS + <int64_t>earned, visit)
    last_round = monotonic_seconds()
    return moved
