"""Ordering between processes on the GPU, for calls inside a stream.

Relays are the only streams of gpucomm's that wait for a user's. Every wait is for an event that
has been recorded already, so waits cannot form a cycle. Operations share a relay only where one
user's stream orders them already, so an idle stream never waits for a busy one.
"""

from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free

from gpucomm._base.counters cimport count_fallback
from gpucomm._base.threads cimport atomic_add, pthread_self
from gpucomm._driver.context cimport enter, leave
from gpucomm._driver.table cimport (
    GC_EVENT_DISABLE_TIMING, GC_EVENT_INTERPROCESS, GC_NOT_SUPPORTED, GC_OUT_OF_MEMORY,
    GC_STREAM_LEGACY, GC_STREAM_NON_BLOCKING, GC_STREAM_PER_THREAD, Fault, cu, failed, result_name,
)
from gpucomm._memory.ipc_handle cimport process_identity

cdef enum:
    RELAYS = 64
    MAX_SIGNALS = 1000  # drivers have had a limit on interprocess events
    BUCKETS = 256


# One per context.
cdef struct Station:
    Context *context
    Relay relays[RELAYS]
    Signal *idle_signals
    Signal *opened[BUCKETS]
    Station *next


cdef Station *stations = NULL
cdef uint64_t signals_made = 0
cdef int64_t places = 0


cdef StreamOrder place_in_stream(gc_stream stream, const Context *context) noexcept nogil:
    cdef uint64_t name = <size_t>stream
    if stream == GC_STREAM_LEGACY or stream == GC_STREAM_PER_THREAD:  # each context has its own
        name = <size_t>context + (pthread_self() if stream == GC_STREAM_PER_THREAD else 0)
    return StreamOrder(0, name, atomic_add(&places, 1))


cdef void *give_up(const Fault *fault) noexcept nogil:
    cdef char reason[200]
    snprintf(
        reason, sizeof(reason), "on_stream waits on the host: %s failed with %s",
        fault.call, result_name(fault.code),
    )
    count_fallback(reason)
    return NULL


cdef Station *station_of(Context *context, Fault *fault) noexcept nogil:
    global stations
    cdef Station *station = stations
    while station != NULL and station.context != context:
        station = station.next
    if station == NULL:
        station = <Station *>calloc(1, sizeof(Station))
        if station == NULL:
            failed(GC_OUT_OF_MEMORY, "calloc", fault)
            return NULL
        station.context = context
        station.next = stations
        stations = station
    return station


cdef inline bint comes_after(const StreamOrder *later, const StreamOrder *earlier) noexcept nogil:
    if later.process != earlier.process or later.stream != earlier.stream:
        return False
    return later.place >= earlier.place


cdef Relay *relay_for(Station *station, const StreamOrder *order, Fault *fault) noexcept nogil:
    cdef Relay *unused = NULL
    cdef Relay *relay
    cdef int index
    for index in range(RELAYS):
        relay = &station.relays[index]
        if relay.users and comes_after(order, &relay.latest):
            return relay
        if unused == NULL and not relay.users:
            unused = relay
        if relay.stream == NULL:
            break
    if unused == NULL:
        failed(GC_OUT_OF_MEMORY, "the pool of streams", fault)
    elif unused.stream == NULL and failed(
        cu.stream_create(&unused.stream, GC_STREAM_NON_BLOCKING), "cuStreamCreate", fault
    ):
        return NULL
    return unused


cdef bint cannot_wait(Relay *relay, gc_event event, Fault *fault) noexcept nogil:
    if event == NULL:
        return False
    return failed(cu.stream_wait_event(relay.stream, event, 0), "cuStreamWaitEvent", fault)


cdef Relay *take_relay(
    Context *context, StreamOrder order, gc_event first, gc_event second,
) noexcept nogil:
    cdef Fault fault
    cdef Station *station = station_of(context, &fault)
    cdef int entered = -1 if station == NULL else enter(context, &fault)
    if entered < 0:
        return <Relay *>give_up(&fault)
    cdef Relay *relay = relay_for(station, &order, &fault)
    if relay == NULL or cannot_wait(relay, first, &fault) or cannot_wait(relay, second, &fault):
        relay = <Relay *>give_up(&fault)
    else:
        relay.users += 1
        relay.latest = order
    leave(entered)
    return relay


cdef void return_relay(Relay *relay) noexcept nogil:
    relay.users -= 1


cdef int add_signal(Station *station, Fault *fault) noexcept nogil:
    global signals_made
    if cu.ipc_export_event == NULL:
        return -failed(GC_NOT_SUPPORTED, "cuIpcGetEventHandle", fault)
    cdef Signal *signal = NULL if signals_made == MAX_SIGNALS else <Signal *>calloc(
        1, sizeof(Signal)
    )
    if signal == NULL:
        return -failed(GC_OUT_OF_MEMORY, "the pool of interprocess events", fault)
    if failed(
        cu.event_create(&signal.event, GC_EVENT_INTERPROCESS | GC_EVENT_DISABLE_TIMING),
        "cuEventCreate", fault,
    ):
        free(signal)
        return -1
    if failed(cu.ipc_export_event(&signal.name.handle, signal.event), "cuIpcGetEventHandle", fault):
        cu.event_destroy(signal.event)
        free(signal)
        return -1
    signals_made += 1
    signal.name.process = process_identity()
    signal.name.serial = signals_made
    station.idle_signals = signal
    return 0


cdef Signal *record_signal(Context *context, Relay *relay) noexcept nogil:
    cdef Fault fault
    cdef Signal *signal = NULL
    cdef Station *station = station_of(context, &fault)
    cdef int entered = -1 if station == NULL else enter(context, &fault)
    if entered >= 0 and (station.idle_signals != NULL or add_signal(station, &fault) == 0):
        if not failed(
            cu.event_record(station.idle_signals.event, relay.stream), "cuEventRecord", &fault
        ):
            signal = station.idle_signals
            station.idle_signals = signal.next
    leave(entered)
    return <Signal *>give_up(&fault) if signal == NULL else signal


cdef void return_signal(Context *context, Signal *signal) noexcept nogil:
    cdef Fault fault
    cdef Station *station = station_of(context, &fault)
    signal.next = station.idle_signals
    station.idle_signals = signal


cdef Signal *import_signal(Context *context, const SignalName *name, Fault *fault) noexcept nogil:
    if cu.ipc_open_event == NULL:
        failed(GC_NOT_SUPPORTED, "cuIpcOpenEventHandle", fault)
        return NULL
    cdef Signal *signal = <Signal *>calloc(1, sizeof(Signal))
    if signal == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
        return NULL
    signal.name = name[0]
    cdef int entered = enter(context, fault)
    if entered < 0 or failed(
        cu.ipc_open_event(&signal.event, name.handle), "cuIpcOpenEventHandle", fault
    ):
        free(signal)
        signal = NULL
    leave(entered)
    return signal


cdef gc_event open_signal(Context *context, const SignalName *name) noexcept nogil:
    cdef Fault fault
    cdef Station *station = station_of(context, &fault)
    if station == NULL:
        return <gc_event>give_up(&fault)
    cdef Signal **bucket = &station.opened[(name.process + name.serial) % BUCKETS]
    cdef Signal *signal = bucket[0]
    while signal != NULL:
        if signal.name.process == name.process and signal.name.serial == name.serial:
            return signal.event
        signal = signal.next
    signal = import_signal(context, name, &fault)
    if signal == NULL:
        return <gc_event>give_up(&fault)
    signal.next = bucket[0]
    bucket[0] = signal
    return signal.event
