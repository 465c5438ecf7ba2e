"""The exporter's side: one socket and one thread that serve every export of this process.

Only that thread reads requests. On the main thread, a signal handler that raises could lose one.
"""

import contextlib
import os
import queue
import select
import socket
import threading
import time
import warnings

from gpucomm._base import log
from gpucomm._base.errors import GpucommError
from gpucomm._base.signals import call_locked
from gpucomm._sharing import background, wire
from gpucomm._sharing.exported import Exported
from gpucomm._sharing.handle_format import FIELD_SIZE

# Connections that have shown no token yet. Beyond this many, the oldest is dropped.
MAX_STRANGERS = 64
# A finalizer may wait for the thread while it holds the lock, or on that very thread.
_CATCH_UP_SECONDS = 5

# Guards the listener, its clients and its offers. Every socket call under it is nonblocking.
# It is reentrant because a finalizer may revoke an export or close a view at any point, and a
# fork takes it so that the child knows every socket that it must close.
_lock = threading.RLock()


class Client:
    """One consumer process, or with no socket this process's own views."""

    def __init__(self, endpoint: socket.socket | None) -> None:
        self.endpoint = endpoint
        self.leases: dict[int, Offer] = {}
        self.knows_of_revocation = False

    def send(self, kind: int, request: int, content: bytes = b"") -> None:
        # A full socket loses the reply but never the client, whose views may be in use.
        if self.endpoint is not None:
            try:
                wire.send_reply(self.endpoint, kind, request, content)
            except OSError as error:
                if error.errno is None:  # a signal handler's, such as TimeoutError
                    raise

    def process(self) -> object:
        """The same if the consumer connects again."""
        return (self.endpoint is not None and wire.pid_of_peer(self.endpoint)) or self


class Offer:
    """Exported arrays and the leases on them."""

    def __init__(self, listener: "Listener", exported: Exported, opens: int | None) -> None:
        self.listener = listener
        self.exported = exported
        self._opens = opens
        self._openers: set[object] = set()
        self.token = os.urandom(FIELD_SIZE)
        self.holders: set[tuple[Client, int]] = set()
        self.revoked = False
        self._waiters: list[queue.SimpleQueue[None]] = []
        self._freeing = threading.RLock()

    def publish(self) -> None:
        """From now on the listener keeps this alive. Until then it goes with its `Export`."""
        self.listener.offers[self.token] = self
        if self.revoked:
            self.listener.offers.pop(self.token, None)

    def count_open(self, client: Client) -> None:
        if self._opens is not None:
            self._openers.add(client.process())
            if len(self._openers) == self._opens:
                self.revoke()

    def revoke(self) -> None:
        if self.listener is not _listener:
            return  # inherited by a fork: the export is the parent's
        call_locked(_lock, self._withdraw)
        if not self.holders:
            self.exported.drop()

    def _withdraw(self) -> None:
        self.revoked = True
        self.listener.offers.pop(self.token, None)
        # Consumers reopen what they hold without asking, until they are told.
        for client, _ in self.holders.copy():
            if not client.knows_of_revocation:
                client.send(wire.REVOKED, 0)
                client.knows_of_revocation = True

    def free_if_finished(self) -> bool:
        """Dropping the array may wait for the GPU, so the listener's thread never calls this."""
        if self.revoked and not self.holders:
            # With the lock, `wait_closed` outlasts a drop that is under way.
            call_locked(self._freeing, self.exported.drop)
        return True

    def wait_closed(self, timeout: float | None) -> bool:
        if self.listener is not _listener:
            return True
        deadline = None if timeout is None else time.monotonic() + timeout
        # Unlike a condition, this cannot miss a view that a finalizer closes on this thread.
        signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self._waiters.append(signals)
            while self.holders:
                signals.get(timeout=None if deadline is None else _seconds_until(deadline))
        except queue.Empty:
            self.listener.catch_up()
            if self.holders:
                return False
        finally:
            self._waiters.remove(signals)
        self.free_if_finished()
        return True

    def remove_holder(self, client: Client, lease: int) -> None:
        self.holders.discard((client, lease))
        if not self.holders:
            if self.revoked:
                background.submit(self.free_if_finished)
            for signals in self._waiters.copy():
                signals.put(None)


