"""Wait streams, the only streams of gpucomm's that wait for a user's.

Every wait is for an event that has been recorded already, so waits cannot form a cycle. Transfers
share a busy wait stream only if they come after the same streams, so an idle stream never waits for
a busy one.
"""

from libc.stdio cimport snprintf
from libc.stdlib cimport calloc

from gpucomm._base.counters cimport NO_IPC_EVENTS, NO_ROUTE, count_fallback
from gpucomm._base.threads cimport assert_held
from gpucomm._driver.context cimport WAIT_STREAMS, enter, leave, record_event
from gpucomm._driver.table cimport (
    GC_OUT_OF_MEMORY, GC_STREAM_NON_BLOCKING, GC_SUCCESS, cu, failed, result_name,
)
from gpucomm._progress.engine cimport progress_lock

cdef enum:
    MAX_STREAMS = 64  # in a context
    # Beyond it, a transfer that is matched out of order also waits for later work in its streams.
    MAX_AFTER_SAME_STREAMS = 4


cdef void count_host_wait(const Fault *fault) noexcept nogil:
    cdef char reason[200]
    snprintf(
        reason, sizeof(reason), "on_stream waits on the host: %s failed with %s",
        fault.call, result_name(fault.code),
    )
    count_fallback(NO_IPC_EVENTS, reason, NO_ROUTE, fault.code)


cdef inline bint is_same_stream(const StreamOrder *one, const StreamOrder *other) noexcept nogil:
    return one.process == other.process and one.stream == other.stream


cdef inline bint is_after_same(WaitStream *each, const StreamOrder *orders) noexcept nogil:
    cdef const StreamOrder *latest = each.latest
    return is_same_stream(&latest[0], &orders[0]) and is_same_stream(&latest[1], &orders[1])


cdef WaitStream *find_idle(
    WaitStream *pool, int count, const StreamOrder *orders, bint after_same,
) noexcept nogil:
    cdef int index
    for index in range(count):
        if not pool[index].reservations and is_after_same(&pool[index], orders) == after_same:
            if cu.stream_query(pool[index].stream) == GC_SUCCESS:
                return &pool[index]
    return NULL


cdef WaitStream *choose(WaitStream *pool, const StreamOrder *orders, Fault *fault) noexcept nogil:
    cdef WaitStream *out_of_order = NULL
    cdef WaitStream *each
    cdef int count = 0, after_same = 0
    while count < MAX_STREAMS and (each := &pool[count]).stream != NULL:
        count += 1
        if is_after_same(each, orders):
            if not each.reservations and (
                orders[0].place >= each.latest[0].place and orders[1].place >= each.latest[1].place
            ):
                return each
            out_of_order, after_same = each, after_same + 1
    if (each := find_idle(pool, count, orders, True)) != NULL:
        return each
    if after_same >= MAX_AFTER_SAME_STREAMS:
        return out_of_order
    if (each := find_idle(pool, count, orders, False)) != NULL:
        return each
    if count == MAX_STREAMS:
        failed(GC_OUT_OF_MEMORY, "the pool of streams", fault)
    elif not failed(
        cu.stream_create(&pool[count].stream, GC_STREAM_NON_BLOCKING), "cuStreamCreate", fault
    ):
        return &pool[count]
    return out_of_order


cdef WaitStream *take_wait_stream(
    Context *context, StreamOrder first, StreamOrder second,
) noexcept nogil:
    assert_held(&progress_lock)
    cdef StreamOrder orders[2]
    cdef void **pool = &context.slots[<int>WAIT_STREAMS]
    cdef WaitStream *found = NULL
    cdef Fault fault
    cdef int entered
    orders[0], orders[1] = first, second
    if pool[0] == NULL:
        pool[0] = calloc(MAX_STREAMS, sizeof(WaitStream))
    if pool[0] == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", &fault)
    elif (entered := enter(context, &fault)) >= 0:
        found = choose(<WaitStream *>pool[0], orders, &fault)
        leave(entered)
    if found == NULL:
        count_host_wait(&fault)
    else:
        found.context, found.latest[0], found.latest[1] = context, first, second
    return found


cdef bint make_wait(WaitStream *wait_stream, gc_event event) noexcept nogil:
    cdef Fault fault
    if event == NULL:
        return True
    cdef int entered = enter(wait_stream.context, &fault)
    cdef bint is_waiting = entered >= 0 and not failed(
        cu.stream_wait_event(wait_stream.stream, event, 0), "cuStreamWaitEvent", &fault
    )
    leave(entered)
    if not is_waiting:
        count_host_wait(&fault)
    return is_waiting


cdef bint mark_end(WaitStream *wait_stream, Event *event) noexcept nogil:
    cdef Fault fault
    cdef int entered = enter(wait_stream.context, &fault)
    event.context = wait_stream.context
    event.handle = NULL if entered < 0 else record_event(event.context, wait_stream.stream, &fault)
    leave(entered)
    if event.handle == NULL:
        count_host_wait(&fault)
    return event.handle != NULL
