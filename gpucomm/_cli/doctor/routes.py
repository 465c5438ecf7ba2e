"""Which rows of the route table the doctor tries between two ranks."""

from gpucomm._base.route_table import Reach, Row, Trait, reach_between
from gpucomm._cli.doctor.findings import DIFFERENT_NODES, NOT_ALLOWED, Cause, Rank


def _is_allowed(route: Row, *ends: Rank) -> bool:
    return route.carries == "host" or all(route.name in end.allowed_routes for end in ends)


def applies(route: Row, source: Rank, dest: Rank) -> bool:
    """Leaving an opt-in route out of GPUCOMM_ROUTES is not worth a word."""
    if route.carries != "host" and any(end.gpu is None for end in (source, dest)):
        return False
    if reach_between(source.rank, dest.rank, share_node=True) not in route.reach:
        return False
    return _is_allowed(route, source, dest) or Trait.OPT_IN not in route.traits


def obstacle(route: Row, source: Rank, dest: Rank) -> Cause | None:
    """Why there is no point in trying."""
    if source.node != dest.node and Reach.NETWORK not in route.reach:
        return Cause("MPI places the ranks on different nodes", DIFFERENT_NODES)
    if not _is_allowed(route, source, dest):
        return Cause("GPUCOMM_ROUTES does not allow it", NOT_ALLOWED)
    return None
