"""``gpucomm bench halo``: each face of a cube as a view, beside packing it by hand."""

import argparse
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

import gpucomm
from gpucomm._base.errors import DriverError, GpucommError, TransferError
from gpucomm._cli import job, machine
from gpucomm._cli.bench import arrays, raw
from gpucomm._cli.bench.measure import Ratio
from gpucomm._cli.bench.options import add_run_options
from gpucomm._cli.bench.report import Report, as_json, time_cells, time_headings
from gpucomm._cli.bench.targets import never_slower
from gpucomm._cli.output import size_text

_ITEM = 4
_FACES = ("u[1]", "u[:, 1]", "u[:, :, 1]")
_MEANINGS = {
    "view": "Send and Recv of the face itself",
    "by hand": "copy into a contiguous array made in advance, gpucomm's Send and Recv, copy back",
}


def _side(text: str) -> int:
    if not text.isdecimal() or not 2 <= int(text) <= 4096:
        raise argparse.ArgumentTypeError("expected a whole number from 2 to 4096")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--side", type=_side, default=512, metavar="N", help="the cube's side (%(default)s)"
    )
    add_run_options(parser, seconds=4)
    parser.set_defaults(run=_start)


def _start(options: argparse.Namespace) -> int:
    machine.require_devices()
    arrays.require(options.array)
    return job.run_on_pair(partial(_compare, options), options, {})


def _index(axis: int, layer: int) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, layer)


class _Halo:
    """Rank 0's layer 1 goes to rank 1's layer 0, and from there to rank 0's layer 0."""

    def __init__(self, pair: job.RankGroup, kind: str, side: int) -> None:
        self.pair, self.kind, self.side = pair, kind, side
        self.cube = arrays.allocate_as(kind, (side, side, side), "int32", pair.device)
        self.packed = arrays.allocate_as(kind, (side, side), "int32", pair.device)
        gpucomm.cuda.set_device(pair.device)
        self._checks = 0

    def _copies(self, face: Any, axis: int) -> tuple[Callable[[], None], Callable[[], None]]:
        """Into the contiguous array, and back."""
        if self.kind != "gpucomm":
            return (
                partial(self.packed.__setitem__, ..., face),
                partial(face.__setitem__, ..., self.packed),
            )
        # A DeviceArray has no kernels, so its user has the driver's 2D copy.
        width = self.side ** (2 - axis) * _ITEM
        rows = (width, self.side**axis)
        strided, packed = (face.address, width * self.side), (self.packed.address, width)
        return (
            partial(raw.queue_2d_copy, *packed, *strided, *rows),
            partial(raw.queue_2d_copy, *strided, *packed, *rows),
        )

    def run(self, axis: int, by_hand: bool, repeats: int) -> float:
        """Seconds for one way. Only rank 0's figure means anything."""
        leads, peer = self.pair.leads, 1 - self.pair.plain.rank
        send, receive = self.pair.comm.Send, self.pair.comm.Recv
        outgoing, incoming = self.cube[_index(axis, int(leads))], self.cube[_index(axis, 0)]
        pack, unpack = self._copies(outgoing, axis)[0], self._copies(incoming, axis)[1]
        packed, turns = self.packed, (leads, not leads) * repeats
        self.pair.plain.Barrier()
        start = perf_counter()
        for sending in turns:
            if not by_hand:
                send(outgoing, peer) if sending else receive(incoming, peer)
            elif sending:
                pack()
                send(packed, peer)
            else:
                receive(packed, peer)
                unpack()
        raw.synchronize()
        return (perf_counter() - start) / repeats / 2

    def check(self, axis: int, name: str) -> None:
        """Runs on fresh data, and compares the whole cube."""
        self._checks += 1
        rank, address = self.pair.plain.rank, arrays.address(self.cube)
        expected = np.arange(self.side**3, dtype=np.uint32).reshape((self.side,) * 3)
        expected += np.uint32(2 * self._checks + rank)
        raw.upload(address, expected.ctypes.data, expected.nbytes)
        self.run(axis, name == "by hand", 1)
        expected[_index(axis, 0)] = expected[_index(axis, 1)] - np.uint32(rank)
        found = np.empty_like(expected[0])
        for layer, wanted in enumerate(expected):
            raw.download(found.ctypes.data, address + layer * found.nbytes, found.nbytes)
            if not np.array_equal(found, wanted):
                raise TransferError(f"wrong values on rank {rank} from '{name}' for {_FACES[axis]}")


def _compare(options: argparse.Namespace, pair: job.RankGroup) -> None:
    side = options.side
    report = Report("halo", options, pair)
    report.say(f"u is {side} x {side} x {side} int32, so a face has {size_text(side**2 * _ITEM)}.")
    try:
        halo = _Halo(pair, options.array, side)
    except (DriverError, MemoryError) as error:
        raise GpucommError(f"cannot set up a cube with a --side of {side}: {error}") from None
    report.say("", _line("face", "route", time_headings(_MEANINGS), "vs by hand"))

    by_face = {}
    for axis, face in enumerate(_FACES):
        timings = by_face[face] = report.measure(
            face,
            {name: partial(halo.run, axis, name == "by hand") for name in _MEANINGS},
            options.time / len(_FACES),
        )
        for name in _MEANINGS:
            halo.check(axis, name)
        ratio, route = Ratio(timings["by hand"], timings["view"]), job.routes_taken()
        row = {"face": face, "route": route, "seconds": as_json(timings)}
        text = _line(face, route, time_cells(timings.values()), str(ratio))
        report.add_row({**row, "ratios": {"vs by hand": ratio}}, text)

    legend = [
        "One-way times: the median, ± half the interquartile range. The data was checked.",
        "'vs' divides the time by hand by the view's, so above 1 the view is faster.",
        *(f"  {name:<10}{meaning}" for name, meaning in _MEANINGS.items()),
    ]
    target = never_slower("Every face", by_face, "view", "by hand", pair.testbed)
    report.finish(legend, [target], side=side)


def _line(face: str, route: str, times: str, ratio: str) -> str:
    return f"{face:<12}{route:<7}{times}{ratio:>12}"
