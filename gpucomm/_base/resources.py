"""The pools and caches that ``stats``, ``reset_stats`` and ``trim`` reach.

Each registers itself when its module is imported, so this layer knows only their figures' names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpucomm._base import counters

# All zero until the module is imported, which for some would start MPI.
_FIGURES = {
    "pinned": ("bytes", "bytes_in_use", "growths"),
    "landing": ("idle_bytes", "growths"),
    "bounce": ("bytes", "growths"),
    "send_ring": ("bytes", "growths"),
    "scratch": ("bytes", "idle_bytes", "growths"),
    "run_tables": ("bytes", "uploads"),
    "ipc_cache": ("mappings", "mapped_bytes", "idle_bytes", "hits", "opens", "closes"),
    "peer_checks": ("bytes", "checks"),
    "collectives": ("direct", "segments", "rounds"),
    "communicators": ("open", "closing"),
}


@dataclass(frozen=True)
class _Resource:
    report: Callable[[], dict[str, int]]
    reset: Callable[[], None]
    trim: Callable[[], None]


_resources: dict[str, _Resource] = {}
_cache_clearers: list[Callable[[], None]] = []


def register(
    name: str,
    *,
    report: Callable[[], dict[str, int]],
    reset: Callable[[], None],
    trim: Callable[[], None],
) -> None:
    _resources[name] = _Resource(report, reset, trim)


def register_cache(clear: Callable[[], None]) -> None:
    """For a cache whose entries keep pool memory from being idle. `trim` empties it first."""
    _cache_clearers.append(clear)


def stats() -> dict[str, Any]:
    """This process's messages and bytes per route, pool and cache use, and fallback reasons."""
    report: dict[str, Any] = {"routes": counters.routes(), "fallbacks": counters.fallbacks()}
    report |= {name: dict.fromkeys(figures, 0) for name, figures in _FIGURES.items()}
    return report | {name: resource.report() for name, resource in list(_resources.items())}


def reset_stats() -> None:
    """Set the counts in `stats` to zero. Figures of what is held now do not change."""
    counters.reset()
    for resource in list(_resources.values()):
        resource.reset()


def trim() -> None:
    """Release idle pool memory and idle mappings of peer memory. May wait for the GPU."""
    for clear in _cache_clearers:
        clear()
    for resource in reversed(list(_resources.values())):
        resource.trim()
