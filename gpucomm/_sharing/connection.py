"""The consumer's side: one connection to each exporter, which holds this process's leases."""

import errno
import itertools
import os
import select
import socket
import sys
import threading
import time

from gpucomm._base import settings
from gpucomm._base.errors import ExporterGoneError, ForeignHandleError, SharingError
from gpucomm._base.signals import call_locked
from gpucomm._sharing import listener, tree, wire
from gpucomm._sharing.handle_format import FIELD_SIZE

# Connections with no lease are kept, to spare the next open a connect, up to this many.
MAX_IDLE_CONNECTIONS = 32

# In place of a reply's kind: this process had no descriptor to spare for its content.
FILE_LOST = -1

_NO_TOKEN = bytes(FIELD_SIZE)
# A reply usually comes this soon, and is seen sooner without a sleep to wake from.
_SECONDS_OF_POLLING = 0.0003

# Guards `_connections`, and which of them have leases. Reentrant for the sake of finalizers;
# a fork takes it so that the child knows every socket that it must close.
_lock = threading.RLock()
_numbers = itertools.count(1)


class ConnectionLost(Exception):
    """The exporter has ended, or has dropped a connection that held no lease."""


class RemoteConnection:
    def __init__(self, exporter: bytes) -> None:
        self.leases: set[int] = set()
        self._exporter = exporter
        self._socket = wire.new_socket()
        self._connected = False
        self._lost = False
        self._exporter_is_exiting = False
        self._talking = threading.RLock()
        self._replies: dict[int, tuple[int, bytes, int] | None] = {}
        # Counts hints of a revocation. A grant is known to stand until this moves on.
        self._epoch = 0

    def ask(self, kind: int, lease: int, token: bytes) -> tuple[int, bytes, int]:
        """The reply's kind and content, and the epoch in which it was made."""
        deadline = time.monotonic() + settings.OPEN_TIMEOUT
        return call_locked(self._talking, self._ask, kind, lease, token, deadline)

    def _ask(self, kind: int, lease: int, token: bytes, deadline: float) -> tuple[int, bytes, int]:
        request = next(_numbers)
        self._replies[request] = None
        try:
            if self._exporter_is_exiting:
                return wire.EXITING, b"", self._epoch
            if not self._connected:
                self._connect(deadline)
            while not self._send(kind, request, lease, token):
                self._wait(select.POLLOUT, deadline)
            self._poll_briefly()
            while (reply := self._replies[request]) is None:
                if self._exporter_is_exiting:
                    return wire.EXITING, b"", self._epoch
                if self._wait(select.POLLIN, deadline):
                    self._receive()
            return reply
        finally:
            del self._replies[request]

    def stands(self, epoch: int) -> bool:
        """Whether a grant of that epoch is surely not revoked. Costs no round trip.

        `revoke` writes to this socket before it returns, so an empty socket is proof.
        """
        return call_locked(self._talking, self._stands, epoch)

    def _stands(self, epoch: int) -> bool:
        return epoch == self._epoch and not self._lost and not self._poll(select.POLLIN, 0)

    def release(self, lease: int) -> bool:
        """False if the socket is full. Takes no lock, so a finalizer may call it."""
        try:
            if self._connected and not self._send(wire.RELEASE, 0, lease, _NO_TOKEN):
                return False
        except ConnectionLost:
            pass
        self.leases.discard(lease)
        return True

    def is_alive(self) -> bool:
        return not self._lost and not (self._connected and self._poll(select.POLLHUP, 0))

    def close(self) -> None:
        self._lost = True
        self._socket.close()

    def _connect(self, deadline: float) -> None:
        while (code := self._socket.connect_ex(wire.socket_name(self._exporter))) == errno.EAGAIN:
            _check_deadline(deadline)  # the exporter's backlog is full
            time.sleep(0.005)
        if code not in (0, errno.EISCONN):  # an earlier try may have been interrupted
            self._lost = True
            if code in (errno.ECONNREFUSED, errno.ENOENT):
                raise ConnectionLost
            raise SharingError(f"cannot reach the exporting process: {os.strerror(code)}")
        if not wire.is_same_user(self._socket):
            self._lost = True
            raise ForeignHandleError("the handle was made by another user's process")
        self._connected = True

    def _send(self, kind: int, request: int, lease: int, token: bytes) -> bool:
        if not self._lost:
            try:
                self._socket.send(
                    wire.REQUEST.pack(kind, request, lease, token), socket.MSG_NOSIGNAL
                )
                return True
            except BlockingIOError:
                return False
            except ConnectionError:
                self._lost = True
        raise ConnectionLost

    def _poll(self, events: int, milliseconds: int) -> bool:
        # A poller serves one call at a time, and a new one costs no system call.
        poller = select.poll()
        poller.register(self._socket, events)
        return bool(poller.poll(milliseconds))

    def _poll_briefly(self) -> None:
        end = time.monotonic() + _SECONDS_OF_POLLING
        while not self._poll(select.POLLIN, 0) and time.monotonic() < end:
            os.sched_yield()  # the exporter may need this core

    def _wait(self, events: int, deadline: float) -> bool:
        # In short spells, since an open inside a finalizer may have taken the reply in.
        if self._poll(events, 100):
            return True
        _check_deadline(deadline)
        return False

    def _receive(self) -> None:
        # Raised first, so that an interrupt cannot lose a notice between reading and counting.
        self._epoch += 1
        try:
            # Seen before it is taken, for the same reason.
            if self._socket.recv(1, socket.MSG_PEEK) == bytes([wire.EXITING]):
                self._exporter_is_exiting = True
            message, is_file_lost = wire.receive_reply(self._socket, tree.MAX_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            message, is_file_lost = b"", False
        if len(message) < wire.REPLY.size:
            self._lost = True
            raise ConnectionLost
        kind, request = wire.REPLY.unpack_from(message)
        # A reply that nobody awaits counts as a notice too: it may have crowded one out.
        if request in self._replies:
            self._epoch -= 1
            kind = FILE_LOST if is_file_lost else kind
            self._replies[request] = kind, message[wire.REPLY.size :], self._epoch


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise SharingError(
            f"the exporting process has not answered for {settings.OPEN_TIMEOUT:g} seconds "
            "(GPUCOMM_OPEN_TIMEOUT): it is stopped, out of file descriptors or holding the GIL"
        )


class OwnConnection:
    """The same services for this process's own exports, with no socket."""

    def __init__(self, server: listener.Listener) -> None:
        self._server = server

    def ask(self, kind: int, lease: int, token: bytes) -> tuple[int, bytes, int]:
        return *self._server.answer(self._server.own_views, kind, lease, token), 0

    def stands(self, epoch: int) -> bool:
        return False  # asking is as cheap

    def release(self, lease: int) -> bool:
        self._server.release(self._server.own_views, lease)
        return True

    def is_alive(self) -> bool:
        return True


Connection = RemoteConnection | OwnConnection

_connections: dict[bytes, RemoteConnection] = {}
_retired: list[RemoteConnection] = []  # lost, and closed once their leases end


def reserve_lease(exporter: bytes) -> tuple[Connection, int]:
    """A connection, and a lease number that keeps it open until it is released."""
    lease = next(_numbers)
    server = listener.existing()
    if server is not None and server.name == exporter:
        return OwnConnection(server), lease
    return call_locked(_lock, _reserve_remote, exporter, lease), lease


def _reserve_remote(exporter: bytes, lease: int) -> RemoteConnection:
    connection = _connections.get(exporter)
    if connection is None or connection._lost:
        _close_unneeded()
        connection = _connections[exporter] = RemoteConnection(exporter)
    connection.leases.add(lease)
    return connection


def _close_unneeded() -> None:
    idle = 0
    for exporter, connection in reversed(list(_connections.items())):
        idle += not connection.leases
        if not connection.is_alive() or (idle > MAX_IDLE_CONNECTIONS and not connection.leases):
            _retired.append(_connections.pop(exporter))
    for connection in [connection for connection in _retired if not connection.leases]:
        _retired.remove(connection)
        connection.close()


def is_listening(exporter: bytes) -> bool:
    """For an exporter that this process has no lease from. It does not wait."""
    with wire.new_socket() as endpoint:
        return endpoint.connect_ex(wire.socket_name(exporter)) != errno.ECONNREFUSED


def not_found(machine: bytes) -> SharingError:
    if machine != wire.THIS_MACHINE:
        return ForeignHandleError(
            "the handle was made on another machine, or before this one restarted: "
            "device memory can be shared only within a machine"
        )
    return ExporterGoneError(
        "the process that made the handle has ended, or is in another network namespace"
    )


class _Farewell:
    """Ends the leases when the interpreter empties this module, after the program's objects.

    A daemon thread can keep a view for good, and the process can then wait in MPI_Finalize for
    an exporter that waits for the view.
    """

    def __init__(self) -> None:
        self._module = sys.modules[__name__]  # only a module that still lives is emptied
        self._current, self._retired = _connections, _retired

    def __del__(self) -> None:
        for connection in [*self._current.values(), *self._retired]:
            connection.close()


_farewell = _Farewell()


def _forget_parent() -> None:
    """Open sockets in the child would keep the parent's leases after its death."""
    for connection in [*_connections.values(), *_retired]:
        connection.close()
    _connections.clear()
    _retired.clear()


# The lock's own methods, since a signal handler could raise on entry to a function.
os.register_at_fork(
    before=_lock.acquire,
    after_in_parent=_lock.release,
    after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
)
os.register_at_fork(after_in_child=_forget_parent)
