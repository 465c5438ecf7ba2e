"""The classes and functions of `gpucomm.cuda`."""

from __future__ import annotations

import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

from gpucomm._base.errors import DriverUnavailableError, GpucommError
from gpucomm._base.signals import call_locked
from gpucomm._driver.devices import current_device, device_count, device_facts, is_in_use
from gpucomm._driver.streams import LEGACY_STREAM, OwnedEvent, OwnedStream, stream_handle

# With the pid, this names the process: pids alone repeat across containers.
_IMPORT_TOKEN = os.urandom(16)
_PER_THREAD_STREAM = 2


@dataclass(frozen=True)
class Device:
    ordinal: int
    name: str
    uuid: str
    total_memory: int
    compute_capability: tuple[int, int]


def available() -> bool:
    """Whether there is a driver with a device. Starts CUDA, which a forked child then lacks."""
    try:
        return device_count() > 0
    except DriverUnavailableError:
        return False


def devices() -> list[Device]:
    """The devices that this process sees, if any. Starts CUDA, but creates no context."""
    return [_device(ordinal) for ordinal in range(device_count())] if available() else []


def _device(ordinal: int) -> Device:
    name, uuid, memory, capability = device_facts(ordinal)
    parts = (uuid[:4], uuid[4:6], uuid[6:8], uuid[8:10], uuid[10:])
    return Device(ordinal, name, "-".join(["GPU", *map(bytes.hex, parts)]), memory, capability)


class Stream:
    """A CUDA stream. Unless `non_blocking`, it takes turns with the legacy default stream."""

    __module__ = "gpucomm.cuda"

    def __init__(self, *, device: int | None = None, non_blocking: bool = False) -> None:
        self._stream = OwnedStream(device, non_blocking)

    @property
    def handle(self) -> int:
        return self._stream.handle

    @property
    def device(self) -> int:
        return self._stream.device

    def query(self) -> bool:
        """Whether all work queued so far is done."""
        return self._stream.query()

    def synchronize(self) -> None:
        self._stream.synchronize()

    def wait(self, event: Event) -> None:
        """Make later work wait for the event's latest record. The caller does not wait."""
        if not isinstance(event, Event):
            raise TypeError(f"expected a gpucomm.cuda.Event, not {event!r}")
        self._stream.wait(event._opened(self.device))

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be pickled: it belongs to one process")

    def __repr__(self) -> str:
        return f"Stream(handle={self.handle:#x}, device={self.device})"


@dataclass(frozen=True)
class _EventTicket:
    process: tuple[bytes, int]
    token: bytes
    handle: bytes
    device_uuid: str

    def device(self) -> int | None:
        """The ordinal here of the GPU that the event was made on, if this process sees it."""
        return next((d.ordinal for d in devices() if d.uuid == self.device_uuid), None)


def _device_named_by(stream: object) -> int | None:
    """PyTorch's and CuPy's streams tell their device. CuPy's null stream says -1."""
    device = getattr(stream, "device_index", getattr(stream, "device_id", None))
    return device if isinstance(device, int) and device >= 0 else None


class Event:
    """A point in a stream. One that was never recorded counts as complete.

    With `interprocess`, it can be pickled for another process on the same machine, and must
    outlive the copy's use.
    """

    __module__ = "gpucomm.cuda"

    def __init__(self, *, device: int | None = None, interprocess: bool = False) -> None:
        event = OwnedEvent(device, interprocess)
        self._is_imported = False
        self._by_device = {event.device: event}
        self._home: int | None = event.device
        self._ticket: _EventTicket | None = None
        if interprocess:
            self._ticket = _EventTicket(
                _this_process(), os.urandom(16), event.export(), _device(event.device).uuid
            )
            _own_events[self._ticket.token] = self

    def _opened(self, device: int | None = None) -> OwnedEvent:
        """Another process's event opens on first use, when the program has picked its device."""
        for event in list(self._by_device.values()):
            return event
        if device is None and current_device() is None:
            device = self._home_device()
        return self._opened_on(device)

    def _opened_on(self, device: int | None) -> OwnedEvent:
        """A record needs the event in the stream's context. None is the default device."""
        if not self._is_imported:
            return self._opened()
        if device is None:
            device = current_device() or 0
        return call_locked(_opening, self._imported_on, device)

    def _imported_on(self, device: int) -> OwnedEvent:
        assert self._ticket is not None
        if device not in self._by_device:
            self._by_device[device] = OwnedEvent(device, True, self._ticket.handle)
        return self._by_device[device]

    def _home_device(self) -> int | None:
        if self._home is None and self._ticket is not None:
            self._home = self._ticket.device()
        return self._home

    def record(self, stream: object = None) -> None:
        """Mark the work queued so far on a stream of the event's device.

        `stream` is any framework's stream or a handle; the default is the legacy default stream.
        A default stream that names no device is that of the GPU that the event was made on.
        """
        handle = LEGACY_STREAM if stream is None else stream_handle(stream)
        device = stream.device if isinstance(stream, Stream) else _device_named_by(stream)
        # These handles are valid in every context, so the driver cannot notice a wrong one.
        is_default = handle in (LEGACY_STREAM, _PER_THREAD_STREAM)
        if device is None and is_default:
            device = self._home_device()
        event = self._opened() if device is None else self._opened_on(device)
        if is_default and device not in (None, event.device):
            raise ValueError(f"the stream is on device {device}, and the event on {event.device}")
        event.record(handle)

    def wait(self, stream: object = None) -> None:
        """Make later work on a stream wait for the latest record. The caller does not wait.

        `stream` is as for `record`, on any device. A default stream that names no device is that of
        the event's own GPU, and also that of the current device if this process uses that.
        """
        handle = LEGACY_STREAM if stream is None else stream_handle(stream)
        device = stream.device if isinstance(stream, Stream) else _device_named_by(stream)
        event = self._opened(device)
        if handle not in (LEGACY_STREAM, _PER_THREAD_STREAM):
            event.make_wait(handle, None)
        elif device is not None:
            event.make_wait(handle, device)
        else:
            home = self._home_device()
            for each in {current_device() or 0, home}:
                if each is not None and (each == home or is_in_use(each)):
                    event.make_wait(handle, each)

    def query(self) -> bool:
        """Whether the work before the latest record is done."""
        return self._opened().query()

    def synchronize(self) -> None:
        self._opened().synchronize()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._ticket is None:
            raise TypeError("only an Event made with interprocess=True can be pickled")
        return _unpickle_event, (self._ticket,)


_own_events: weakref.WeakValueDictionary[bytes, Event] = weakref.WeakValueDictionary()
_opening = threading.RLock()  # a finalizer may use an event


def _forget_parent() -> None:
    global _opening
    _opening = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)


def _this_process() -> tuple[bytes, int]:
    return _IMPORT_TOKEN, os.getpid()


def _unpickle_event(ticket: _EventTicket) -> Event:
    # The driver refuses a process its own handles.
    if ticket.process == _this_process():
        original = _own_events.get(ticket.token)
        if original is None:
            raise GpucommError("the pickled Event has been destroyed")
        return original
    event = Event.__new__(Event)
    event._is_imported = True
    event._by_device = {}
    event._home = None
    event._ticket = ticket
    return event
