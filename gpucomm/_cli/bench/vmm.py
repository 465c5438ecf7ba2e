"""``gpucomm bench vmm``: a message from VMM memory, beside the same from ``cudaMalloc``'s."""

import argparse
import importlib
import importlib.util
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

import gpucomm
from gpucomm._arrays.protocols import describe
from gpucomm._base.errors import GpucommError, TransferError
from gpucomm._cli import job, machine
from gpucomm._cli.bench import arrays
from gpucomm._cli.bench.measure import Ratio
from gpucomm._cli.bench.options import add_common, setting_up_buffers, sizes
from gpucomm._cli.bench.report import Report, as_json, ratio_cells, time_cells, time_headings
from gpucomm._cli.bench.targets import never_slower
from gpucomm._cli.output import size_text
from gpucomm._memory import allocation

SOURCES = {
    "pieces": "a DeviceArray in pieces of 20 MiB",
    "torch": "a tensor in PyTorch's expandable segments",
    "jax": "a JAX array",
}
# The name changed in PyTorch 2.9.
_EXPANDABLE = dict.fromkeys(
    ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), "expandable_segments:True"
)


def configure(parser: argparse.ArgumentParser) -> None:
    add_common(parser, smallest="16MiB", largest="1GiB", seconds=6, takes_arrays=False)
    parser.add_argument(
        "--source", choices=SOURCES, default="pieces", help="whose VMM memory (%(default)s)"
    )
    parser.set_defaults(run=_start)


def _start(options: argparse.Namespace) -> int:
    options.sizes = sizes(options)
    machine.require_devices()
    if options.source != "pieces":
        if importlib.util.find_spec(options.source) is None:
            raise GpucommError(f"--source {options.source}: it is not installed")
        if machine.is_emulated():
            raise GpucommError(f"--source {options.source}: it cannot run on the emulator")
    settings = _EXPANDABLE if options.source == "torch" else {}
    return job.run_on_pair(partial(_compare, options), options, settings)


def _allocate(source: str, size: int, device: int) -> Any:
    if source == "pieces":
        return arrays.allocate_vmm(size, arrays.PYTORCH_PIECE_SIZE, device)
    if source == "torch":
        return arrays.allocate("torch", size, device)
    jax = importlib.import_module("jax")
    return jax.device_put(np.zeros(size, np.uint8), jax.devices("gpu")[device]).block_until_ready()


def _one_way(pair: job.RankGroup, array: Any, repeats: int) -> float:
    """A send returns once its copy is over."""
    call = partial(pair.comm.Send, array, 1) if pair.leads else partial(pair.comm.Recv, array, 0)
    pair.plain.Barrier()
    start = perf_counter()
    for _ in range(repeats):
        call()
    return (perf_counter() - start) / repeats


def _check(pair: job.RankGroup, array: Any, size: int, seed: int) -> None:
    expected = np.frombuffer(np.random.default_rng([seed, size]).bytes(size), np.uint8)
    if pair.leads:
        allocation.upload(describe(array).address, expected.ctypes.data, size)
    _one_way(pair, array, 1)
    if not pair.leads and not np.array_equal(array.to_numpy(), expected):
        raise TransferError(f"wrong bytes at {size_text(size)}")


def _compare(options: argparse.Namespace, pair: job.RankGroup) -> None:
    report = Report("vmm", options, pair)
    with setting_up_buffers(options):
        plain = gpucomm.empty(options.sizes[-1], "uint8", device=pair.device)
        in_vmm = {
            size: _allocate(options.source, size, pair.device) if pair.leads else plain[:size]
            for size in options.sizes
        }
    kind = pair.plain.bcast(describe(in_vmm[options.sizes[0]]).kind)
    report.say(_line("size", "route", time_headings(["VMM", "cudaMalloc"]), "vs cudaMalloc"))
    by_size = {}
    for size in options.sizes:
        both = {"VMM": in_vmm[size], "cudaMalloc": plain[:size]}
        timings = by_size[size_text(size)] = report.measure(
            size_text(size),
            {name: partial(_one_way, pair, array) for name, array in both.items()},
            options.time / len(options.sizes),
        )
        for seed, array in enumerate(both.values()):
            _check(pair, array, size, seed)
        route, ratio = job.routes_taken(), Ratio(timings["cudaMalloc"], timings["VMM"])
        row = {"size": size, "route": route, "seconds": as_json(timings)}
        report.add_row(
            row | {"ratios": {"vs cudaMalloc": ratio}},
            _line(size_text(size), route, time_cells(timings.values()), str(ratio)),
        )
    legend = [
        "One-way times: the median, ± half the interquartile range. The data was checked.",
        "'vs cudaMalloc' is that time over the other: above 1 VMM memory is faster.",
        f"  VMM         from {SOURCES[options.source]}, which is {kind} memory here",
        "  cudaMalloc  from a DeviceArray",
    ]
    target = never_slower("A message", by_size, "VMM", "cudaMalloc", pair.testbed, bound=1.1)
    report.finish(legend, [target] if kind == "VMM" else [], source=options.source, kind=kind)


def _line(size: str, route: str, times: str, ratio: str) -> str:
    return f"{size:>9}  {route:<7}{times}{ratio_cells([ratio])}"
