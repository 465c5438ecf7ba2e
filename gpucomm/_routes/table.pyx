"""The functions behind the rows of route_table.py, and what every route needs."""

from libc.errno cimport EAGAIN, ECONNRESET, EMFILE, ENFILE, ENOBUFS, ENOMEM, EPIPE, ESTALE
from libc.stdio cimport snprintf
from libc.string cimport memset, strncmp

from gpucomm._base.counters cimport (
    DRIVER_FAILED, IPC_FAILED, MAX_ROUTES, VMM_FAILED, count_fallback, route_name,
)
from gpucomm._base.threads cimport assert_that
from gpucomm._base.varargs cimport va_end, va_list, va_start, vsnprintf
from gpucomm._driver.table cimport GC_ALREADY_MAPPED, GC_OUT_OF_MEMORY, result_name
from gpucomm._memory.api cimport is_span, request_mapping
from gpucomm._progress.api cimport (
    CONTROL_FIN, FINISHED, REFUSAL_SIZE, TEXT_SIZE, WAITING, fail_protocol,
)
from gpucomm._routes.route cimport STATE_WORDS

import importlib

from gpucomm._base import route_table, settings

cdef Route routes[MAX_ROUTES]
cdef int64_t large_routes = 0
maps_vmm = route_table.MAPS_VMM


cdef Route *route_named(str name) except NULL:
    return &routes[<int>route_table.NAMES.index(name)]


cdef int load_routes() except -1:
    global large_routes, routes_between_gpus, routes_into_host_buffers, routes_that_queue
    cdef Route *route
    for route_id, row in enumerate(route_table.ROUTES):
        if row.carries != "large":
            continue
        route = route_named(row.name)
        route.id = route_id
        route.copies_between_gpus = route_table.Trait.COPIES_BETWEEN_GPUS in row.traits
        route.takes_host_buffers = route_table.Trait.TAKES_HOST_BUFFERS in row.traits
        large_routes |= route_bit(route)
        routes_between_gpus |= route_bit(route) if route.copies_between_gpus else 0
        routes_into_host_buffers |= route_bit(route) if route.takes_host_buffers else 0
        routes_that_queue |= route_bit(route) if route_table.Trait.QUEUES in row.traits else 0
        if row.name in settings.ROUTES:
            importlib.import_module(f"gpucomm._routes.{row.name}")
        if route.state_size > STATE_WORDS * sizeof(int64_t):
            raise ImportError(f"the {row.name} route's state does not fit in a Transfer")
    return 0


cdef const Route *find_route(int route_id) noexcept nogil:
    if 0 <= route_id < MAX_ROUTES and large_routes & 1LL << route_id:
        return &routes[route_id]
    return NULL


cdef const Route *first_route(int64_t mask) noexcept nogil:
    cdef int route_id
    for route_id in range(MAX_ROUTES):
        if mask & large_routes & 1LL << route_id:
            return &routes[route_id]
    return NULL


cdef void enter_route(Transfer *transfer, const Route *route) noexcept nogil:
    assert_that(transfer.route == NULL, "a transfer leaves one route before it enters the next")
    transfer.route = route
    memset(transfer.state, 0, route.state_size)


cdef bint leave_route(Transfer *transfer) noexcept nogil:
    cdef const Route *route = transfer.route
    if route != NULL and route.release != NULL and not route.release(transfer):
        return False
    transfer.route = NULL
    return True


cdef void pass_to_route(Transfer *transfer, const Control *control) noexcept nogil:
    """With no route, it was meant for one that this end has just refused."""
    cdef const Route *route = transfer.route
    if control.kind > CONTROL_FIN and route != NULL and route.on_control != NULL:
        if not route.on_control(transfer, control):
            fail_protocol(transfer.operation, &transfer.peer)


cdef int refuse(Refusal *refusal, Reason reason, const char *template, ...) noexcept nogil:
    cdef va_list arguments
    refusal.reason, refusal.fault, refusal.is_lasting = reason, Fault(NULL, 0), False
    va_start(arguments, template)
    vsnprintf(refusal.text, REFUSAL_SIZE, template, arguments)
    va_end(arguments)
    return -1


cdef Reason reason_of(const Fault *fault, bint is_of_vmm) noexcept nogil:
    if is_of_vmm:
        return VMM_FAILED
    return IPC_FAILED if strncmp(fault.call, "cuIpc", 5) == 0 else DRIVER_FAILED


cdef bint is_lasting(const Fault *fault) noexcept nogil:
    if fault.code < 0:
        return -fault.code not in (
            EAGAIN, ECONNRESET, EMFILE, ENFILE, ENOBUFS, ENOMEM, EPIPE, ESTALE
        )
    return fault.code not in (GC_ALREADY_MAPPED, GC_OUT_OF_MEMORY)


cdef int refuse_after(
    const Transfer *transfer, Refusal *refusal, const Fault *fault, bint is_of_vmm=False,
) noexcept nogil:
    cdef Reason reason = reason_of(fault, is_of_vmm)
    if transfer.is_sending:
        refuse(refusal, reason, "%s failed with %s", fault.call, result_name(fault.code))
    else:
        refuse(
            refusal, reason, "%s failed with %s when rank %d received from rank %d", fault.call,
            result_name(fault.code), transfer.operation.comm.rank, transfer.peer.rank,
        )
    refusal.fault = fault[0]
    refusal.is_lasting = is_lasting(fault)
    return -1


cdef void count_refusal(int route_id, const Refusal *refusal, char *shown) noexcept nogil:
    snprintf(shown, TEXT_SIZE, "%s: %.180s", route_name(route_id), refusal.text)
    count_fallback(refusal.reason, shown, route_id, refusal.fault.code)


cdef int map_remote_key(
    Transfer *transfer, MappingRequest *request, Refusal *refusal,
) noexcept nogil:
    cdef Fault fault
    cdef int result = request_mapping(
        request, &transfer.key.ipc_handle, transfer.operation.context, &fault
    )
    if result < 0:
        return refuse_after(transfer, refusal, &fault, is_span(transfer.key.ipc_handle.buffer_id))
    return FINISHED if result else WAITING


cdef void stand_by_in(Context *context) noexcept nogil:
    cdef int route_id
    for route_id in range(MAX_ROUTES):
        if routes[route_id].stand_by != NULL:
            routes[route_id].stand_by(context)
