"""The routes that the doctor tries. A new route is one more row of `ROUTES`."""

from collections.abc import Callable
from dataclasses import dataclass

from gpucomm._cli.doctor.findings import Rank

DIFFERENT_NODES = "MPI places the ranks on different nodes"
NOT_ALLOWED = "GPUCOMM_ROUTES does not allow it"


@dataclass(frozen=True)
class Route:
    name: str
    carries: str  # "host" messages, or "small" or "large" device messages
    is_for: Callable[[Rank, Rank], bool] = lambda source, dest: True
    needs_one_node: bool = False
    is_opt_in: bool = False  # then leaving it out of GPUCOMM_ROUTES is not worth a word

    def applies(self, *ends: Rank) -> bool:
        if self.carries != "host" and any(end.gpu is None for end in ends):
            return False
        return self.is_for(*ends) and (self._is_allowed(*ends) or not self.is_opt_in)

    def obstacle(self, source: Rank, dest: Rank) -> str | None:
        """Why there is no point in trying."""
        if self.needs_one_node and source.node != dest.node:
            return DIFFERENT_NODES
        return None if self._is_allowed(source, dest) else NOT_ALLOWED

    def _is_allowed(self, *ends: Rank) -> bool:
        return self.carries == "host" or all(self.name in end.allowed_routes for end in ends)


def _two_ranks(source: Rank, dest: Rank) -> bool:
    return source.rank != dest.rank


# Those for large messages go from the fastest to the slowest.
ROUTES = (
    Route("host", "host"),
    Route("inline", "small"),
    Route("local", "large", lambda source, dest: source.rank == dest.rank),
    Route("ipc", "large", _two_ranks, needs_one_node=True),
    Route("bounce", "large", _two_ranks, needs_one_node=True),
    Route("passthrough", "large", _two_ranks, is_opt_in=True),
    Route("staged", "large"),
)
