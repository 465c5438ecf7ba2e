"""Moves pickles by the very MPI calls that mpi4py's collectives on objects make, so that any rank
may use those instead. A pickle that arrives is an `MPI.buffer`.
"""

cimport cython
from libc.stdint cimport int64_t

from mpi4py import MPI

from gpucomm._mpi import originals

cdef object Comm = originals.Comm
cdef object Topocomm = originals.Topocomm
cdef object BYTE = MPI.BYTE
cdef object COUNT = MPI.COUNT
cdef object allocate = MPI.buffer.allocate
cdef object buffer_of = MPI.buffer


@cython.final
@cython.internal
cdef class Sizes:
    """Those of some pickles. MPI_Count has 64 bits."""

    cdef bytearray memory
    cdef int64_t *values
    cdef Py_ssize_t count
    cdef tuple spec


cdef Sizes new_sizes(Py_ssize_t count):
    cdef Sizes sizes = Sizes.__new__(Sizes)
    sizes.memory = bytearray(max(count, 1) * sizeof(int64_t))
    sizes.values, sizes.count = <int64_t *><char *>sizes.memory, count
    sizes.spec = (sizes.memory, 1, COUNT)
    return sizes


cdef Sizes sizes_of(list pickles):
    cdef Sizes sizes = new_sizes(len(pickles))
    for i in range(sizes.count):
        sizes.values[i] = len(pickles[i])
    return sizes


cdef list as_list(Sizes sizes):
    return [sizes.values[i] for i in range(sizes.count)]


cdef tuple joined(list pickles, Sizes sizes):
    return b"".join(pickles), as_list(sizes), BYTE


cdef tuple room_for(Sizes sizes):
    cdef list counts = as_list(sizes)
    return allocate(sum(counts)), counts, BYTE


cdef list split(tuple room):
    cdef Py_ssize_t size, start = 0
    cdef list pickles = []
    for size in room[1]:
        pickles.append(room[0][start:start + size])
        start += size
    return pickles


def bcast(comm, data: bytes | None, root: int) -> MPI.buffer:
    """Only the root has `data`."""
    cdef Sizes size = new_sizes(1) if data is None else sizes_of([data])
    Comm.Bcast(comm, size.spec, root)
    room = allocate(size.values[0]) if data is None else buffer_of(data)
    Comm.Bcast(comm, (room, BYTE), root)
    return room


def gather(comm, data: bytes, root: int, count: int) -> list[MPI.buffer]:
    """`count` is 0 off the root."""
    cdef Sizes sizes = new_sizes(count)
    Comm.Gather(comm, sizes_of([data]).spec, sizes.spec, root)
    room = room_for(sizes)
    Comm.Gatherv(comm, (data, BYTE), room, root)
    return split(room)


def scatter(comm, list pickles, root: int) -> MPI.buffer:
    """`pickles` is empty off the root."""
    cdef Sizes sizes = sizes_of(pickles), size = new_sizes(1)
    Comm.Scatter(comm, sizes.spec, size.spec, root)
    room = allocate(size.values[0])
    Comm.Scatterv(comm, joined(pickles, sizes), (room, BYTE), root)
    return room


cdef list gather_by(fixed, varying, comm, data, Py_ssize_t count):
    cdef Sizes sizes = new_sizes(count)
    fixed(comm, sizes_of([data]).spec, sizes.spec)
    room = room_for(sizes)
    varying(comm, (data, BYTE), room)
    return split(room)


cdef list transpose_by(fixed, varying, comm, list pickles, Py_ssize_t count):
    cdef Sizes sent = sizes_of(pickles), sizes = new_sizes(count)
    fixed(comm, sent.spec, sizes.spec)
    room = room_for(sizes)
    varying(comm, joined(pickles, sent), room)
    return split(room)


def allgather(comm, data: bytes, count: int) -> list[MPI.buffer]:
    return gather_by(Comm.Allgather, Comm.Allgatherv, comm, data, count)


def neighbor_allgather(comm, data: bytes, count: int) -> list[MPI.buffer]:
    return gather_by(Topocomm.Neighbor_allgather, Topocomm.Neighbor_allgatherv, comm, data, count)


def alltoall(comm, list pickles) -> list[MPI.buffer]:
    return transpose_by(Comm.Alltoall, Comm.Alltoallv, comm, pickles, len(pickles))


def neighbor_alltoall(comm, list pickles, count: int) -> list[MPI.buffer]:
    return transpose_by(
        Topocomm.Neighbor_alltoall, Topocomm.Neighbor_alltoallv, comm, pickles, count
    )


# The steps of reductions, on a plain communicator.

def send(comm, data: bytes, dest: int, tag: int) -> None:
    comm.Send(sizes_of([data]).spec, dest, tag)
    comm.Send((data, BYTE), dest, tag)


def receive(comm, source: int, tag: int) -> MPI.buffer:
    cdef Sizes size = new_sizes(1)
    comm.Recv(size.spec, source, tag)
    room = allocate(size.values[0])
    comm.Recv((room, BYTE), source, tag)
    return room


def swap(comm, data: bytes, peer: int, tag: int) -> MPI.buffer:
    cdef Sizes size = new_sizes(1)
    comm.Sendrecv(sizes_of([data]).spec, peer, tag, size.spec, peer, tag)
    room = allocate(size.values[0])
    comm.Sendrecv((data, BYTE), peer, tag, (room, BYTE), peer, tag)
    return room
