"""A consumer's hold on an export, from the first open until the last array made from it is gone."""

import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from gpucomm._base.errors import (
    DriverError,
    DriverUnavailableError,
    ExporterGoneError,
    RevokedHandleError,
    SharingError,
)
from gpucomm._base.signals import call_locked
from gpucomm._driver.table import fork_problem
from gpucomm._sharing import background, connection, layout, tree, wire
from gpucomm._sharing.attachment import Attachment, finish_work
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

    _contents: layout.Contents

    def __init__(self, exporter: bytes, token: bytes, pin: Pin) -> None:
        self.token = token
        self.epoch = -1
        self._exporter = exporter
        self._attachments: dict[tuple[bytes, int], Attachment] = {}  # by allocation and device
        self._thread = threading.get_ident()
        self._closing_thread: int | None = None
        self._ending = threading.RLock()
        self.connection, self.number = connection.reserve_lease(exporter)
        self.pin = weakref.ref(pin, self._on_unpinned)
        self._trigger = background.submit_when_gone(pin, self._end)
        _leases.add(self)

    def confirm(self) -> tuple[int, bytes]:
        """Has the exporter grant the lease, and returns its reply."""
        kind, content, epoch = self.connection.ask(wire.OPEN, self.number, self.token)
        began = time.monotonic()
        while kind == wire.PENDING:
            time.sleep(min((time.monotonic() - began) / 4, _LONGEST_PAUSE))
            kind, content, _ = self.connection.ask(wire.RESUME, self.number, self.token)
        if kind in (wire.GRANTED, wire.GRANTED_TREE):
            self.epoch = epoch
            return kind, content
        if kind == connection.FILE_LOST:
            raise SharingError("this process is out of file descriptors: raise ulimit -n")
        if kind == wire.REFUSED:
            raise RevokedHandleError("the handle is revoked: its exporter no longer offers it")
        if kind == wire.EXITING:
            raise ExporterGoneError("the process that made the handle is exiting")
        raise SharingError(f"the exporting process failed: {content.decode(errors='replace')}")

    def stands(self) -> bool:
        """Whether the export is known not to be revoked, without asking."""
        return not self._contents.counts_opens and self.connection.stands(self.epoch)

    def attach(self) -> None:
        self._contents = layout.decode(*self.confirm())
        exporters = (self._exporter, *self._contents.earlier_exporters)
        for placement in self._contents.placements:
            if (attachment := self._attachments.get(placement[:2])) is None:
                attachment = self._attachments[placement[:2]] = Attachment()
                try:
                    attachment.attach(placement.allocation, placement.device, exporters)
                except DriverError as error:
                    self._explain(error)
            layout.check_fit(placement, attachment.size)

    def _explain(self, error: DriverError) -> None:
        if problem := fork_problem():
            raise DriverUnavailableError(problem) from error
        if not self.connection.is_alive():
            raise connection.ConnectionLost from None
        if not self.exporter_alive():
            raise ExporterGoneError("the process that owns the memory has ended") from error
        hint = ". CUDA IPC does not work in every container, nor reliably on WSL2"
        raise SharingError(
            f"the exporter's memory cannot be mapped: {error}{hint if error.code > 0 else ''}"
        ) from error

    def new_views(self, pin: Pin) -> Any:
        views = []
        for (
            allocation,
            device,
            offset,
            shape,
            strides,
            element,
            readonly,
        ) in self._contents.placements:
            address = self._attachments[allocation, device].base + offset
            view = SharedView._wrap(address, shape, strides, element, device, readonly, pin)
            view._lease = self
            views.append(view)
        root = self._contents.root
        return views[0] if root is tree.ONE_ARRAY else tree.build(root, views)

    def exporter_alive(self) -> bool:
        earlier = self._contents.earlier_exporters
        return self.connection.is_alive() and all(map(connection.is_listening, earlier))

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
            finish_work(list(self._attachments.values()))

    def _on_unpinned(self, _: object) -> None:
        # Another thread may be a framework's own, which must not wait for the GPU.
        is_own_thread = threading.get_ident() == self._thread
        if is_own_thread and self._closing_thread != self._thread and not sys.is_finalizing():
            self._end()

    def _end(self) -> bool:
        """Unmaps first, since the exporter may free as soon as it hears. False means try again."""
        if self not in _leases:  # ended, or inherited by a fork
            return True
        return call_locked(self._ending, self._unmap_and_release)

    def _unmap_and_release(self) -> bool:
        if self not in _leases:
            return True
        if _latest.get(self.token) is self:
            _latest.pop(self.token, None)
        if not finish_work(self._attachments.values()):
            return False
        for attachment in self._attachments.values():
            attachment.detach()
        if not self.connection.release(self.number):
            return False
        _leases.discard(self)
        self.pin = self._trigger = _no_pin  # breaks the cycles through the callbacks
        return True


_no_pin = weakref.ref(Pin())


def open_view(machine: bytes, exporter: bytes, token: bytes) -> Any:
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


def _open_once(exporter: bytes, token: bytes) -> Any:
    lease = _latest.get(token)
    pin = None if lease is None else lease.pin()
    if lease is None or pin is None:
        background.start()
        _watch_exit()
        pin = Pin()
        lease = Lease(exporter, token, pin)
        lease.attach()
        _latest[token] = lease
    elif not lease.stands():
        lease.confirm()
    return lease.new_views(pin)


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
