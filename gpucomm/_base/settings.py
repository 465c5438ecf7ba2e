"""Every setting, declared once and read from the environment at import."""

import difflib
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from gpucomm._base import route_table
from gpucomm._base.errors import SettingError

T = TypeVar("T")

LOG_LEVELS = ("error", "warning", "info", "debug")
DEVICE_ROUTES = tuple(row.name for row in route_table.ROUTES if row.carries != "host")
_OPT_IN_ROUTES = [row.name for row in route_table.ROUTES if route_table.Trait.OPT_IN in row.traits]
# The emulator reads these itself.
EMULATOR_NAMES = tuple(
    f"GPUCOMM_EMULATOR_{name}" for name in ("DEVICES", "MEMORY_MIB", "DELAY_US", "SEED", "FAULTS")
)

_ON = ("1", "on", "true", "yes")
_OFF = ("0", "off", "false", "no", "none", "never")
# As Python's logging and NCCL spell them.
_OTHER_LEVELS = {"critical": "error", "fatal": "error", "warn": "warning", "trace": "debug"}
_DRIVER_WORDS = {"emulated": "emulated", "emulator": "emulated"} | dict.fromkeys(_OFF, "none")

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Bytes from ``4096``, ``64M``, ``64MiB`` or ``1g``. Every unit is a power of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError("expected a size such as 4096, 64M, 64MiB or 1g")
    size = float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())
    if size >= 2**62:
        raise ValueError("the size is too large")
    return int(size)


