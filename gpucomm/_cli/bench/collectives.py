"""``gpucomm bench collectives``: a table for each operation, with one row for each size."""

import argparse
from functools import partial

from gpucomm._cli import job, machine
from gpucomm._cli.bench import arrays, floor, nccl, targets
from gpucomm._cli.bench.collective_work import COSTS, OPERATIONS, Collective, Memory
from gpucomm._cli.bench.measure import Ratio, Timing
from gpucomm._cli.bench.options import (
    add_common,
    add_mpi_device_option,
    add_only_option,
    require_mpi_device_path,
    setting_up_buffers,
    sizes,
)
from gpucomm._cli.bench.report import TIME_WIDTH, Report, as_json, time_cells, time_headings
from gpucomm._cli.output import figure_text, size_text, time_text

_MEANINGS = {
    "gpucomm": "the operation on the arrays",
    "staging": "by hand: copy down to pinned memory, mpi4py's operation, copy up",
    "MPI device": "a sync, and mpi4py's operation on device memory",
    "NCCL": "NCCL's own call, and a sync",
    "floor": "one kernel in one process, with the first GPU's traffic in its own memory",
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
        lowest = floor.Floor(group, options.sizes[-1]) if floor.has_floor(group) else None
    library = nccl.connect(group)
    why_no_nccl = library if isinstance(library, str) else ""
    contenders += ["NCCL"] * (not why_no_nccl) + ["floor"] * (lowest is not None)
    figures = [*(f"vs {name}" for name in contenders[1:]), "bus GB/s"]
    report.say(_line("operation", "size", time_headings(contenders), figures, "cost"))

    seconds = options.time / len(options.only) / len(options.sizes)
    changes = None
    if lowest is not None and group.plain.size == floor.ranks_on_first_gpu(group) == 2:
        turns = {"alone": partial(lowest.two_launches, 0), "turns": partial(lowest.two_launches, 1)}
        timings = report.measure("changes of process", turns, seconds)
        changes = max(timings["turns"].median - timings["alone"].median, 0)
    judged = []
    for name in options.only:
        by_size = {}
        for size in options.sizes:
            work = OPERATIONS[name](group, memory, size)
            if isinstance(library, nccl.Nccl) and library.has(name):
                work.loops["NCCL"] = partial(work.nccl, library)
            if lowest is not None:
                work.loops["floor"] = lowest.loop(name, size)
            by_size[size] = _add_row(report, work, size, contenders, seconds)
        judged += targets.of_collective(name, by_size, group.testbed, changes, why_no_nccl)
    if isinstance(library, nccl.Nccl):
        library.close()

    legend = [
        "The slowest rank's times: the median, ± half the interquartile range.",
        "The data was checked. A size is that of each rank's receive buffer, of float32.",
        "'vs' divides a baseline's time by gpucomm's, so above 1 gpucomm is faster.",
        "The bus bandwidth is gpucomm's, as nccl-tests defines it.",
        f"A cost is one warm call's {', '.join(COSTS)}, polls aside.",
        *(f"  {contender:<12}{_MEANINGS[contender]}" for contender in contenders),
        *([f"No NCCL column: {why_no_nccl}."] if why_no_nccl else []),
        *([] if changes is None else [f"Two changes of process take {time_text(changes)}."]),
    ]
    report.finish(legend, judged, two_changes_of_process=changes)


def _add_row(
    report: Report, work: Collective, size: int, contenders: list[str], seconds: float
) -> dict[str, Timing]:
    runs = {name: partial(work.run, name) for name in contenders if name in work.loops}
    timings = report.measure(f"{work.name}, {size_text(size)}", runs, seconds)
    for name in runs:
        if name != "floor":
            work.check(name)
    route = job.routes_taken()
    ours, cost = timings["gpucomm"].median, work.cost()
    ratios = {f"vs {name}": Ratio(timings[name], timings["gpucomm"]) for name in list(runs)[1:]}
    bandwidth = work.bus_bytes() / ours
    times = "".join(
        time_cells([timings[name]]) if name in runs else " " * TIME_WIDTH for name in contenders
    )
    figures = [str(ratios[f"vs {name}"]) if name in runs else "" for name in contenders[1:]]
    figures.append(figure_text(bandwidth / 1e9))
    row = {"work": work.name, "size": size, "seconds": as_json(timings), "ratios": ratios}
    report.add_row(
        row | {"bus_bandwidth": bandwidth, "cost": cost, "route": route},
        _line(work.name, size_text(size), times, figures, "/".join(map(str, cost.values()))),
    )
    return timings


def _line(operation: str, size: str, times: str, figures: list[str], cost: str) -> str:
    cells = "".join(f"{figure:>14}" for figure in figures)
    return f"{operation:<10}{size:>9}{times}{cells}{cost:>12}"