def _seconds_until(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0.0), threading.TIMEOUT_MAX / 2)


class Listener:
    def __init__(self) -> None:
        self.name = os.urandom(FIELD_SIZE)
        self.offers: dict[bytes, Offer] = {}  # those not revoked
        self.own_views = Client(None)
        self._clients: dict[int, Client] = {}
        self._strangers: dict[int, None] = {}  # oldest first
        self._exiting = False
        self._cannot_accept = False
        self._entrance = wire.new_socket()
        self._entrance.bind(wire.socket_name(self.name))
        self._entrance.listen(socket.SOMAXCONN)
        self._poller = select.epoll()
        self._poller.register(self._entrance, select.EPOLLIN)
        self._catching_up: list[queue.SimpleQueue[None]] = []
        self._doorbell = os.eventfd(0)
        self._poller.register(self._doorbell, select.EPOLLIN)

    def answer(self, client: Client, kind: int, lease: int, token: bytes) -> tuple[int, bytes]:
        """The reply to OPEN or RESUME."""
        return call_locked(_lock, self._answer, client, kind, lease, token)

    def _answer(self, client: Client, kind: int, lease: int, token: bytes) -> tuple[int, bytes]:
        if self._exiting:
            return wire.EXITING, b""
        offer = client.leases.get(lease)
        if kind == wire.OPEN:
            offer = self._grant(client, lease, token)
        if offer is None:
            return wire.REFUSED, b""
        try:
            return offer.exported.reply if offer.exported.is_ready() else (wire.PENDING, b"")
        except Exception as error:  # the thread must live on for the other exports
            if client is self.own_views and not isinstance(error, GpucommError):
                raise  # on the caller's thread, it may be a signal handler's
            return wire.FAILED, str(error).encode()

    def _grant(self, client: Client, lease: int, token: bytes) -> Offer | None:
        offer = self.offers.get(token)
        if offer is None or client.leases.setdefault(lease, offer) is not offer:
            return None
        client.knows_of_revocation = False
        offer.holders.add((client, lease))
        # Read again, since a finalizer may have revoked it just now and seen no holder.
        if offer.revoked:
            return None
        offer.count_open(client)
        return offer

    def release(self, client: Client, lease: int) -> None:
        """Takes no lock, since a finalizer that holds one may be waiting for this lease's end."""
        offer = client.leases.get(lease)
        if offer is not None:
            offer.remove_holder(client, lease)
            client.leases.pop(lease, None)  # last, so that an interrupted release can be repeated

    def run(self) -> None:
        while True:
            events = self._poller.poll(maxevents=64)
            with _lock:
                for descriptor, _ in events:
                    if descriptor == self._entrance.fileno():
                        self._accept()
                    elif descriptor == self._doorbell:
                        self._read_all()
                    else:
                        self._read(descriptor)
            if self._cannot_accept:
                time.sleep(0.01)
                self._cannot_accept = False

    def catch_up(self) -> None:
        """Has the thread take in what consumers have sent, so that no closed view is counted."""
        done: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._catching_up.append(done)
        os.eventfd_write(self._doorbell, 1)
        with contextlib.suppress(queue.Empty):
            done.get(timeout=_CATCH_UP_SECONDS)

    def _read_all(self) -> None:
        os.eventfd_read(self._doorbell)
        waiting = [self._catching_up.pop() for _ in range(len(self._catching_up))]
        for descriptor, _ in self._poller.poll(0):
            self._read(descriptor, most=1024)
        for done in waiting:
            done.put(None)

    def _accept(self) -> None:
        try:
            endpoint, _ = self._entrance.accept()
        except BlockingIOError:
            return
        except OSError as error:
            log.debug(f"sharing: cannot accept a consumer: {error}")
            self._cannot_accept = not self._strangers
            self._drop_oldest_stranger()
            return
        descriptor = endpoint.fileno()
        try:
            endpoint.setblocking(False)
            if not wire.is_same_user(endpoint):
                raise PermissionError("it is another user's process")
            self._poller.register(descriptor, select.EPOLLIN)
        except OSError as error:
            log.debug(f"sharing: turned a consumer away: {error}")
            endpoint.close()
            return
        self._clients[descriptor] = Client(endpoint)
        self._strangers[descriptor] = None
        self._read(descriptor)
        if len(self._strangers) > MAX_STRANGERS:
            self._drop_oldest_stranger()

    def _drop_oldest_stranger(self) -> None:
        if self._strangers:
            self._disconnect(next(iter(self._strangers)))

    def _read(self, descriptor: int, most: int = 1) -> None:
        for _ in range(most):
            client = self._clients.get(descriptor)
            if client is None or client.endpoint is None:
                return
            try:
                message = client.endpoint.recv(wire.REQUEST.size + 1)
            except BlockingIOError:
                return
            except OSError:
                message = b""
            if len(message) != wire.REQUEST.size:
                self._disconnect(descriptor)
                return
            kind, request, lease, token = wire.REQUEST.unpack(message)
            if kind == wire.RELEASE:
                self.release(client, lease)
            elif kind in (wire.OPEN, wire.RESUME):
                outcome, content = self.answer(client, kind, lease, token)
                client.send(outcome, request, content)
                if client.leases:
                    self._strangers.pop(descriptor, None)
            else:
                self._disconnect(descriptor)

    def _disconnect(self, descriptor: int) -> None:
        self._strangers.pop(descriptor, None)
        client = self._clients.pop(descriptor, None)
        if client is not None and client.endpoint is not None:
            self._poller.unregister(descriptor)
            client.endpoint.close()
            for lease in list(client.leases):
                self.release(client, lease)

    def warn_of_open_views(self) -> None:
        if self._clients:
            self.catch_up()
        with _lock:
            held = {offer for client in self._clients.values() for offer in client.leases.values()}
        if held:
            warnings.warn(
                f"this process is exiting while other processes have views of {len(held)} of its "
                "exports, and those views become invalid; call Export.wait_closed() first",
                RuntimeWarning,
                stacklevel=1,
            )

    def stop_granting(self) -> None:
        """Keeps the thread out of the driver while that shuts down. Releases are still served.

        The thread ends with the interpreter, but the process may stay, as in MPI_Finalize. So
        consumers are told now, and none is left waiting for a reply.
        """
        if self is not _listener:
            return  # inherited by a fork
        with _lock:
            self._exiting = True
            self._poller.unregister(self._entrance)
            self._entrance.close()
            for client in list(self._clients.values()):
                client.send(wire.EXITING, 0)

    def close_sockets(self) -> None:
        # Closing only: a forked child shares the poller's contents with its parent.
        self._entrance.close()
        for client in self._clients.values():
            if client.endpoint is not None:
                client.endpoint.close()


_listener: Listener | None = None
# Their arrays' destructors would call a driver that a forked child cannot use.
_inherited: list[Listener] = []


def existing() -> Listener | None:
    return _listener


def get() -> Listener:
    return _listener or call_locked(_lock, _start)


def _start() -> Listener:
    global _listener
    if _listener is None:
        background.start()
        listener = Listener()
        background.start_thread(listener.run, "gpucomm-share")
        background.at_exit(listener.stop_granting)
        background.after_children_end(listener.warn_of_open_views)
        _listener = listener
    return _listener


def _forget_parent() -> None:
    """Open sockets in the child would hide the parent's death from its consumers."""
    global _listener
    if _listener is not None:
        _listener.close_sockets()
        _inherited.append(_listener)
        _listener = None


# The lock's own methods, since a signal handler could raise on entry to a function.
os.register_at_fork(
    before=_lock.acquire,
    after_in_parent=_lock.release,
    after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
)
os.register_at_fork(after_in_child=_forget_parent)
