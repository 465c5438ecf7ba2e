"""The options that benchmarks have in common."""

import argparse
import contextlib
from collections.abc import Collection, Iterator

from gpucomm._base.errors import DriverError, GpucommError
from gpucomm._base.settings import parse_size
from gpucomm._cli import failure, job, output
from gpucomm._cli.bench import arrays, plot


def _size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if size < 1:
        raise argparse.ArgumentTypeError("expected one byte or more")
    return size


def seconds_above_zero(text: str) -> float:
    try:
        if 0 < float(text) < 1e6:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("expected a number of seconds above zero")


def add_common(
    parser: argparse.ArgumentParser,
    *,
    smallest: str,
    largest: str,
    seconds: int,
    what: str = "message",
    takes_arrays: bool = True,
) -> None:
    add = parser.add_argument
    add("--min-size", type=_size, metavar="SIZE", help=f"the smallest {what} ({smallest})")
    add("--max-size", type=_size, metavar="SIZE", help=f"the largest {what} ({largest})")
    add_run_options(parser, seconds=seconds, takes_arrays=takes_arrays)
    parser.set_defaults(usual_sizes=(parse_size(smallest), parse_size(largest)))


def add_run_options(
    parser: argparse.ArgumentParser, *, seconds: int, takes_arrays: bool = True
) -> None:
    add = parser.add_argument
    if takes_arrays:
        arrays.add_option(parser)
    add(
        "--time",
        type=seconds_above_zero,
        default=seconds,
        metavar="SECONDS",
        help="time to spend measuring; set-up and checks come on top (%(default)s)",
    )
    output.add_json_option(parser)
    plot.add_option(parser)


def add_only_option(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    expected = f"a comma-separated choice of {', '.join(names)}"

    def pick(text: str) -> list[str]:
        words = set(text.lower().split(","))
        if not words <= set(map(str.lower, names)):
            raise argparse.ArgumentTypeError(f"expected {expected}")
        return [name for name in names if name.lower() in words]

    parser.add_argument("--only", type=pick, default=list(names), metavar="NAMES", help=expected)


def add_mpi_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mpi-device",
        action="store_true",
        help="also time the MPI's own handling of device memory, if it is CUDA-aware",
    )


def require_mpi_device_path(group: job.RankGroup) -> None:
    """Collective. An MPI can answer only once it runs, and one that cannot would crash."""
    from gpucomm._mpi.table import supports_cuda  # which starts MPI

    if not all(group.plain.allgather(supports_cuda())):
        raise failure.RefusalError(
            f"--mpi-device: {group.testbed['mpi']} does not report CUDA support: load a CUDA-aware "
            "build, or switch its support on, or leave the flag out"
        )


def sizes(options: argparse.Namespace) -> list[int]:
    """Both ends of the range, and the powers of four between them."""
    smallest, largest = options.usual_sizes
    smallest = options.min_size or min(smallest, options.max_size or smallest)
    largest = options.max_size or max(largest, smallest)
    if smallest > largest:
        raise GpucommError("--min-size is above --max-size")
    powers = (4**exponent for exponent in range(31))
    return sorted({smallest, largest, *(size for size in powers if smallest < size < largest)})


@contextlib.contextmanager
def setting_up_buffers(options: argparse.Namespace) -> Iterator[None]:
    """Names the option to lower if they do not fit."""
    try:
        yield
    except (DriverError, MemoryError) as error:
        largest = output.size_text(options.sizes[-1])
        raise GpucommError(
            f"cannot set up buffers for a --max-size of {largest}: {error}"
        ) from None
