"""For a datatype, one with the same basic elements in the same order, and no room between them."""

import itertools
from functools import partial

from mpi4py import MPI

from gpucomm._message.decoding import Step, decoded, walk
from gpucomm._message.views import OwnedDatatype

_VALUES_OF_PAIRS = {
    "MPI_SHORT_INT": MPI.SHORT,
    "MPI_LONG_INT": MPI.LONG,
    "MPI_DOUBLE_INT": MPI.DOUBLE,
    "MPI_LONG_DOUBLE_INT": MPI.LONG_DOUBLE,
}


def _end_to_end(counts: list[int], parts: list[MPI.Datatype]) -> MPI.Datatype:
    sizes = (count * part.extent for count, part in zip(counts, parts, strict=True))
    *offsets, extent = itertools.accumulate(sizes, initial=0)
    padded = OwnedDatatype(MPI.Datatype.Create_struct(counts, offsets, parts))
    return OwnedDatatype(MPI.Datatype(padded).Create_resized(0, extent))


def _compact(keeps_pairs: bool, datatype: MPI.Datatype) -> Step[MPI.Datatype]:
    if datatype.size == 0:
        return _end_to_end([], [])
    if datatype.is_predefined:
        if keeps_pairs or datatype.size == datatype.extent:
            return datatype
        value = _VALUES_OF_PAIRS.get(datatype.name, MPI.BYTE)
        return _end_to_end([(datatype.size - MPI.INT.size) // value.size, 1], [value, MPI.INT])
    with decoded(datatype) as (parts, combiner, arguments):
        if combiner != "STRUCT":
            return _end_to_end([datatype.size // parts[0].size], [(yield parts[0])])
        counts, compacted = [], []
        for part, count in zip(parts, arguments["blocklengths"], strict=True):
            if count and part.size:
                counts.append(count)
                compacted.append((yield part))
        return _end_to_end(counts, compacted)


def compact(datatype: MPI.Datatype, keeps_pairs: bool) -> MPI.Datatype:
    """MAXLOC and MINLOC need their pair types, so with `keeps_pairs` those keep their own gaps."""
    made = walk(partial(_compact, keeps_pairs), datatype)
    return made if made is datatype else made.Commit()
