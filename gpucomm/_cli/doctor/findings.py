"""What the doctor learns, in the shape that its JSON has."""

from dataclasses import dataclass, field
from typing import Any

WORKS, REFUSED, FAILED, WRONG = "works", "refused", "failed", "wrong data"
# Codes for a cause. The others are those of `counters.fallback_causes`.
DIFFERENT_NODES, NOT_ALLOWED, NO_ROUTE_LEFT = "different nodes", "not allowed", "no route left"
VMM_FAILED = "vmm failed"
NO_SHARING = "no sharing"  # a kind of finding
# A finding of any other kind leaves messages right.
_PROBLEMS = (FAILED, WRONG, "launcher", "no GPU", "hang")


@dataclass(frozen=True)
class Rank:
    """A rank's surroundings, as far as they explain its routes."""

    rank: int
    node: int  # the first rank that MPI counts as sharing its memory
    host: str
    boot_id: str
    pid_namespace: str
    is_wsl: bool
    cores: list[int]
    gpu: dict[str, Any] | None
    why_no_gpu: str
    visible_gpus: list[str]
    allowed_routes: list[str]
    allocator_settings: dict[str, str]


@dataclass(frozen=True)
class Cause:
    reason: str = ""  # in words
    code: str = ""
    driver_result: int = 0


@dataclass(frozen=True)
class Attempt(Cause):
    outcome: str = WORKS

    @classmethod
    def ending(cls, outcome: str, cause: Cause) -> "Attempt":
        return cls(cause.reason, cause.code, cause.driver_result, outcome)


@dataclass
class Link:
    """One direction between two ranks."""

    source: int
    dest: int
    route: str | None = None  # that a large device message gets
    attempts: dict[str, Attempt] = field(default_factory=dict)
    fallbacks: list[Cause] = field(default_factory=list)  # those that refuse no route


@dataclass
class Finding:
    kind: str
    text: str
    cure: str
    pairs: list[tuple[int, int]] = field(default_factory=list)

    @property
    def is_problem(self) -> bool:
        return self.kind in _PROBLEMS
