"""Moves test patterns between two ranks, by one route at a time."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mpi4py import MPI

import gpucomm
from gpucomm._base import counters, settings
from gpucomm._base.errors import DriverError, GpucommError
from gpucomm._base.route_table import NAMES, ROUTES
from gpucomm._cli.bench import arrays
from gpucomm._cli.doctor import routes
from gpucomm._cli.doctor.findings import (
    FAILED,
    NO_ROUTE_LEFT,
    REFUSED,
    VMM_FAILED,
    WORKS,
    WRONG,
    Attempt,
    Cause,
    Link,
    Rank,
)
from gpucomm._cli.doctor.watchdog import Watchdog
from gpucomm._cli.output import size_text
from gpucomm._comm.restricted import wrap_restricted
from gpucomm._memory import allocation

# Bytes at each end of a message that must stay as they are. Odd, so that nothing is aligned.
_GUARD = 67
# The attempt that leaves the choice of route to gpucomm, as a program does.
FREE_CHOICE = "any route"
# The attempt from memory like JAX's, or that of PyTorch's expandable segments.
FROM_VMM = "ipc from VMM"
_PIECE_SIZE = 2 << 20


def _route_of(attempt: str) -> str:
    return "ipc" if attempt == FROM_VMM else attempt


@dataclass
class _End:
    """What one end saw of a transfer."""

    error: Cause | None = None
    damage: str = ""
    route: str = ""
    fallbacks: list[tuple[str | None, str, str, int]] = field(default_factory=list)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (GpucommError, MPI.Exception) as error:
            from_driver = error if isinstance(error, DriverError) else error.__cause__
            result = from_driver.code if isinstance(from_driver, DriverError) else 0
            self.error = self.error or Cause(" ".join(str(error).split()), "", result)


class Prober:
    def __init__(self, world: MPI.Intracomm, ranks: list[Rank], kind: str, dog: Watchdog) -> None:
        """Collective."""
        self._world, self._ranks, self._dog = world, ranks, dog
        # A refusal drops a route in both directions, and the second one is to get its own try.
        self._comms = {
            (name, is_upward): wrap_restricted(
                world, None if name == FREE_CHOICE else [_route_of(name)]
            )
            for name in (FREE_CHOICE, FROM_VMM, *NAMES)
            for is_upward in (True, False)
        }
        limit, chunk = world.bcast((settings.INLINE_LIMIT, min(settings.CHUNK_SIZE, 8 << 20)))
        large = [limit + 1, limit + 2 * chunk + 4099]
        self._sizes = {"host": [1, large[0]], "small": [1, limit], "large": large}
        self._tags = itertools.count()
        room = large[-1] + 2 * _GUARD
        self._host_arrays = [np.empty(room, np.uint8) for _ in range(2)]
        gpu, self._in_vmm = ranks[world.rank].gpu, _End()
        if gpu is not None:
            self._device_arrays = [arrays.allocate(kind, room, gpu["ordinal"]) for _ in range(2)]
            self._stream = gpucomm.cuda.Stream(device=gpu["ordinal"])
            with self._in_vmm.noting_errors():
                self._vmm_array = arrays.allocate_vmm(room, _PIECE_SIZE, gpu["ordinal"])

    def examine(self, source: int, dest: int) -> Link:
        """Both ranks call this, and get the same answer."""
        link, ends = Link(source, dest), (self._ranks[source], self._ranks[dest])
        self._tags = itertools.count()
        for route in (route for route in ROUTES if routes.applies(route, *ends)):
            if obstacle := routes.obstacle(route, *ends):
                link.attempts[route.name] = Attempt.ending(REFUSED, obstacle)
            else:
                link.attempts[route.name] = self._attempt(link, route.name, route.carries)
        if "ipc" in link.attempts and link.attempts["ipc"].outcome == WORKS:
            link.attempts[FROM_VMM] = self._attempt_from_vmm(link)
        if all(end.gpu is not None for end in ends):
            link.attempts[FREE_CHOICE] = self._attempt(link, FREE_CHOICE, "large")
        return link

    def _attempt_from_vmm(self, link: Link) -> Attempt:
        if error := self._both(link, self._in_vmm)[0].error:
            return Attempt.ending(REFUSED, Cause(error.reason, VMM_FAILED, error.driver_result))
        return self._attempt(link, FROM_VMM, "large")

    def _attempt(self, link: Link, name: str, carries: str) -> Attempt:
        self._dog.doing = f"a message from rank {link.source} to rank {link.dest} by {name}"
        comm = self._comms[name, link.source <= link.dest]
        buffers = self._host_arrays if carries == "host" else self._device_arrays
        if name == FROM_VMM and comm.rank == link.source:
            buffers = [self._vmm_array, buffers[1]]
        for number, size in enumerate(self._sizes[carries]):
            in_stream = name == FREE_CHOICE and number > 0  # which needs interprocess events too
            sender, receiver = self._transfer(comm, link, size, buffers, in_stream)
            refusal = _sort_fallbacks(link, _route_of(name), receiver.fallbacks + sender.fallbacks)
            if error := sender.error or receiver.error:
                if name == FREE_CHOICE and not _has_route_left(link):
                    error = Cause(error.reason, NO_ROUTE_LEFT, error.driver_result)
                return Attempt.ending(REFUSED if refusal else FAILED, refusal or error)
            if name == FREE_CHOICE and not in_stream:
                link.route = sender.route
            if receiver.damage:
                return Attempt.ending(WRONG, Cause(receiver.damage))
            if _route_of(name) not in (FREE_CHOICE, sender.route):
                return Attempt.ending(
                    REFUSED, refusal or Cause(f"the message went by {sender.route}")
                )
        return Attempt()

    def _transfer(
        self, comm: Any, link: Link, size: int, buffers: list[Any], in_stream: bool
    ) -> tuple[_End, _End]:
        """The ends compare what they saw after each phase, so that neither waits for one that
        failed."""
        rank, tag, end, request = comm.rank, next(self._tags), _End(), None
        outgoing, incoming = buffers
        generator = np.random.default_rng([link.source, link.dest, tag])
        pattern = np.frombuffer(generator.bytes(size + 2 * _GUARD), np.uint8)
        message = slice(_GUARD, _GUARD + size)
        gpucomm.reset_stats()
        with end.noting_errors():
            if rank == link.source:
                _write(outgoing, pattern)
            if rank == link.dest:
                _write(incoming, ~pattern)
                request = comm.Irecv(incoming[message], link.source, tag)
        if not any(each.error for each in self._both(link, end)) and rank == link.source:
            with end.noting_errors():
                view = comm.on_stream(self._stream) if in_stream else comm
                view.Send(outgoing[message], link.dest, tag)
                if in_stream:
                    self._stream.synchronize()
        was_sent = not any(each.error for each in self._both(link, end))
        if request is not None:
            with end.noting_errors():
                if not was_sent:
                    request.Cancel()
                request.Wait()
                end.damage = _damage(_read(incoming, pattern.size), pattern, message)
        end.route, end.fallbacks = _route_counted(size), counters.fallback_causes()
        return self._both(link, end)

    def _both(self, link: Link, mine: _End) -> tuple[_End, _End]:
        """The sender's and the receiver's."""
        peer = link.source + link.dest - self._world.rank
        theirs = self._world.sendrecv(mine, peer, source=peer)
        return (mine, theirs) if self._world.rank == link.source else (theirs, mine)


def _route_counted(size: int) -> str:
    """Going by the size, since an earlier send inside a stream may be counted late."""
    uses = gpucomm.stats()["routes"].items()
    return "+".join(name for name, use in uses if use["bytes"] in (size, 2 * size))


def _without_ranks(reason: str) -> str:
    """So that pairs with the same trouble have the same reason."""
    reason = re.sub(r" when rank \d+ received from rank \d+", "", reason)
    return re.sub(r"from rank \d+'s GPU to rank \d+'s", "between their GPUs", reason)


def _has_route_left(link: Link) -> bool:
    tried = (link.attempts.get(route.name) for route in ROUTES if route.carries == "large")
    return any(attempt is not None and attempt.outcome != REFUSED for attempt in tried)


def _sort_fallbacks(
    link: Link, name: str, fallbacks: list[tuple[str | None, str, str, int]]
) -> Cause | None:
    """Returns why this route was refused, if it was. Keeps what concerns no route in `link`."""
    refusal = None
    for route, text, code, result in fallbacks:
        cause = Cause(_without_ranks(text).removeprefix(f"{route}: "), code, result)
        if route == name:
            refusal = refusal or cause
        elif route is None and cause not in link.fallbacks:
            link.fallbacks.append(cause)
    return refusal


def _write(array: Any, data: Any) -> None:
    if isinstance(array, np.ndarray):
        array[: data.size] = data
    else:
        allocation.upload(arrays.address(array), data.ctypes.data, data.size)


def _read(array: Any, size: int) -> Any:
    if isinstance(array, np.ndarray):
        return array[:size]
    data = np.empty(size, np.uint8)
    allocation.download(data.ctypes.data, arrays.address(array), size)
    return data


def _damage(found: Any, pattern: Any, message: slice) -> str:
    expected = ~pattern
    expected[message] = pattern[message]
    wrong = np.flatnonzero(found != expected)
    if wrong.size == 0:
        return ""
    size, first = size_text(pattern.size - 2 * _GUARD), wrong[0] - _GUARD
    return f"a message of {size} left {wrong.size} wrong bytes, the first at offset {first}"
