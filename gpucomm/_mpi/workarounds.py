"""Calls that crash, hang or give wrong data, in some MPIs.

docs/contributing/outside-facts.md describes each.
"""

import math

import mpi4py
from mpi4py import MPI

_VENDOR, _VERSION = MPI.get_vendor()


def _is_mpich_before(*version: int) -> bool:
    return _VENDOR == "MPICH" and version > _VERSION


REDUCE_IN_PLACE_CRASHES = _is_mpich_before(4, 1)
LONE_ALLGATHERV_IGNORES_DISPLACEMENT = _is_mpich_before(4, 1)
FLOAT16_ARITHMETIC_ABORTS = _is_mpich_before(4, 1)
OVERRUNS_SHORT_RECEIVES = _VENDOR == "Open MPI"
IDUP_POSTS_LATER = _VENDOR == "Open MPI"  # further collectives on the parent, as it progresses
FREE_BREAKS_POSTED_RECEIVES = _VENDOR == "Intel MPI"  # for a synchronous send, as of an RTS
# A user's operation then waits for the GIL under MPI's lock, and mpi4py for that lock with the GIL.
MAY_LOCK_AROUND_OPERATIONS = _VENDOR not in ("MPICH", "Open MPI") or _is_mpich_before(4)
# With threads, MPICH 4.0 aborts on an MPI call from a request's cancel callback.
CANCEL_CALLBACK_MAY_NOT_CALL_MPI = _VENDOR not in ("MPICH", "Open MPI") or _is_mpich_before(5)
# Started again, a large persistent one delivers stale bytes.
RESTART_BREAKS_BUFFERED_SENDS = _VENDOR == "Open MPI" and _VERSION < (5,)
FREES_FAILED_PERSISTENT_REQUESTS = _VENDOR == "Open MPI" and _VERSION < (5,)
WAITALL_HANGS_AFTER_FAILURE = _VENDOR == "Open MPI" and _VERSION < (5,)
# No fault: in a reduction, mpi4py then takes a send buffer at the receive buffer's address so.
ALIAS_IS_IN_PLACE = tuple(map(int, mpi4py.__version__.split(".")[:2])) >= (4, 2)

# For each MPI that has been tried, the first version whose persistent collectives are known to be
# sound, and those, by the names of their blocking forms, for which it is a later one or none.
_NEVER = (math.inf,)
_PERSISTENT_SINCE: dict[str, tuple[tuple[float, ...], dict[str, tuple[float, ...]]]] = {
    "MPICH": ((4,), {"Allgather": (4, 1, 3), "Gather": (4, 2, 3), "Scatter": (4, 3, 2)}),
    "Open MPI": ((5,), {}),
    "Intel MPI": ((2021, 19), dict.fromkeys(("Allgather", "Gather", "Scatter"), _NEVER)),
    "MVAPICH": ((4, 1), {"Scatter": _NEVER}),
}


def is_sound_when_persistent(name: str) -> bool:
    usual, exceptions = _PERSISTENT_SINCE.get(_VENDOR, (_NEVER, {}))
    return exceptions.get(name, usual) <= _VERSION


def may_confuse_repeated_neighbors(is_grid: bool) -> bool:
    """In a persistent `Neighbor_alltoall` of any form. An unknown MPI is not trusted."""
    if _VENDOR == "Open MPI":
        return is_grid
    return _VENDOR != "MPICH" or _is_mpich_before(5)


# Create_from_group can hang if another thread makes MPI progress just as it ends.
PROGRESS_BREAKS_CREATE_FROM_GROUP = _VENDOR == "Open MPI"
# Its list of reads and writes has no lock, and any thread that makes MPI progress walks it.
PROGRESS_BREAKS_FILES = _VENDOR == "Open MPI"
