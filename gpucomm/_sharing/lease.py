"""A consumer's hold on an export, from the first open until the last array made from it is gone."""

import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable

from gpucomm._base.errors import (
    DriverError,
    ExporterGoneError,
    RevokedHandleError,
    SharingError,
)
from gpucomm._sharing import background, connection, layout, wire
from gpucomm._sharing.attachment import Attachment
from gpucomm._sharing.view import SharedView

_CONNECT_ATTEMPTS = 3
_LONGEST_PAUSE = 0.002

_leases: set["Lease"] = set()  # keeps their weak references, and so the callbacks, alive
_latest: dict[bytes, "Lease"] = {}  # by token
_exit_is_watched = False


class Pin:
    """The owner that a view names, and so what every array made from it keeps alive."""

    __slots__ = ("__weakref__",)


class Lease:
    """Ends when its `Pin` dies: at once on its own thread, and in any case in the background."""

    _placement: layout.Placement

    def __init__(self, exporter: bytes, token: bytes, pin: Pin) -> None:
        self.token = token
        self.epoch = -1
        self._attachment = Attachment()
        self._thread = threading.get_ident()
        self._closing_thread: int | None = None
        self._ending = threading.RLock()
        self.connection, self.number = connection.reserve_lease(exporter)
        self.pin = weakref.ref(pin, self._on_unpinned)
        self._trigger = background.submit_when_gone(pin, self._end)
        _leases.add(self)

    def confirm(self) -> bytes:
        """Has the exporter grant the lease, and returns the array's description."""
        kind, content, epoch = self.connection.ask(wire.OPEN, self.number, self.token)
        began = time.monotonic()
        while kind == wire.PENDING:
            time.sleep(min((time.monotonic() - began) / 4, _LONGEST_PAUSE))
            kind, content, _ = self.connection.ask(wire.RESUME, self.number, self.token)
        if kind == wire.GRANTED:
            self.epoch = epoch
            return content
        if kind == wire.REFUSED:
            raise RevokedHandleError(
                "the handle is revoked: its exporter no longer offers the array"
            )
        if kind == wire.EXITING:
            raise ExporterGoneError("the process that made the handle is exiting")
        raise SharingError(f"the exporting process failed: {content.decode(errors='replace')}")

    def attach(self) -> None:
        self._placement = layout.decode(self.confirm())
        try:
            self._attachment.attach(self._placement.allocation, self._placement.device)
        except DriverError as error:
            if not self.connection.is_alive():
                raise connection.ConnectionLost from None
            raise SharingError(
                f"the exporter's memory cannot be mapped: {error}. CUDA IPC does not work in "
                "every container, nor reliably on WSL2"
            ) from error
        layout.check_fit(self._placement, self._attachment.size)

    def new_view(self, pin: Pin) -> SharedView:
        _, device, offset, shape, strides, element, readonly = self._placement
        address = self._attachment.base + offset
        view = SharedView._wrap(address, shape, strides, element, device, readonly, pin)
        view._lease = self
        return view

    def exporter_alive(self) -> bool:
        return self.connection.is_alive()

    def close_view(self, unpin: Callable[[], None]) -> None:
        """Waits outside the weak reference's callback, which would swallow an interrupt."""
        try:
            self._closing_thread = threading.get_ident()
            unpin()
        finally:
            self._closing_thread = None
        if self.pin() is None:
            self._end()

    def finish_work(self) -> None:
        if isinstance(self.connection, connection.RemoteConnection) and self.connection.is_alive():
            self._attachment.finish_work()

    def _on_unpinned(self, _: object) -> None:
        # Another thread may be a framework's own, which must not wait for the GPU.
        is_own_thread = threading.get_ident() == self._thread
        if is_own_thread and self._closing_thread != self._thread and not sys.is_finalizing():
            self._end()

    def _end(self) -> bool:
        """Unmaps first, since the exporter may free as soon as it hears. False means try again."""
        if self not in _leases:  # ended, or inherited by a fork
            return True
        with self._ending:
            if self not in _leases:
                return True
            if _latest.get(self.token) is self:
                _latest.pop(self.token, None)
            if not self._attachment.detach():
                return False
            if not self.connection.release(self.number):
                return False
            _leases.discard(self)
            self.pin = self._trigger = _no_pin  # breaks the cycles through the callbacks
            return True


_no_pin = weakref.ref(Pin())


def open_view(machine: bytes, exporter: bytes, token: bytes) -> SharedView:
    # A living exporter may drop a connection that has shown no token yet.
    for _ in range(_CONNECT_ATTEMPTS):
        try:
            return _open_once(exporter, token)
        except connection.ConnectionLost:
            pass
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or a kept traceback keeps the lease
            raise
    raise connection.not_found(machine)


def _open_once(exporter: bytes, token: bytes) -> SharedView:
    lease = _latest.get(token)
    pin = None if lease is None else lease.pin()
    if lease is None or pin is None:
        background.start()
        _watch_exit()
        pin = Pin()
        lease = Lease(exporter, token, pin)
        lease.attach()
        _latest[token] = lease
    elif not lease.connection.stands(lease.epoch):
        lease.confirm()
    return lease.new_view(pin)


def _watch_exit() -> None:
    global _exit_is_watched
    if not _exit_is_watched:
        background.after_children_end(_finish_all_work)
        _exit_is_watched = True


def _finish_all_work() -> None:
    """An exit closes the views, and exporters take that to mean that the writes are done."""
    for lease in _leases.copy():
        lease.finish_work()


def _forget_parent() -> None:
    global _exit_is_watched
    _exit_is_watched = False
    _leases.clear()
    _latest.clear()


os.register_at_fork(after_in_child=_forget_parent)
