"""Carries pieces of VMM memory between processes, since a descriptor cannot ride in a message.

An exporter has one socket, and one thread that needs neither the GIL nor MPI. An importer connects
for each span, and asks for a piece at a time. Each end closes a piece's descriptor at once, so a
span of any length takes two of them.
"""

from libc.errno cimport EAGAIN, EINTR, EMFILE, ENFILE, EPROTO, ETIMEDOUT
from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport atexit
from libc.string cimport memcpy, memset, strstr
from posix.fcntl cimport fcntl
from posix.unistd cimport close

from gpucomm._base.threads cimport (
    atomic_load, atomic_store, monotonic_seconds, pthread_atfork, pthread_detach,
    pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock, pthread_self, pthread_setname_np,
    pthread_t, start_thread, usleep,
)
from gpucomm._driver.table cimport failed
from gpucomm._driver.vmm cimport (
    Reservation, Shareable, allow_access, append_import, free_reservation, reserve,
)
from gpucomm._memory.ipc_handle cimport SECRET_SIZE, process_identity
from gpucomm._memory.vmm_spans cimport export_piece_of

from gpucomm._base import settings


cdef extern from "gpucomm/sockets.h" nogil:
    struct pollfd:
        int fd
        short events, revents

    enum: POLLIN
    int poll(pollfd *watched, unsigned long count, int milliseconds)
    int gc_open_socket(const char *name, bint listens)
    int gc_accept(int listener)
    void gc_hang_up(int fd)
    int gc_send(int fd, const void *content, size_t size, int descriptor)
    int gc_receive(int fd, void *content, size_t size, int *descriptor)
    int gc_await_input(int fd, double seconds)


cdef extern from "<fcntl.h>":
    enum: F_DUPFD_CLOEXEC


cdef enum:
    MAX_CONNECTIONS = 256  # beyond it, the one that has been silent longest is dropped
    EXPORTERS_CALLS = 5


cdef struct Request:
    uint64_t span
    uint64_t offset
    char secret[<int>SECRET_SIZE]


cdef struct Reply:
    int code  # as a Fault's
    unsigned call  # its place in `exporters_calls`
    uint64_t size
    Shareable piece  # its descriptor travels beside it


# Only the thread writes it, once that runs. It takes a descriptor out before closing it, so that a
# forked child closes none that has become someone else's.
cdef struct Server:
    int count
    pollfd sockets[1 + MAX_CONNECTIONS]  # the listener, and then the connections
    double last_heard[1 + MAX_CONNECTIONS]
    # Given up when no other is left, so that an importer hears of that and does not wait.
    int spare_descriptor


cdef double open_timeout = settings.OPEN_TIMEOUT
cdef double SECONDS_AFTER_A_SIGNAL = 0.1

# Those that can fail in an export, as the importer names them. The last stands for any other.
cdef const char *exporters_calls[EXPORTERS_CALLS]
exporters_calls[:] = [
    b"the exporter's cuCtxGetCurrent", b"the exporter's cuCtxPushCurrent",
    b"the exporter's cuMemRetainAllocationHandle", b"the exporter's cuPointerGetAttributes",
    b"the exporter's cuMemExportToShareableHandle",
]

cdef Server server
cdef pthread_mutex_t start_lock
cdef int64_t is_started = False  # atomic
cdef pthread_mutex_t driver_lock  # held while the thread is in the driver
cdef bint is_exiting = False


cdef int open_socket(uint64_t process, bint listens) noexcept nogil:
    cdef char name[32]
    snprintf(name, sizeof(name), "gpucomm-vmm-%016llx", <unsigned long long>process)
    return gc_open_socket(name, listens)


cdef unsigned number_of(const char *call) noexcept nogil:
    cdef unsigned number = 0
    while number < EXPORTERS_CALLS - 1 and strstr(exporters_calls[number], call) == NULL:
        number += 1
    return number


cdef bint answer(int connection) noexcept nogil:
    """False if the connection is to be dropped."""
    cdef Request request
    cdef Reply reply
    cdef Fault fault
    cdef int code = gc_receive(connection, &request, sizeof(request), NULL)
    if code < 0:
        return code == -EAGAIN
    memset(&reply, 0, sizeof(reply))
    pthread_mutex_lock(&driver_lock)
    cdef bint is_answered = not is_exiting
    if is_answered and export_piece_of(
        request.span, request.secret, request.offset, &reply.size, &reply.piece, &fault
    ) < 0:
        reply.code = fault.code
        reply.call = number_of(fault.call)
    pthread_mutex_unlock(&driver_lock)
    if not is_answered:
        return False
    code = gc_send(connection, &reply, sizeof(reply), reply.piece.descriptor)
    if reply.piece.descriptor >= 0:
        close(reply.piece.descriptor)
    return code == 0


cdef void drop_connection(int index) noexcept nogil:
    cdef int connection = server.sockets[index].fd
    server.count -= 1
    server.sockets[index] = server.sockets[server.count]
    server.last_heard[index] = server.last_heard[server.count]
    gc_hang_up(connection)


cdef void drop_quietest() noexcept nogil:
    cdef int index, quietest = 1
    for index in range(2, server.count):
        if server.last_heard[index] < server.last_heard[quietest]:
            quietest = index
    drop_connection(quietest)


cdef void accept_connection() noexcept nogil:
    cdef int connection = gc_accept(server.sockets[0].fd), spare = server.spare_descriptor
    if connection in (-EMFILE, -ENFILE) and spare >= 0:
        server.spare_descriptor = -1
        close(spare)
    elif connection < 0:
        usleep(1000)  # the listener may stay readable
    else:
        if server.count > MAX_CONNECTIONS:
            drop_quietest()
        server.sockets[server.count] = pollfd(connection, POLLIN, 0)
        server.last_heard[server.count] = monotonic_seconds()
        server.count += 1


