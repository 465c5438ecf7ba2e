"""One rank's part in one collective call on objects.

Nothing here raises until the call is over, because the other ranks need this one to go on. What
it cannot pickle, it replaces by a pickle that raises on arrival.
"""

cimport cython
from libc.stdint cimport int64_t

from gpucomm._p2p.api cimport CommView
from gpucomm._progress.api cimport callers_tick

import pickle
import threading

from mpi4py import MPI

from gpucomm._base.errors import TransferError
from gpucomm._message.message import scrap
from gpucomm._mpi import originals
from gpucomm._objects.broadcasts import announce, broadcast
from gpucomm._objects.messages import serialise
from gpucomm._objects.pickled_objects import PickledCall, PickledObject
from gpucomm._p2p.api import send_out_of_band

cdef object loads = MPI.pickle.loads
cdef object buffer_of = MPI.buffer
cdef object PROC_NULL = MPI.PROC_NULL


def report_failure(text: str) -> None:
    """Pickles name this function."""
    error = TransferError(text)
    error.is_report = True
    raise error


cdef bint is_report(error):
    return type(error) is TransferError and hasattr(error, "is_report")


@cython.final
cdef class ObjectCollective:
    """A context manager, which raises the first failure on leaving. After one, results are None."""

    cdef CommView comm_view
    cdef readonly int rank
    cdef readonly int size
    cdef object state
    cdef str name
    cdef object lock
    cdef object error
    cdef object announced  # the parcel from `pack_for_all`
    cdef list sending  # what to wait for at the end

    def __init__(self, CommView comm_view not None, str name not None):
        comm_view.check_open()
        self.comm_view, self.name, self.sending = comm_view, name, []
        self.rank, self.size = comm_view.comm.rank, comm_view.comm.size
        self.state, locks = comm_view.state, comm_view.state.collective_locks
        self.lock = locks.get(name) or locks.setdefault(name, threading.RLock())

    def __enter__(self) -> ObjectCollective:
        self.lock.acquire()
        return self

    def __exit__(self, kind, error, traceback, /) -> None:
        self.lock.release()
        if kind is None:
            for pending in self.sending:
                pending.wait()
                if (error := pending.error()) is not None:
                    self.keep_error(error)
            error, self.error = self.error, None
            if error is not None:
                raise error

    cdef keep_error(self, error):
        """This rank's own failure says more than word of one elsewhere."""
        if self.error is None or is_report(self.error) and not is_report(error):
            self.error = error

    cdef bytes report(self):
        text = str(self.error)
        if not is_report(self.error):
            text = f"{self.name} failed on rank {self.rank}: {type(self.error).__name__}: {text}"
        call = PickledCall(report_failure, (text,))
        try:
            return MPI.pickle.dumps(call)
        except Exception:
            return pickle.dumps(call)  # a serialiser that cannot write this cannot read it either

    cdef object prepare(self, obj):
        """A pickle, a `PickledObject`, or None after a failure."""
        if self.error is not None:
            return None
        try:
            data, arrays = serialise(obj)
            return PickledObject(data, arrays, <size_t>self.comm_view.stream) if arrays else data
        except Exception as error:
            self.keep_error(error)

    cdef object post(self, prepared, dests):
        if self.error is not None:
            return self.report()
        if type(prepared) is not PickledObject:
            return prepared
        try:
            message, buffers = prepared.address(
                self.state, [dest for dest in dests if dest != PROC_NULL]
            )
        except Exception as error:
            self.keep_error(error)
            return self.report()
        for spec, size, dest, number in buffers:
            try:
                pending = send_out_of_band(self.state, spec, size, dest, number)
            except Exception as error:
                self.keep_error(error)
                pending = send_out_of_band(self.state, scrap(0), 0, dest, number)
            if prepared.must_wait or self.comm_view.state.lacks_threads:
                self.sending.append(pending)
        return message

    def pack(self, obj: object, dests) -> bytes:
        """One message, which must be opened once for each time that a rank is in `dests`."""
        return self.post(self.prepare(obj), dests)

    def pack_for_all(self, obj: object) -> bytes:
        """A message for every rank. This one must open it with `open_own`, as the others do."""
        prepared = self.prepare(obj)
        if type(prepared) is PickledObject:
            try:
                message = announce(self.state, prepared)
                self.announced = prepared
                return message
            except Exception as error:
                self.keep_error(error)
        return self.post(prepared, ())

    def pack_each(self, objects: object, dests) -> list[bytes]:
        try:
            items = [None] * len(dests) if objects is None else list(objects)
            if len(items) != len(dests):
                raise ValueError(f"expecting {len(dests)} items, got {len(items)}")
        except Exception as error:
            self.keep_error(error)
            items = dests
        prepared = [self.prepare(item) for item in items]
        return [self.post(prepared[i], (dests[i],)) for i in range(len(dests))]

    cpdef object open(self, message):
        """Needed even after a failure, since it frees the sender of its arrays."""
        try:
            return loads(message) if len(message) else None
        except Exception as error:
            self.keep_error(error)

    def open_own(self, message) -> object:
        pickled, self.announced = self.announced, None
        if pickled is not None:
            if (error := broadcast(self.state, pickled)) is not None:
                self.keep_error(error)
            message = buffer_of(self.post(pickled, (self.rank,)))
        return self.open(message)

    def open_each(self, list messages) -> list:
        return [self.open(message) for message in messages]

    def copy(self, obj: object) -> object:
        return self.open(buffer_of(self.post(self.prepare(obj), (self.rank,))))

    def apply(self, function, left: object, right: object) -> object:
        if self.error is None:
            try:
                return function(left, right)
            except Exception as error:
                self.keep_error(error)


# Moves pickles by the very MPI calls that mpi4py's collectives on objects make, so that any rank
# may use those instead. A pickle that arrives is an `MPI.buffer`.

cdef object Comm = originals.Comm
cdef object Topocomm = originals.Topocomm
cdef object BYTE = MPI.BYTE
cdef object COUNT = MPI.COUNT
cdef object allocate = MPI.buffer.allocate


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

cdef int send_step(comm, spec, dest, tag) except -1:
    """With no progress thread, only a request's wait lets a peer fetch an earlier operand."""
    comm.Isend(spec, dest, tag).Wait() if callers_tick else comm.Send(spec, dest, tag)
    return 0


cdef int receive_step(comm, spec, source, tag) except -1:
    comm.Irecv(spec, source, tag).Wait() if callers_tick else comm.Recv(spec, source, tag)
    return 0


cdef int swap_step(comm, sent, received, peer, tag) except -1:
    if callers_tick:
        MPI.Request.Waitall([comm.Irecv(received, peer, tag), comm.Isend(sent, peer, tag)])
    else:
        comm.Sendrecv(sent, peer, tag, received, peer, tag)
    return 0


def send(comm, data: bytes, dest: int, tag: int) -> None:
    send_step(comm, sizes_of([data]).spec, dest, tag)
    send_step(comm, (data, BYTE), dest, tag)


def receive(comm, source: int, tag: int) -> MPI.buffer:
    cdef Sizes size = new_sizes(1)
    receive_step(comm, size.spec, source, tag)
    room = allocate(size.values[0])
    receive_step(comm, (room, BYTE), source, tag)
    return room


def swap(comm, data: bytes, peer: int, tag: int) -> MPI.buffer:
    cdef Sizes size = new_sizes(1)
    swap_step(comm, sizes_of([data]).spec, size.spec, peer, tag)
    room = allocate(size.values[0])
    swap_step(comm, (data, BYTE), (room, BYTE), peer, tag)
    return room
