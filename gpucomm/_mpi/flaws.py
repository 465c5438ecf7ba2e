"""Calls that crash, hang or give wrong data, in some MPIs. docs/outside-facts.md describes each."""

from mpi4py import MPI

_VENDOR, _VERSION = MPI.get_vendor()


def _is_mpich_before(*version: int) -> bool:
    return _VENDOR == "MPICH" and version > _VERSION


REDUCE_IN_PLACE_CRASHES = _is_mpich_before(4, 1)
LONE_ALLGATHERV_IGNORES_DISPLACEMENT = _is_mpich_before(4, 1)
CREATE_GROUP_CRASHES = _is_mpich_before(5)
IDUP_POSTS_LATER = _VENDOR == "Open MPI"  # further collectives on the parent, as it progresses
WAITALL_HANGS_AFTER_FAILURE = _VENDOR == "Open MPI" and _VERSION < (5,)
# By the names of their blocking forms.
BROKEN_PERSISTENT_COLLECTIVES = frozenset(
    name
    for name, mended_in in {"Allgather": (4, 1), "Gather": (4, 2), "Scatter": (4, 3)}.items()
    if _is_mpich_before(*mended_in)
)


def may_confuse_repeated_neighbors(is_grid: bool) -> bool:
    """In a persistent `Neighbor_alltoall` of any form. An unknown MPI is not trusted."""
    if _VENDOR == "Open MPI":
        return is_grid
    return _VENDOR != "MPICH" or _is_mpich_before(5)