cdef void *serve(void *_unused) noexcept nogil:
    cdef int index
    pthread_setname_np(pthread_self(), "gpucomm vmm")
    while True:
        # It fails if `ulimit -n` has fallen below their number.
        if poll(server.sockets, server.count, -1) < 0:
            if server.count > 1:
                drop_quietest()
            usleep(1000)
            continue
        for index in range(server.count - 1, 0, -1):
            if server.sockets[index].revents:
                server.last_heard[index] = monotonic_seconds()
                if not answer(server.sockets[index].fd):
                    drop_connection(index)
        if server.spare_descriptor < 0 and server.count == 1 and not server.sockets[0].revents:
            server.spare_descriptor = fcntl(server.sockets[0].fd, F_DUPFD_CLOEXEC, 0)
        if server.sockets[0].revents:
            accept_connection()


cdef void close_sockets() noexcept nogil:
    if server.count and server.spare_descriptor >= 0:
        close(server.spare_descriptor)
    while server.count:
        server.count -= 1
        close(server.sockets[server.count].fd)


cdef void stay_out_of_driver() noexcept nogil:
    """C's exit handlers run after MPI's last messages, and this one before the driver's own."""
    global is_exiting
    pthread_mutex_lock(&driver_lock)
    is_exiting = True
    pthread_mutex_unlock(&driver_lock)


cdef int start_server(Fault *fault) noexcept nogil:
    cdef pthread_t thread
    cdef int listener = open_socket(process_identity(), True)
    if listener < 0:
        return -failed(listener, "opening the socket for VMM memory", fault)
    server.sockets[0] = pollfd(listener, POLLIN, 0)
    server.spare_descriptor, server.count = fcntl(listener, F_DUPFD_CLOEXEC, 0), 1
    if (
        failed(-EMFILE if server.spare_descriptor < 0 else 0, "fcntl", fault)
        or failed(-start_thread(&thread, serve), "pthread_create", fault)
    ):
        close_sockets()
        return -1
    pthread_detach(thread)
    atexit(stay_out_of_driver)
    atomic_store(&is_started, True)
    return 0


cdef int start_serving_pieces(Fault *fault) noexcept nogil:
    if atomic_load(&is_started):
        return 0
    pthread_mutex_lock(&start_lock)
    cdef int result = 0 if atomic_load(&is_started) else start_server(fault)
    pthread_mutex_unlock(&start_lock)
    return result


cdef void after_fork_in_child() noexcept nogil:
    """An open listener in the child would keep importers waiting after its parent's death."""
    close_sockets()
    memset(&start_lock, 0, sizeof(start_lock))
    memset(&driver_lock, 0, sizeof(driver_lock))
    atomic_store(&is_started, False)


pthread_atfork(NULL, NULL, after_fork_in_child)


# The importer's side.

cdef int await_reply(int connection, Reply *reply) noexcept nogil:
    """0, or the negative of an errno."""
    cdef double deadline = monotonic_seconds() + open_timeout
    cdef int ready, descriptor = -1, if_late = -ETIMEDOUT
    while (ready := gc_await_input(connection, deadline - monotonic_seconds())) == -EINTR:
        deadline, if_late = min(deadline, monotonic_seconds() + SECONDS_AFTER_A_SIGNAL), -EINTR
    if ready <= 0:
        return ready or if_late
    cdef int code = gc_receive(connection, reply, sizeof(Reply), &descriptor)
    reply.piece.descriptor = descriptor
    return code


cdef int map_pieces(
    int connection, Request *request, Reservation *reservation, Fault *fault,
) noexcept nogil:
    """It asks for the next piece before it maps this one, so that both processes work at once."""
    cdef Reply reply
    cdef int code = gc_send(connection, request, sizeof(Request), -1), result = 0
    while result == 0 and reservation.mapped < reservation.size:
        memset(&reply, 0, sizeof(reply))
        reply.piece.descriptor = -1
        code = code or await_reply(connection, &reply)
        if code == 0 and reply.code == 0:
            code = 0 if 0 < reply.size <= reservation.size - reservation.mapped else -EPROTO
        if (
            failed(code, "fetching VMM memory from its exporter", fault)
            or failed(reply.code, exporters_calls[reply.call % EXPORTERS_CALLS], fault)
        ):
            result = -1
        else:
            request.offset += reply.size
            if request.offset < reservation.size:
                code = gc_send(connection, request, sizeof(Request), -1)
            result = append_import(reservation, &reply.piece, reply.size, fault)
        if reply.piece.descriptor >= 0:
            close(reply.piece.descriptor)
    return result


cdef int map_span(
    const IpcHandle *ipc_handle, Context *context, gc_address *base, Fault *fault,
) noexcept nogil:
    cdef Reservation reservation
    cdef Request request
    cdef int connection = open_socket(ipc_handle.process, False)
    if connection < 0:
        return -failed(connection, "connecting to the exporter of VMM memory", fault)
    request.span, request.offset = ipc_handle.buffer_id, 0
    memcpy(request.secret, ipc_handle.key.span.secret, SECRET_SIZE)
    cdef int result = (
        reserve(&reservation, ipc_handle.size, fault)
        or map_pieces(connection, &request, &reservation, fault)
        or allow_access(&reservation, context.device, fault)
    )
    gc_hang_up(connection)
    if result < 0:
        free_reservation(context, &reservation)
    base[0] = reservation.base
    return result
