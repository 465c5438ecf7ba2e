"""``gpucomm bench share``: the life of a shared array, beside ``torch.multiprocessing``."""

import argparse
import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import pickle
import statistics
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

import gpucomm
from gpucomm._arrays.protocols import describe
from gpucomm._base.errors import GpucommError
from gpucomm._cli import machine
from gpucomm._cli.bench import arrays
from gpucomm._cli.bench.measure import Ratio, Timing
from gpucomm._cli.bench.options import add_common, sizes
from gpucomm._cli.bench.report import Report, as_json, time_cells, time_headings
from gpucomm._cli.bench.targets import never_slower
from gpucomm._cli.output import size_text
from gpucomm._memory import allocation

STEPS = {
    "export": "from an array to the pickle that is sent",
    "first open": "from that pickle to an array, in a process that has not mapped the allocation",
    "repeated open": "the same again, while the first array lives",
    "close": "dropping the last array, which unmaps",
}
_MARK_SIZE = 16
TREE_STEP = "state dict"
_TREE_LENGTH, _TREE_ARRAY_SIZE = 2000, 16 << 10

# Takes one array through all of `STEPS`, and returns the seconds of each.
Cycle = Callable[[], dict[str, float]]


def configure(parser: argparse.ArgumentParser) -> None:
    add_common(parser, smallest="16MiB", largest="16MiB", seconds=6, what="array")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    every_size = sizes(options)
    gpu = machine.require_devices()[0]
    arrays.require(options.array)
    testbed = {
        "gpucomm": machine.version(),
        "emulated": machine.is_emulated(),
        "cuda": machine.cuda_version(),
        "cpu": machine.processor(),
        "gpus": [gpu],
    }
    hardware = [
        machine.driver_line(testbed),
        f"Hardware: two processes share one {gpu['name']}",
        f"Host: {testbed['cpu']}",
    ]
    report = Report("share", options, None, testbed, hardware)
    report.say(_line("size", "step", time_headings(["gpucomm", "torch"]), "vs torch"))

    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    consumer = context.Process(target=_consume, args=(far_end, options.array), daemon=True)
    consumer.start()
    far_end.close()
    judged = {}
    with contextlib.closing(pipe):
        no_baseline = _why_no_baseline(pipe)
        for size in every_size:
            array = arrays.allocate(options.array, size, 0)
            cycles: dict[str, Cycle] = {"gpucomm": partial(_gpucomm_cycle, pipe, array)}
            if no_baseline is None:
                cycles["torch"] = partial(_torch_cycle, pipe, size)
            for step in STEPS:
                case = f"{step}, {size_text(size)}"
                timings = report.measure(
                    case,
                    {name: partial(_time_step, cycle, step) for name, cycle in cycles.items()},
                    options.time / len(every_size) / (len(STEPS) + 1),
                )
                _add_row(report, size, step, timings)
                if step != "close" and no_baseline is None:
                    judged[case] = timings
        kinds = {"gpucomm": options.array} | ({} if no_baseline else {"torch": "torch"})
        of_trees = report.measure(
            TREE_STEP,
            {name: partial(_time_tree, pipe, kind, name) for name, kind in kinds.items()},
            options.time / (len(STEPS) + 1),
        )
        _add_row(report, _TREE_LENGTH * _TREE_ARRAY_SIZE, TREE_STEP, of_trees)
    consumer.join()

    legend = [
        "Times: the median, ± half the interquartile range. The data was checked.",
        "'vs torch' is torch.multiprocessing's time over gpucomm's: above 1 gpucomm is faster.",
        *(f"  {step:<15}{meaning}" for step, meaning in STEPS.items()),
        f"  {TREE_STEP:<15}the export and the first open of a dict of {_TREE_LENGTH:,} arrays",
    ]
    if no_baseline is None:
        trees = {f"{_TREE_LENGTH:,} arrays": of_trees}
        targets = [
            never_slower("Export and opens", judged, "gpucomm", "torch", testbed),
            never_slower("A state dict", trees, "gpucomm", "torch", testbed, bound=0.2),
        ]
        report.finish(legend, targets, no_baseline=None)
    else:
        report.finish([*legend, f"No baseline: {no_baseline}"], no_baseline=no_baseline)
    return 0


def _add_row(report: Report, size: int, step: str, timings: dict[str, Timing]) -> None:
    ratios = {}
    if "torch" in timings:
        ratios["vs torch"] = Ratio(timings["torch"], timings["gpucomm"])
    ratio = "".join(map(str, ratios.values()))
    report.add_row(
        {"size": size, "step": step, "seconds": as_json(timings), "ratios": ratios},
        _line(size_text(size), step, time_cells(timings.values()), ratio),
    )


def _line(size: str, step: str, times: str, ratio: str) -> str:
    return f"{size:>9}  {step:<14}{times}{ratio:>12}"


