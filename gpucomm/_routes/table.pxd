# Safe on any thread without the GIL, once `load_routes` has run.
from libc.stdint cimport int64_t

from gpucomm._base.counters cimport Reason
from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault
from gpucomm._memory.api cimport MappingRequest
from gpucomm._progress.api cimport Control
from gpucomm._routes.route cimport Refusal, Route, Transfer


# For a route's module, as it is imported. Set its `state_size` and its functions.
cdef Route *route_named(str name) except NULL
# Imports the modules of the routes that the settings allow. MPI must be running.
cdef int load_routes() except -1
# NULL unless that is a route for large messages. Only an allowed one has functions.
cdef const Route *find_route(int route_id) noexcept nogil
# The first route in the mask, or NULL.
cdef const Route *first_route(int64_t mask) noexcept nogil
cdef int64_t routes_between_gpus, routes_into_host_buffers, routes_that_queue, maps_vmm  # masks
# Outside a pass: what a first send in the context would have the routes allocate.
cdef void stand_by_in(Context *context) noexcept nogil

# Makes it the transfer's route, with fresh state.
cdef void enter_route(Transfer *transfer, const Route *route) noexcept nogil
# True, and then the transfer has no route, once that has given everything back.
cdef bint leave_route(Transfer *transfer) noexcept nogil
# For a control message that the rendezvous itself has no use for.
cdef void pass_to_route(Transfer *transfer, const Control *control) noexcept nogil

# Both return -1.
cdef int refuse(Refusal *refusal, Reason reason, const char *template, ...) noexcept nogil
cdef int refuse_after(
    const Transfer *transfer, Refusal *refusal, const Fault *fault, bint is_of_vmm=*) noexcept nogil
# What a failure means for a way that maps a peer's memory.
cdef Reason reason_of(const Fault *fault, bint is_of_vmm) noexcept nogil
cdef bint is_lasting(const Fault *fault) noexcept nogil
# Counts it for `stats`, and writes the text that is shown there.
cdef void count_refusal(int route_id, const Refusal *refusal, char *shown) noexcept nogil

# For `accept`: maps the allocation that the key names.
cdef int map_remote_key(
    Transfer *transfer, MappingRequest *request, Refusal *refusal) noexcept nogil


cdef inline int64_t route_bit(const Route *route) noexcept nogil:
    return 1LL << route.id
