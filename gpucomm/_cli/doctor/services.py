"""Tries what is built on the routes or beside them: a collective, and sharing an array."""

import numpy as np
from mpi4py import MPI

import gpucomm
from gpucomm._base import counters, settings
from gpucomm._base.errors import GpucommError
from gpucomm._cli.doctor.findings import FAILED, REFUSED, WRONG, Attempt, Cause, Rank

_SHARED_ITEMS = 1 << 16


def _pattern(rank: int, count: int) -> np.ndarray:
    return np.random.default_rng(rank).integers(0, 1 << 16, count, np.int32)


def _stopped_by(error: Exception, outcome: str = FAILED) -> Attempt:
    return Attempt.ending(outcome, Cause(" ".join(str(error).split())))


def try_collective(world: MPI.Intracomm, ranks: list[Rank]) -> Attempt:
    """Collective: an Allreduce too large for the host. Every rank has a GPU."""
    comm, gpu = gpucomm.wrap(world.Dup()), ranks[world.rank].gpu
    assert gpu is not None
    count = min(max(settings.COLLECTIVE_LIMIT, 1 << 20), 64 << 20) // 4 + 1027
    own, outcome = _pattern(world.rank, count), Attempt()
    expected = np.empty_like(own)
    gpucomm.trim()  # or a mapping of the probes' freed buffers would be in the way
    world.Allreduce(own, expected)
    try:
        values = gpucomm.to_device(own, device=gpu["ordinal"])
    except GpucommError as error:
        outcome = _stopped_by(error)
    if any(world.allgather(outcome != Attempt())):
        return outcome
    gpucomm.reset_stats()
    try:
        comm.Allreduce(MPI.IN_PLACE, values)
        wrong = np.count_nonzero(values.to_numpy() != expected)
    except (GpucommError, MPI.Exception) as error:
        return _stopped_by(error)
    if wrong:
        return Attempt.ending(WRONG, Cause(f"{wrong} of {count} sums are wrong"))
    for route, text, code, result in counters.fallback_causes():
        if route is None and code != "pinning failed":  # which the messages have reported
            return Attempt.ending(REFUSED, Cause(text, code, result))
    return outcome


def try_sharing(world: MPI.Intracomm, ranks: list[Rank]) -> Attempt:
    """Collective. Each rank opens the array of the next on its node whose GPU it sees, which may be
    itself."""
    me = ranks[world.rank]
    assert me.gpu is not None
    export, outcome = None, Attempt()
    try:
        array = gpucomm.to_device(_pattern(me.rank, _SHARED_ITEMS), device=me.gpu["ordinal"])
        export = gpucomm.share(array)
    except GpucommError as error:
        outcome = _stopped_by(error, REFUSED)
    handles = world.allgather(None if export is None else export.handle)
    owner = next(
        other.rank
        for other in ranks[me.rank + 1 :] + ranks
        if other.node == me.node and other.gpu and other.gpu["uuid"] in me.visible_gpus
    )
    try:
        if handles[owner] is not None:
            with handles[owner].open() as view:
                if not np.array_equal(view.to_numpy(), _pattern(owner, _SHARED_ITEMS)):
                    outcome = Attempt.ending(WRONG, Cause("an array was opened with other values"))
    except GpucommError as error:
        outcome = _stopped_by(error, REFUSED)
    world.Barrier()
    if export is not None:
        export.revoke()
    return outcome