def _why_no_baseline(pipe: Connection) -> str | None:
    if machine.is_emulated():
        return "PyTorch cannot run on the emulator"
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    try:
        importlib.import_module("torch.multiprocessing")  # registers its reducers
        _torch_cycle(pipe, _MARK_SIZE)
    except Exception as error:  # a CPU build raises one thing, a container without IPC another
        return f"torch.multiprocessing cannot share GPU memory here: {error}".partition("\n")[0]
    return None


def _time_step(cycle: Cycle, step: str, repeats: int) -> float:
    return statistics.fmean(cycle()[step] for _ in range(repeats))


def _gpucomm_cycle(pipe: Connection, array: Any) -> dict[str, float]:
    mark = _write_mark(array)
    start = time.perf_counter()
    export = gpucomm.share(array)
    message = bytes(ForkingPickler.dumps(export.handle))
    took = time.perf_counter() - start
    with export:
        return {"export": took} | _ask(pipe, message, message, mark)


def _torch_cycle(pipe: Connection, size: int) -> dict[str, float]:
    # A tensor keeps a record of each export, so this takes a new one from PyTorch's cached block.
    tensor = arrays.allocate("torch", size, 0)
    mark = _write_mark(tensor)
    start = time.perf_counter()
    message = bytes(ForkingPickler.dumps(tensor))
    took = time.perf_counter() - start
    # Each of its pickles may be opened only once.
    return {"export": took} | _ask(pipe, message, bytes(ForkingPickler.dumps(tensor)), mark)


def _new_tree(kind: str) -> dict[str, Any]:
    """A framework cuts its arrays out of a few allocations, so DeviceArrays are cut out of one."""
    if kind == "gpucomm":
        block = arrays.allocate_as(kind, (_TREE_LENGTH, _TREE_ARRAY_SIZE), "uint8", 0)
        leaves = [block[row] for row in range(_TREE_LENGTH)]
    else:
        leaves = [arrays.allocate(kind, _TREE_ARRAY_SIZE, 0) for _ in range(_TREE_LENGTH)]
    return {f"layers.{number}.weight": leaf for number, leaf in enumerate(leaves)}


def _time_tree(pipe: Connection, kind: str, contender: str, repeats: int) -> float:
    total = 0.0
    for _ in range(repeats):
        tree = _new_tree(kind)
        mark = _write_mark(next(reversed(tree.values())))
        with contextlib.ExitStack() as exports:
            start = time.perf_counter()
            sent = (
                tree if contender == "torch" else exports.enter_context(gpucomm.share(tree)).handle
            )
            message = bytes(ForkingPickler.dumps(sent))
            total += time.perf_counter() - start
            total += _ask(pipe, message, b"", mark)["first open"]
    return total / repeats


def _write_mark(array: Any) -> bytes:
    found = describe(array)
    mark = np.frombuffer(os.urandom(min(_MARK_SIZE, found.nbytes)), np.uint8)
    allocation.upload(found.address, mark.ctypes.data, mark.size)
    return mark.tobytes()


def _ask(pipe: Connection, first: bytes, again: bytes, mark: bytes) -> dict[str, float]:
    try:
        pipe.send((first, again, mark))
        reply: dict[str, float] | str = pipe.recv()
    except (EOFError, OSError):
        reply = "its process ended"
    if isinstance(reply, str):
        raise GpucommError(f"the consumer failed: {reply}")
    return reply


def _consume(pipe: Connection, kind: str) -> None:
    convert = None if kind == "gpucomm" else importlib.import_module(kind).from_dlpack

    def receive(message: bytes) -> Any:
        arrived = pickle.loads(message)
        if not isinstance(arrived, gpucomm.SharedHandle):
            return arrived
        opened = arrived.open()
        if convert is None:
            return opened
        if isinstance(opened, dict):
            return {name: convert(view) for name, view in opened.items()}
        return convert(opened)

    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            request = pipe.recv()
            try:
                pipe.send(_open_and_close(receive, *request))
            except Exception as error:
                pipe.send(f"{type(error).__name__}: {error}")


def _open_and_close(
    receive: Callable[[bytes], Any], first: bytes, again: bytes, mark: bytes
) -> dict[str, float]:
    """For a dict `again` is empty, and its last array has the mark."""
    start = time.perf_counter()
    array = receive(first)
    opened = time.perf_counter()
    second = receive(again) if again else next(reversed(array.values()))
    reopened = time.perf_counter()

    seen = np.empty(len(mark), np.uint8)
    allocation.download(seen.ctypes.data, describe(second).address, seen.size)
    if seen.tobytes() != mark:
        raise GpucommError("the shared array holds wrong bytes")
    del second

    closing = time.perf_counter()
    del array
    closed = time.perf_counter()
    return {
        "first open": opened - start,
        "repeated open": reopened - opened,
        "close": closed - closing,
    }
