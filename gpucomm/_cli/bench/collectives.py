"""``gpucomm bench collectives``: a table for each operation, with one row for each size."""

import argparse
from functools import partial

from gpucomm._cli import job, machine
from gpucomm._cli.bench import arrays, targets
from gpucomm._cli.bench.collective_work import OPERATIONS, Memory
from gpucomm._cli.bench.options import (
    add_common,
    add_mpi_device_option,
    add_only_option,
    require_mpi_device_path,
    setting_up_buffers,
    sizes,
)
from gpucomm._cli.bench.report import Report, as_json, ratio_cells, time_cells, time_headings
from gpucomm._cli.output import figure_text, size_text

_MEANINGS = {
    "gpucomm": "the operation on the arrays",
    "staging": "by hand: copy down to pinned memory, mpi4py's operation, copy up",
    "MPI device": "a sync, and mpi4py's operation on device memory",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_common(parser, smallest="8", largest="256MiB", seconds=30, what="receive buffer")
    add_only_option(parser, OPERATIONS)
    add_mpi_device_option(parser)
    job.add_ranks_option(parser)
    parser.set_defaults(run=_start)


def _start(options: argparse.Namespace) -> int:
    options.sizes = sizes(options)
    machine.require_devices()
    arrays.require(options.array)
    return job.run_on_all(partial(_compare, options), options, {})


def _compare(options: argparse.Namespace, group: job.RankGroup) -> None:
    contenders = ["gpucomm", "staging"]
    if options.mpi_device:
        require_mpi_device_path(group)
        contenders.append("MPI device")
    report = Report("collectives", options, group)
    with setting_up_buffers(options):
        memory = Memory(group, options.array, options.sizes[-1])
    headings = time_headings(contenders) + ratio_cells(f"vs {name}" for name in contenders[1:])
    report.say(_line("operation", "size", headings))

    judged = []
    for name in options.only:
        by_size = {}
        for size in options.sizes:
            work = OPERATIONS[name](group, memory, size)
            timings = by_size[size] = report.measure(
                f"{name}, {size_text(size)}",
                {contender: partial(work.run, contender) for contender in contenders},
                options.time / len(options.only) / len(options.sizes),
            )
            for contender in contenders:
                work.check(contender)
            ours = timings["gpucomm"].median
            ratios = {
                f"vs {baseline}": timings[baseline].median / ours for baseline in contenders[1:]
            }
            cells = time_cells(timings.values()) + ratio_cells(map(figure_text, ratios.values()))
            report.add_row(
                {"work": name, "size": size, "seconds": as_json(timings), "ratios": ratios},
                _line(name, size_text(size), cells),
            )
        judged += targets.of_collective(name, by_size, group.testbed)

    legend = [
        "The slowest rank's times: the median, ± half the interquartile range.",
        "The data was checked. A size is that of each rank's receive buffer, of float32.",
        "'vs' divides a baseline's time by gpucomm's, so above 1 gpucomm is faster.",
        *(f"  {contender:<12}{_MEANINGS[contender]}" for contender in contenders),
    ]
    report.finish(legend, judged)


def _line(operation: str, size: str, cells: str) -> str:
    return f"{operation:<10}{size:>9}{cells}"
