"""What the ranks of a communicator must agree on before device messages can flow."""

import array
import os
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mpi4py import MPI

from gpucomm._base import log, route_table, settings
from gpucomm._base.errors import GpucommError
from gpucomm._collectives.api import attach_when_made, await_earlier_collectives
from gpucomm._comm import handles, low_thread_level
from gpucomm._driver import table as driver
from gpucomm._memory.api import identity_of_process
from gpucomm._mpi import originals
from gpucomm._mpi.internals import keep
from gpucomm._p2p.api import CommState, CommView

# Goes up with every change to _progress/wire.pxd, to what its messages mean, or to a
# collective's steps.
WIRE_VERSION = 9


class _Rank(NamedTuple):
    wire_version: int
    inline_limit: int
    has_driver: bool
    has_threads: bool
    secret: bytes  # rank 0's is the communicator's


# Every version starts with this same gather, so that one can tell that it has met another.
_RANK = struct.Struct("<qq??16s")
_SHARED_SETTINGS = {
    "GPUCOMM_COLLECTIVE_LIMIT": settings.COLLECTIVE_LIMIT,
    "GPUCOMM_SEGMENT_SIZE": settings.SEGMENT_SIZE,
}


def mpi_is_running() -> bool:
    return MPI.Is_initialized() and not MPI.Is_finalized()


def _require_equal(name: str, values: Sequence[int]) -> None:
    for number, value in enumerate(values):
        if value != values[0]:
            raise GpucommError(
                f"{name} must be the same on every rank, but is {values[0]} on rank 0 and "
                f"{value} on rank {number}"
            )


def _check(ranks: list[_Rank]) -> None:
    """Every rank sees the same list, so all of them raise or none does."""
    for number, rank in enumerate(ranks):
        if rank.wire_version != ranks[0].wire_version:
            raise GpucommError(f"ranks 0 and {number} run incompatible versions of gpucomm")
    _require_equal("GPUCOMM_INLINE_LIMIT", [rank.inline_limit for rank in ranks])


def _gather_ranks(private: MPI.Intracomm) -> list[_Rank]:
    # Not with `allgather`, which leaves an attribute whose deletion takes the GIL. The engine
    # frees this communicator, perhaps while `Finalize` holds the GIL and waits for the engine.
    mine = _RANK.pack(
        WIRE_VERSION,
        settings.INLINE_LIMIT,
        driver.library() is not None,
        MPI.Query_thread() == MPI.THREAD_MULTIPLE,
        os.urandom(16),
    )
    everyone = bytearray(_RANK.size * private.size)
    private.Allgather(mine, everyone)
    return [_Rank(*fields) for fields in _RANK.iter_unpack(everyone)]


def _survey(private: MPI.Intracomm) -> tuple[list[int], list[int]]:
    """For each rank, the first rank on its node, and its process. It compares the settings too."""
    node = private.Split_type(MPI.COMM_TYPE_SHARED)
    first = array.array("Q", [private.rank])
    node.Bcast(first)
    node.Free()
    mine = first + array.array("Q", [identity_of_process(), *_SHARED_SETTINGS.values()])
    everyone = mine * private.size
    private.Allgather(mine, everyone)
    for column, name in enumerate(_SHARED_SETTINGS, start=2):
        _require_equal(name, everyone[column :: len(mine)])
    return everyone[:: len(mine)].tolist(), everyone[1 :: len(mine)].tolist()


def _routes_to_each_rank(rank: int, nodes: list[int], only: Collection[str] | None) -> list[int]:
    """Masks, of the routes for large messages."""
    allowed = [
        (1 << number, row.reach)
        for number, row in enumerate(route_table.ROUTES)
        if row.carries == "large"
        and row.name in settings.ROUTES
        and (only is None or row.name in only)
    ]
    reaches = [
        route_table.reach_between(rank, other, share_node=node == nodes[rank])
        for other, node in enumerate(nodes)
    ]
    masks = {
        needed: sum(bit for bit, reach in allowed if needed in reach) for needed in set(reaches)
    }
    return [masks[needed] | route_table.MAPS_VMM for needed in reaches]


def open_comm_view(comm: MPI.Comm, only: Collection[str] | None = None) -> CommView:
    """Collective. `only` narrows the routes that the settings allow."""
    plain = MPI.Intracomm(comm)
    # Split, unlike Dup, copies no attributes or matching hints. Create would need the group, which
    # MPICH 5.0.2 gets wrong for a Cartesian grid that leaves ranks out.
    private = originals.Comm.Split(plain)
    assert isinstance(private, MPI.Intracomm)
    private.Set_errhandler(MPI.ERRORS_RETURN)
    try:
        ranks = _gather_ranks(private)
        _check(ranks)
        has_devices = any(rank.has_driver for rank in ranks)
        nodes, processes = _survey(private) if has_devices else ([0] * plain.size,) * 2
        routes = _routes_to_each_rank(plain.rank, nodes, only if has_devices else ())
        state = CommState(plain.rank, plain.size, has_devices, ranks[0].secret)
        state.set_peers(routes, processes, nodes)
    except BaseException:
        private.Free()
        raise
    if not has_devices:
        private.Free()
        log.debug("no rank of this communicator has a driver, so all its traffic is plain MPI")
    if has_devices and not all(rank.has_threads for rank in ranks):
        state.lacks_threads = True
        low_thread_level.intercept_files_and_windows()
    state.attach(plain, private)
    return handles.register(comm, state)


def wrap_duplicate(parent: CommView, comm: MPI.Comm) -> None:
    """Collective, for a duplicate of the parent's communicator."""
    state = parent.state.duplicate()
    await_earlier_collectives(parent)
    private = MPI.COMM_NULL
    if state.has_devices:
        private = MPI.Comm.fromhandle(parent.state.private_handle).Dup()
    state.attach(comm, private)
    handles.register(comm, state)


def start_wrapping_duplicate(
    parent: CommView, comm: MPI.Comm, making: MPI.Request | None, info: MPI.Info | None
) -> MPI.Request:
    """The same without blocking. `making` is making `comm`; with None the Idup is held back."""
    state, request = parent.state.duplicate(), MPI.Request()
    keep(request, attach_when_made(request, parent, state, comm, making, info))
    handles.register(comm, state)
    return request