def _size_between(least: str, most: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        size = parse_size(text)
        if not parse_size(least) <= size <= parse_size(most):
            raise ValueError(f"expected a size from {least} to {most}")
        return size

    return parse


def _parse_depth(text: str) -> int:
    if re.fullmatch("0*[1-8]", text) is None:
        raise ValueError("expected a whole number from 1 to 8")
    return int(text[-1])


def _seconds(text: str) -> float:
    try:
        return float(text.removesuffix("s"))
    except ValueError:
        return math.nan


def _parse_seconds(text: str) -> float:
    seconds = math.inf if text.lower() in ("never", "none") else _seconds(text)
    if not seconds > 0:
        raise ValueError("expected a number of seconds above zero, or inf")
    return seconds if seconds <= 1e9 else math.inf


def _parse_optional_seconds(text: str) -> float | None:
    is_off = not text or text.lower() in _OFF or _seconds(text) == 0
    return None if is_off or _parse_seconds(text) == math.inf else _parse_seconds(text)


def _parse_on_or_off(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise ValueError("expected 1, on or true, or 0, off or false")
    return text.lower() in _ON


def _parse_level(text: str) -> str:
    level = _OTHER_LEVELS.get(text.lower(), text.lower())
    if level not in LOG_LEVELS:
        raise ValueError(f"expected one of {', '.join(LOG_LEVELS)}")
    return level


def _parse_driver(text: str) -> str:
    return _DRIVER_WORDS.get(text.lower(), text)


def _parse_routes(text: str) -> tuple[str, ...]:
    names = text.lower().replace(",", " ").split()
    if not names or not set(names) <= set(DEVICE_ROUTES):
        raise ValueError(f"expected a comma-separated choice of {', '.join(DEVICE_ROUTES)}")
    return tuple(name for name in DEVICE_ROUTES if name in names)


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    default: str
    help: str
    text: str
    value: T


TABLE: list[Setting[object]] = []


def _declare(name: str, default: str, parse: Callable[[str], T], help: str) -> T:
    text = os.environ.get(name, "").strip() or default
    try:
        value = parse(text)
    except ValueError as error:
        raise SettingError(f"{name}={text!r} cannot be read: {error}") from None
    TABLE.append(Setting(name, default, help, text, value))
    return value


DRIVER = _declare(
    "GPUCOMM_DRIVER",
    "",
    _parse_driver,
    "The CUDA driver. Unset: libcuda.so.1, else host only. Also a path, emulated or none.",
)
ROUTES = _declare(
    "GPUCOMM_ROUTES",
    ",".join(name for name in DEVICE_ROUTES if name not in _OPT_IN_ROUTES),
    _parse_routes,
    f"The routes allowed for device messages over 3360 bytes. Also {', '.join(_OPT_IN_ROUTES)}.",
)
PINNED_LIMIT = _declare(
    "GPUCOMM_PINNED_LIMIT", "64MiB", parse_size, "The most host memory that a process pins."
)
LANDING_LIMIT = _declare(
    "GPUCOMM_LANDING_LIMIT",
    "512MiB",
    parse_size,
    "The most idle address space that a process keeps for receiving host messages on a device.",
)
IPC_CACHE_LIMIT = _declare(
    "GPUCOMM_IPC_CACHE_LIMIT",
    "4GiB",
    parse_size,
    "The most peer memory kept mapped while idle, arenas and each peer's latest allocation aside.",
)
INLINE_LIMIT = _declare(
    "GPUCOMM_INLINE_LIMIT",
    "64KiB",
    _size_between("3360", "16MiB"),
    "The largest device message that travels as an ordinary MPI message.",
)
SHARED_GPU_LIMIT = _declare(
    "GPUCOMM_SHARED_GPU_LIMIT",
    "512KiB",
    _size_between("0", "16MiB"),
    "The largest device buffer that goes through the host between ranks that share a GPU.",
)
CHUNK_SIZE = _declare(
    "GPUCOMM_CHUNK_SIZE",
    "2MiB",
    _size_between("4KiB", "1GiB"),
    "The largest piece that the staged route moves at a time.",
)
PIPELINE_DEPTH = _declare(
    "GPUCOMM_PIPELINE_DEPTH",
    "4",
    _parse_depth,
    "How many chunks of one message the staged route keeps under way, from 1 to 8.",
)
COLLECTIVE_LIMIT = _declare(
    "GPUCOMM_COLLECTIVE_LIMIT",
    "64KiB",
    _size_between("0", "16MiB"),
    "The largest block per rank for which a collective copies to the host and calls MPI's own.",
)
SEGMENT_SIZE = _declare(
    "GPUCOMM_SEGMENT_SIZE",
    "32MiB",
    _size_between("4KiB", "1GiB"),
    "The most that a collective's messages carry at a time. It bounds the scratch memory.",
)
BOUNCE_SIZE = _declare(
    "GPUCOMM_BOUNCE_SIZE",
    "64MiB",
    _size_between("4KiB", "16GiB"),
    "The device memory that a sender on the ipc or bounce route sets aside, per GPU.",
)
SCRATCH_LIMIT = _declare(
    "GPUCOMM_SCRATCH_LIMIT",
    "256MiB",
    parse_size,
    "The most device memory that temporary copies keep while idle, or while not yet fetched.",
)
ANSWER_TIMEOUT = _declare(
    "GPUCOMM_ANSWER_TIMEOUT",
    "30",
    _parse_seconds,
    "Seconds that a call which has gone wrong waits for an answer that may never come.",
)
OPEN_TIMEOUT = _declare(
    "GPUCOMM_OPEN_TIMEOUT",
    "30",
    _parse_seconds,
    "Seconds to wait for an exporter that lives but does not answer, of a share or of VMM memory.",
)
REPORT_WAITS = _declare(
    "GPUCOMM_REPORT_WAITS",
    "",
    _parse_optional_seconds,
    "Seconds after which a stuck operation says what it is waiting for. Unset: never.",
)
NVTX = _declare(
    "GPUCOMM_NVTX",
    "0",
    _parse_on_or_off,
    "1 shows each operation as an NVTX range in a profiler's timeline.",
)
LOG = _declare(
    "GPUCOMM_LOG",
    "warning",
    _parse_level,
    "What goes to standard error: error, warning, info (fallbacks) or debug (every choice).",
)


def unknown_names() -> dict[str, str]:
    """The variables that look like settings and are not, each with the nearest setting."""
    known = [*(setting.name for setting in TABLE), *EMULATOR_NAMES]
    return {
        name: difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)[0]
        for name in sorted(os.environ)
        if name.upper().startswith("GPUCOMM") and name not in known
    }
