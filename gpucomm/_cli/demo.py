"""``gpucomm demo``: device arrays there and back between two ranks."""

import argparse
import os
import statistics
import time

import numpy as np

import gpucomm
from gpucomm._base.errors import DriverUnavailableError, TransferError
from gpucomm._cli import job, machine
from gpucomm._cli.output import figure_text, size_text, time_text

_SIZES = (8, 16 << 10, 1 << 20, 64 << 20)
_ROUND_TRIPS = 6
_ROW = "{:>8}  {:<8}{:>10}{:>10}  {}"
_NO_GPU = "_GPUCOMM_DEMO_HAS_NO_GPU"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    try:
        machine.require_devices()
    except DriverUnavailableError:
        if machine.is_emulated():
            raise
        return job.run_on_pair(_demo, options, {"GPUCOMM_DRIVER": "emulated", _NO_GPU: "1"})
    return job.run_on_pair(_demo, options, {})


def _demo(pair: job.RankGroup) -> None:
    heading = machine.testbed_lines(pair.testbed)
    if _NO_GPU in os.environ:
        heading[0] = f"No GPU was found, so this runs on {machine.EMULATOR_CAVEAT}"
    pair.say(*heading, "", _ROW.format("size", "route", "one way", "GB/s", "bytes"))
    for size in _SIZES:
        gpucomm.reset_stats()
        seconds = _there_and_back(pair, size)
        figures = time_text(seconds), figure_text(size / seconds / 1e9)
        pair.say(_ROW.format(size_text(size), job.routes_taken(), *figures, "correct"))
    pair.say("", "Every array arrived intact.")


def _there_and_back(pair: job.RankGroup, size: int) -> float:
    """The median one-way time. Raises unless both ranks received the right bytes."""
    expected = np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)
    received = gpucomm.to_device(~expected, device=pair.device)
    sent = gpucomm.to_device(expected, device=pair.device) if pair.leads else received
    times = []
    for _ in range(_ROUND_TRIPS):
        pair.plain.Barrier()
        start = time.perf_counter()
        if pair.leads:
            pair.comm.Send(sent, dest=1)
            pair.comm.Recv(received, source=1)
        else:
            pair.comm.Recv(received, source=0)
            pair.comm.Send(sent, dest=0)
        times.append((time.perf_counter() - start) / 2)
    if not np.array_equal(received.to_numpy(), expected):
        raise TransferError(f"rank {pair.plain.rank} received wrong bytes at {size_text(size)}")
    pair.plain.Barrier()
    return statistics.median(times[1:])  # the first trip sets up pools and mappings
