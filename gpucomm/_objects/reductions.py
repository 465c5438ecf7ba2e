"""Reductions of objects. Operands meet in the order and grouping that mpi4py gives them, over
its own duplicate of the communicator, so results are the same to the last bit.
"""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from gpucomm._arrays.api import DeviceArray, to_device
from gpucomm._objects import collectives
from gpucomm._objects.collectives import ObjectCollective

Combiner = Callable[[Any, Any], Any]
_ELEMENTWISE = (MPI.SUM, MPI.PROD, MPI.BAND, MPI.BOR, MPI.BXOR)


def _combine(collective: ObjectCollective, op: Combiner, left: Any, right: Any) -> Any:
    if type(left) is DeviceArray and type(right) is DeviceArray and op in _ELEMENTWISE:
        # It has no arithmetic of its own, so it borrows NumPy's.
        return collective.apply(lambda x, y: to_device(op(x.to_numpy(), y.to_numpy())), left, right)
    return collective.apply(op, left, right)


def running_totals(collective: ObjectCollective, op: Combiner, operands: list[Any]) -> list[Any]:
    totals = operands[:1]
    for operand in operands[1:]:
        totals.append(_combine(collective, op, totals[-1], operand))
    return totals


def fold(collective: ObjectCollective, op: Combiner, operands: list[Any]) -> Any:
    total = operands[0]
    for operand in operands[1:]:
        total = _combine(collective, op, total, operand)
    return total


def reduce(
    collective: ObjectCollective, comm: MPI.Comm, tag: int, obj: Any, op: Combiner, root: int
) -> Any:
    """Up a binomial tree to rank 0, and from there to the root.

    A rank goes on after it has sent its total, though nothing that it then does reaches the result:
    mpi4py's ranks do, and any rank may be one of those.
    """
    rank, size = collective.rank, collective.size
    steps = [1 << bit for bit in range((size - 1).bit_length())]
    # An operation may change its operands. A rank that applies none just sends its object.
    combines = any(rank & step == 0 and rank + step < size for step in steps)
    total = collective.copy(obj) if combines or rank == 0 else obj
    for step in steps:
        if rank & step:
            collectives.send(comm, collective.pack(total, (rank - step,)), rank - step, tag)
        elif rank + step < size:
            operand = collective.open(collectives.receive(comm, rank + step, tag))
            total = _combine(collective, op, total, operand)
    if rank == root == 0:
        return total
    if rank == 0:
        collectives.send(comm, collective.pack(total, (root,)), root, tag)
    return collective.open(collectives.receive(comm, 0, tag)) if rank == root else None


def scan(
    collective: ObjectCollective,
    comm: MPI.Comm,
    tag: int,
    obj: Any,
    op: Combiner,
    is_inclusive: bool,
) -> Any:
    """By recursive doubling. `block` is the total of the ranks that have met so far."""
    rank, size = collective.rank, collective.size
    block = collective.copy(obj)
    result, has_result = (block, True) if is_inclusive else (None, False)
    for bit in range((size - 1).bit_length()):
        peer = rank ^ (1 << bit)
        if peer >= size:
            continue
        theirs = collective.open(collectives.swap(comm, collective.pack(block, (peer,)), peer, tag))
        if peer > rank:
            block = _combine(collective, op, block, theirs)
        else:
            block = _combine(collective, op, theirs, block)
            result = _combine(collective, op, theirs, result) if has_result else theirs
            has_result = True
    return result
