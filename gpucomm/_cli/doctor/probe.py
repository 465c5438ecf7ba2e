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
from gpucomm._base import settings
from gpucomm._base.errors import GpucommError
from gpucomm._cli.bench import arrays
from gpucomm._cli.doctor.findings import FAILED, REFUSED, WORKS, WRONG, Attempt, Link, Rank
from gpucomm._cli.doctor.routes import ROUTES
from gpucomm._cli.doctor.watchdog import Watchdog
from gpucomm._cli.output import size_text
from gpucomm._comm.restricted import wrap_restricted
from gpucomm._memory import allocation

# Bytes at each end of a message that must stay as they are. Odd, so that nothing is aligned.
_GUARD = 67
# The attempt that leaves the choice of route to gpucomm, as a program does.
FREE_CHOICE = "any route"


@dataclass
class _End:
    """What one end saw of a transfer."""

    error: str = ""
    damage: str = ""
    route: str = ""
    fallbacks: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (GpucommError, MPI.Exception) as error:
            self.error = self.error or " ".join(str(error).split())


class Prober:
    def __init__(self, world: MPI.Intracomm, ranks: list[Rank], kind: str, dog: Watchdog) -> None:
        """Collective."""
        self._world, self._ranks, self._dog = world, ranks, dog
        # A refusal drops a route in both directions, and the second one is to get its own try.
        self._comms = {
            (name, is_upward): wrap_restricted(world, None if name == FREE_CHOICE else [name])
            for name in (FREE_CHOICE, *(route.name for route in ROUTES))
            for is_upward in (True, False)
        }
        limit, chunk = world.bcast((settings.INLINE_LIMIT, min(settings.CHUNK_SIZE, 8 << 20)))
        large = [limit + 1, limit + 2 * chunk + 4099]
        self._sizes = {"host": [1, large[0]], "small": [1, limit], "large": large}
        self._tags = itertools.count()
        room = large[-1] + 2 * _GUARD
        self._host_arrays = [np.empty(room, np.uint8) for _ in range(2)]
        gpu = ranks[world.rank].gpu
        if gpu is not None:
            self._device_arrays = [arrays.allocate(kind, room, gpu["ordinal"]) for _ in range(2)]
            self._stream = gpucomm.cuda.Stream(device=gpu["ordinal"])

    def examine(self, source: int, dest: int) -> Link:
        """Both ranks call this, and get the same answer."""
        link, ends = Link(source, dest), (self._ranks[source], self._ranks[dest])
        self._tags = itertools.count()
        for route in (route for route in ROUTES if route.applies(*ends)):
            if obstacle := route.obstacle(*ends):
                link.attempts[route.name] = Attempt(REFUSED, obstacle)
            else:
                link.attempts[route.name] = self._attempt(link, route.name, route.carries)
        if all(end.gpu is not None for end in ends):
            link.attempts[FREE_CHOICE] = self._attempt(link, FREE_CHOICE, "large")
        return link

    def _attempt(self, link: Link, name: str, carries: str) -> Attempt:
        self._dog.doing = f"a message from rank {link.source} to rank {link.dest} by {name}"
        comm = self._comms[name, link.source <= link.dest]
        for number, size in enumerate(self._sizes[carries]):
            in_stream = name == FREE_CHOICE and number > 0  # which needs interprocess events too
            sender, receiver = self._transfer(comm, link, size, carries == "host", in_stream)
            refusal = _sort_fallbacks(link, name, receiver.fallbacks + sender.fallbacks)
            if error := sender.error or receiver.error:
                return Attempt(REFUSED, refusal) if refusal else Attempt(FAILED, error)
            if name == FREE_CHOICE and not in_stream:
                link.route = sender.route
            if receiver.damage:
                return Attempt(WRONG, receiver.damage)
            if name not in (FREE_CHOICE, sender.route):
                return Attempt(REFUSED, refusal or f"the message went by {sender.route}")
        return Attempt(WORKS)

    def _transfer(
        self, comm: Any, link: Link, size: int, on_host: bool, in_stream: bool
    ) -> tuple[_End, _End]:
        """The ends compare notes after each phase, so that neither waits for one that failed."""
        rank, tag, end, request = comm.rank, next(self._tags), _End(), None
        outgoing, incoming = self._host_arrays if on_host else self._device_arrays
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
        end.route, end.fallbacks = _route_counted(size), list(gpucomm.stats()["fallbacks"])
        return self._both(link, end)

    def _both(self, link: Link, mine: _End) -> tuple[_End, _End]:
        """The sender's and the receiver's."""
        peer = link.source + link.dest - self._world.rank
        theirs = self._world.sendrecv(mine, peer, source=peer)
        return (mine, theirs) if self._world.rank == link.source else (theirs, mine)


def _route_counted(size: int) -> str:
    """Going by the size, since an earlier send inside a stream may be counted late."""
    routes = gpucomm.stats()["routes"].items()
    return "+".join(name for name, use in routes if use["bytes"] in (size, 2 * size))


def _without_ranks(reason: str) -> str:
    """So that pairs with the same trouble have the same reason."""
    reason = re.sub(r" when rank \d+ received from rank \d+", "", reason)
    return re.sub(r"from rank \d+'s GPU to rank \d+'s", "between their GPUs", reason)


def _sort_fallbacks(link: Link, name: str, fallbacks: list[str]) -> str:
    """Returns why this route was refused, if it was. Notes what concerns no route in `link`."""
    refusal = ""
    for fallback in fallbacks:
        route, _, reason = _without_ranks(fallback).partition(": ")
        if route == name:
            refusal = refusal or reason
        elif route not in settings.DEVICE_ROUTES and fallback not in link.fallbacks:
            link.fallbacks.append(fallback)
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
