"""``gpucomm bench p2p`` and ``gpucomm bench staged``: a table with one row for each size."""

import argparse
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpucomm._cli import job, machine
from gpucomm._cli.bench import arrays, targets
from gpucomm._cli.bench.contenders import (
    COPY,
    DOWNLOAD,
    GPUCOMM,
    HOST_MPI,
    MPI_DEVICE,
    STAGING,
    UPLOAD,
    Buffers,
    Contender,
)
from gpucomm._cli.bench.measure import Ratio
from gpucomm._cli.bench.options import (
    add_common,
    add_mpi_device_option,
    require_mpi_device_path,
    setting_up_buffers,
    sizes,
)
from gpucomm._cli.bench.report import Report, as_json, ratio_cells, time_cells, time_headings
from gpucomm._cli.bench.targets import Target, TimingsBySize
from gpucomm._cli.output import figure_text, size_text


@dataclass(frozen=True)
class _Comparison:
    name: str
    # The heading of each ratio, and the baselines whose slowest it is taken against.
    ratios: dict[str, tuple[Contender, ...]]
    settings: dict[str, str]
    judge: Callable[[TimingsBySize, Mapping[str, Any]], list[Target]]

    @property
    def contenders(self) -> list[Contender]:
        return [GPUCOMM, *(baseline for group in self.ratios.values() for baseline in group)]


def configure(parser: argparse.ArgumentParser) -> None:
    add_common(parser, smallest="8", largest="1GiB", seconds=18)
    add_mpi_device_option(parser)
    ratios: dict[str, tuple[Contender, ...]] = {"vs staging": (STAGING,), "vs copy": (COPY,)}
    parser.set_defaults(run=partial(_start, _Comparison("p2p", ratios, {}, targets.of_messages)))


def configure_staged(parser: argparse.ArgumentParser) -> None:
    add_common(parser, smallest="256KiB", largest="256MiB", seconds=10)
    add_mpi_device_option(parser)
    legs, settings = (DOWNLOAD, HOST_MPI, UPLOAD), {"GPUCOMM_ROUTES": "staged"}
    comparison = _Comparison("staged", {"vs slowest": legs}, settings, targets.of_staged_route)
    parser.set_defaults(run=partial(_start, comparison))


def _start(comparison: _Comparison, options: argparse.Namespace) -> int:
    # What can be refused is refused here, once, before any rank starts.
    options.sizes = sizes(options)
    machine.require_devices()
    arrays.require(options.array)
    return job.run_on_pair(partial(_compare, comparison, options), options, comparison.settings)


def _compare(comparison: _Comparison, options: argparse.Namespace, pair: job.RankGroup) -> None:
    if options.mpi_device:
        require_mpi_device_path(pair)
        more = {"vs MPI device": (MPI_DEVICE,)}
        comparison = dataclasses.replace(comparison, ratios=comparison.ratios | more)
    contenders = comparison.contenders
    report = Report(comparison.name, options, pair)
    with setting_up_buffers(options):
        buffers = Buffers(pair, options.array, options.sizes[-1])
    names = time_headings(contender.name for contender in contenders)
    report.say(_line("size", "route", "GB/s", names + ratio_cells(comparison.ratios)))

    by_size = {}
    for size in options.sizes:
        buffers.resize(size)
        timings = by_size[size] = report.measure(
            size_text(size),
            {contender.name: partial(contender.run, buffers) for contender in contenders},
            options.time / len(options.sizes),
        )
        for contender in contenders:
            buffers.check(contender)
        ours, route = timings[GPUCOMM.name].median, job.routes_taken()
        ratios = {
            heading: max(Ratio(timings[it.name], timings[GPUCOMM.name]) for it in baselines)
            for heading, baselines in comparison.ratios.items()
        }
        row = {"size": size, "route": route, "bytes_per_second": size / ours}
        cells = time_cells(timings.values()) + ratio_cells(map(str, ratios.values()))
        report.add_row(
            row | {"seconds": as_json(timings), "ratios": ratios},
            _line(size_text(size), route, figure_text(size / ours / 1e9), cells),
        )

    legend = [
        "One-way times: the median, ± half the interquartile range. The data was checked.",
        "GB/s is gpucomm's rate; 'vs' divides it by a baseline's, so above 1 gpucomm is faster.",
        *(f"  {contender.name:<12}{contender.meaning}" for contender in contenders),
    ]
    report.finish(legend, comparison.judge(by_size, pair.testbed))


def _line(size: str, route: str, rate: str, cells: str) -> str:
    return f"{size:>9}  {route:<7}{rate:>8}{cells}"
