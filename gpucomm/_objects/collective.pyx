"""One rank's part in one collective call on objects.

Nothing here raises until the call is over, because the other ranks need this one to go on. What
it cannot pickle, it replaces by a pickle that raises on arrival.
"""

cimport cython

from gpucomm._p2p.comm_view cimport Endpoint

import pickle
import threading

from mpi4py import MPI

from gpucomm._base.errors import TransferError
from gpucomm._comm.family import find_mailbox
from gpucomm._message.own_memory import scrap
from gpucomm._objects.broadcasts import announce, broadcast
from gpucomm._objects.messages import serialise
from gpucomm._objects.pickled_objects import Call, Parcel
from gpucomm._p2p.out_of_band import send_attachment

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
cdef class Shipment:
    """A context manager, which raises the first failure on leaving. After one, results are None."""

    cdef Endpoint endpoint
    cdef readonly int rank
    cdef readonly int size
    cdef object mailbox
    cdef str name
    cdef object turn
    cdef object error
    cdef object announced  # the parcel from `pack_for_all`
    cdef list sending  # what to wait for at the end

    def __init__(self, Endpoint endpoint not None, str name not None):
        endpoint.check_open()
        self.endpoint, self.name, self.sending = endpoint, name, []
        self.rank, self.size = endpoint.channel.rank, endpoint.channel.size
        self.mailbox = find_mailbox(endpoint.identity)
        turns = self.mailbox.turns
        self.turn = turns.get(name) or turns.setdefault(name, threading.RLock())

    def __enter__(self) -> Shipment:
        self.turn.acquire()
        return self

    def __exit__(self, kind, error, traceback, /) -> None:
        self.turn.release()
        if kind is None:
            for pending in self.sending:
                pending.wait()
                if (error := pending.error()) is not None:
                    self.note(error)
            error, self.error = self.error, None
            if error is not None:
                raise error

    cdef note(self, error):
        """This rank's own failure says more than word of one elsewhere."""
        if self.error is None or is_report(self.error) and not is_report(error):
            self.error = error

    cdef bytes report(self):
        text = str(self.error)
        if not is_report(self.error):
            text = f"{self.name} failed on rank {self.rank}: {type(self.error).__name__}: {text}"
        call = Call(report_failure, (text,))
        try:
            return MPI.pickle.dumps(call)
        except Exception:
            return pickle.dumps(call)  # a serialiser that cannot write this cannot read it either

    cdef object prepare(self, obj):
        """A pickle, a `Parcel`, or None after a failure."""
        if self.error is not None:
            return None
        try:
            data, arrays = serialise(obj)
            return Parcel(data, arrays, <size_t>self.endpoint.stream) if arrays else data
        except Exception as error:
            self.note(error)

    cdef object post(self, prepared, dests):
        if self.error is not None:
            return self.report()
        if type(prepared) is not Parcel:
            return prepared
        try:
            message, attachments = prepared.address(
                self.mailbox, [dest for dest in dests if dest != PROC_NULL]
            )
        except Exception as error:
            self.note(error)
            return self.report()
        private = self.mailbox.endpoint
        for spec, size, dest, tag in attachments:
            try:
                pending = send_attachment(private, spec, size, dest, tag)
            except Exception as error:
                self.note(error)
                pending = send_attachment(private, scrap(0), 0, dest, tag)
            if prepared.must_wait:
                self.sending.append(pending)
        return message

    def pack(self, obj: object, dests) -> bytes:
        """One message, which must be opened once for each time that a rank is in `dests`."""
        return self.post(self.prepare(obj), dests)

    def pack_for_all(self, obj: object) -> bytes:
        """A message for every rank. This one must open it with `open_own`, as the others do."""
        prepared = self.prepare(obj)
        if type(prepared) is Parcel:
            try:
                message = announce(self.mailbox, prepared)
                self.announced = prepared
                return message
            except Exception as error:
                self.note(error)
        return self.post(prepared, ())

    def pack_each(self, objects: object, dests) -> list[bytes]:
        try:
            items = [None] * len(dests) if objects is None else list(objects)
            if len(items) != len(dests):
                raise ValueError(f"expecting {len(dests)} items, got {len(items)}")
        except Exception as error:
            self.note(error)
            items = dests
        prepared = [self.prepare(item) for item in items]
        return [self.post(prepared[i], (dests[i],)) for i in range(len(dests))]

    cpdef object open(self, message):
        """Needed even after a failure, since it frees the sender of its arrays."""
        try:
            return loads(message) if len(message) else None
        except Exception as error:
            self.note(error)

    def open_own(self, message) -> object:
        parcel, self.announced = self.announced, None
        if parcel is not None:
            if (error := broadcast(self.mailbox, parcel)) is not None:
                self.note(error)
            message = buffer_of(self.post(parcel, (self.rank,)))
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
                self.note(error)
