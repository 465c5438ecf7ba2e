"""Asks an exporter which of its allocations it has freed, and answers that question for peers.

The driver tells neither an importer nor gpucomm of a free. The importer asks, so that an exporter
whose memory nobody has mapped sleeps. Only processes of the same user get an answer.
"""

from libc.errno cimport EAGAIN, ECONNABORTED, EINTR, errno
from libc.stdint cimport int64_t
from libc.stdio cimport snprintf
from libc.string cimport memset
from posix.time cimport timeval
from posix.types cimport uid_t
from posix.unistd cimport close, geteuid

from gpucomm._base.log cimport LOG_INFO, log
from gpucomm._base.threads cimport (
    atomic_exchange, atomic_load, pthread_atfork, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock, pthread_t, start_thread, usleep,
)
from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport Fault
from gpucomm._memory.exports cimport process_identity

import atexit

cdef extern from "<sys/socket.h>" nogil:
    ctypedef unsigned socklen_t
    struct sockaddr
    struct ucred:
        uid_t uid
    enum:
        AF_UNIX, SOCK_SEQPACKET, SOCK_CLOEXEC, SOMAXCONN, MSG_NOSIGNAL
        SOL_SOCKET, SO_PEERCRED, SO_RCVTIMEO, SO_SNDTIMEO
    int socket(int domain, int kind, int protocol)
    int bind(int descriptor, const sockaddr *address, socklen_t size)
    int listen(int descriptor, int backlog)
    int accept4(int descriptor, sockaddr *address, socklen_t *size, int flags)
    int connect(int descriptor, const sockaddr *address, socklen_t size)
    int getsockopt(int descriptor, int level, int name, void *value, socklen_t *size)
    int setsockopt(int descriptor, int level, int name, const void *value, socklen_t size)
    ssize_t send(int descriptor, const void *data, size_t size, int flags)
    ssize_t recv(int descriptor, void *data, size_t size, int flags)

cdef extern from "<sys/un.h>" nogil:
    struct sockaddr_un:
        unsigned short sun_family
        char sun_path[108]

cdef int64_t was_started = 0
cdef int listener = -1
cdef pthread_mutex_t lock  # held while the driver is asked, so that an exit can wait for that
cdef bint exiting = False


cdef socklen_t name_socket(uint64_t process, sockaddr_un *address) noexcept nogil:
    """In Linux's abstract namespace, so that it goes with its process."""
    memset(address, 0, sizeof(sockaddr_un))
    address.sun_family = AF_UNIX
    return sizeof(address.sun_family) + 1 + snprintf(
        &address.sun_path[1], 64, "gpucomm.exports.%016llx", <unsigned long long>process
    )


cdef void limit_waits(int connection) noexcept nogil:
    cdef timeval patience
    patience.tv_sec, patience.tv_usec = 1, 0
    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience))
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience))


cdef bint is_same_user(int connection) noexcept nogil:
    cdef ucred peer
    cdef socklen_t size = sizeof(peer)
    if getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0:
        return False
    return peer.uid == geteuid()


cdef void answer(int connection) noexcept nogil:
    cdef Question questions[MAX_QUESTIONS]
    cdef Memory memory
    cdef Fault fault
    cdef size_t index
    limit_waits(connection)
    cdef ssize_t size = recv(connection, questions, sizeof(questions), 0)
    if size <= 0:
        return
    pthread_mutex_lock(&lock)
    for index in range(<size_t>size // sizeof(Question)):
        questions[index].is_gone = exiting or (
            query_memory(questions[index].base, &memory, &fault) == 0
            and memory.buffer_id != questions[index].buffer_id
        )
    pthread_mutex_unlock(&lock)
    send(connection, questions, size, MSG_NOSIGNAL)


cdef void *serve(void *unused) noexcept nogil:
    cdef int connection
    <void>unused
    while True:
        connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC)
        if connection >= 0:
            if is_same_user(connection):
                answer(connection)
            close(connection)
        elif errno not in (EINTR, ECONNABORTED):
            usleep(500000)  # out of descriptors, most likely


cdef void answer_importers() noexcept nogil:
    global listener
    cdef sockaddr_un address
    cdef pthread_t thread
    if atomic_load(&was_started) or atomic_exchange(&was_started, 1):
        return
    cdef socklen_t size = name_socket(process_identity(), &address)
    listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)
    if (
        listener < 0 or bind(listener, <sockaddr *>&address, size) != 0
        or listen(listener, SOMAXCONN) != 0 or start_thread(&thread, serve) != 0
    ):
        log(LOG_INFO, "ipc: cannot listen on a socket, so peers close every idle mapping of ours")
        close(listener)
        listener = -1


cdef void ask_exporter(uint64_t process, Question *questions, int count) noexcept nogil:
    cdef sockaddr_un address
    cdef socklen_t address_size = name_socket(process, &address)
    cdef ssize_t size = count * sizeof(Question)
    cdef int index
    cdef int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)
    if connection < 0:
        return
    limit_waits(connection)
    (&errno)[0] = 0
    if not (
        connect(connection, <sockaddr *>&address, address_size) == 0 and is_same_user(connection)
        and send(connection, questions, size, MSG_NOSIGNAL) == size
        and recv(connection, questions, size, 0) == size
    ):
        for index in range(count):
            questions[index].is_gone = errno not in (EAGAIN, EINTR)
    close(connection)


def _stop() -> None:
    """The thread must not be inside the driver while that shuts down."""
    global exiting
    with nogil:
        pthread_mutex_lock(&lock)
        exiting = True
        pthread_mutex_unlock(&lock)


cdef void after_fork_in_child() noexcept nogil:
    """The child's copy of the socket would hide the parent's end from its peers."""
    global listener, was_started
    if listener >= 0:
        close(listener)
    listener, was_started = -1, 0
    memset(&lock, 0, sizeof(lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
atexit.register(_stop)
