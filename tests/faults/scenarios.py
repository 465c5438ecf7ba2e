"""What the sweep fails: each is one operation between two ranks, with a check of its result."""

from typing import ClassVar

import numpy as np
import pytest

import gpucomm
from tests.faults.sweep import OUT_OF_MEMORY
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import BLANK_BYTE, KIB, Buffer, filled, pattern, unintercepted
from tests.vmm.memory import bytes_in, read

SMALL, LARGE = 1000, 100 * KIB
# So that a large message has more chunks than can be under way at once.
ENVIRONMENT = {
    "GPUCOMM_CHUNK_SIZE": "20K",
    "GPUCOMM_BOUNCE_SIZE": "80K",
    "GPUCOMM_COLLECTIVE_LIMIT": "16K",
    "GPUCOMM_EMULATOR_DELAY_US": "20",
}
DATA_TAG, END_TAG = 0, 1


def world():
    from mpi4py import MPI

    return unintercepted(MPI.COMM_WORLD)


class BufferAcrossPieces:
    """As much of a `Buffer` as the scenarios use."""

    def __init__(self, size, stream):
        self._pieces, self._size = cuda.Pieces(2), size
        self._offset = self._pieces.piece_size - size // 2
        self.array = bytes_in(self._pieces, self._offset, size, stream=stream and stream.handle)
        self.free = self._pieces.free

    def replace_a_piece(self):
        self._pieces.map(1)

    def write(self, content):
        cuda.write(self._pieces.address + self._offset, content)

    def check(self, expected):
        assert np.array_equal(read(self._pieces, self._offset, self._size), expected)


class Scenario:
    """Only `act` and `await_peer` run with a fault armed."""

    needs_context = False
    may_span_gpus = True
    leaves_work = False  # in a stream, when `act` returns
    usual_fallbacks = ()

    def __init__(self, rank):
        self.rank, self.buffers = rank, []

    def buffer(self, size, kind="device", stream=None):
        self.buffers.append(Buffer(size, kind, stream=stream))
        return self.buffers[-1]

    def buffer_across_pieces(self, size, stream=None):
        self.buffers.append(BufferAcrossPieces(size, stream))
        return self.buffers[-1]

    def await_peer(self, comm, has_failed):
        world().Barrier()

    def finish(self, comm, has_failed):
        """Checks the data unless there was an error. Returns the text of any later error."""
        if not has_failed:
            self.check()
        return ""

    def judge(self, errors):
        """Given each rank's error."""

    def close(self):
        for buffer in self.buffers:
            buffer.free()


class Message(Scenario):
    """Rank 0 sends, and then marks the end, so that rank 1 can tell what it has left unreceived."""

    size = LARGE
    kinds = ("device", "device")
    waitall = None  # the name of the request class that completes it, if it does not block
    is_busy = False
    has_rts = True
    sender_hears = True  # of a failure in the receive that has matched it

    def __init__(self, rank):
        super().__init__(rank)
        self.stream = cuda.Stream()
        self.data = self.buffer(self.size, self.kinds[rank], self.stream)
        self.array = self.data.array

    def prepare(self, seed):
        self.expected = pattern(self.size, seed)
        self.data.write(filled(self.size, BLANK_BYTE) if self.rank else self.expected)
        if self.is_busy:
            self.stream.delay(0.002)

    def act(self, comm):
        """A sender whose call runs out of memory repeats it, as frameworks do."""
        from gpucomm._mpi import originals

        self.has_repeated = False
        try:
            request = self.call(comm)
        except gpucomm.DriverError as error:
            if self.rank == 0 and error.code == OUT_OF_MEMORY:
                self.has_repeated = True
                if (request := self.call(comm)) is not None:
                    request.Wait()
            raise
        if request is not None:
            {"gpucomm": gpucomm.Request, "mpi4py": originals.Request}[self.waitall].Waitall(
                [request]
            )

    def call(self, comm):
        if self.waitall is None:
            return (comm.Recv if self.rank else comm.Send)(self.array, 1 - self.rank, DATA_TAG)
        return (comm.Irecv if self.rank else comm.Isend)(self.array, 1 - self.rank, DATA_TAG)

    def await_peer(self, comm, has_failed):
        from mpi4py import MPI

        plain, status = unintercepted(comm), MPI.Status()
        if self.rank == 0:
            plain.Send(b"", 1, END_TAG)
            self.was_unmatched = world().recv(source=1)
            return
        plain.Probe(0, MPI.ANY_TAG, status)
        self.was_unmatched = status.tag == DATA_TAG

    def finish(self, comm, has_failed):

        if self.rank == 0:
            self.check()
            return ""
        assert has_failed or not self.was_unmatched, "one send made two messages"
        error = self.receive_again(comm) if self.was_unmatched else ""
        if not error and (self.was_unmatched or not has_failed):
            self.check()
        unintercepted(comm).Recv(bytearray(), 0, END_TAG)
        world().send(self.was_unmatched, 0)
        return error

    def receive_again(self, comm):
        self.act(comm)
        cuda.synchronize()
        return ""

    def check(self):
        self.data.check(self.expected)

    def judge(self, errors):
        if errors[1] and self.sender_hears and not self.was_unmatched:
            assert errors[0], "the receive failed, and the send did not"
        # Only a blocking send behind an RTS can raise after something has been sent.
        if self.has_repeated and (self.waitall or not self.has_rts):
            assert not errors[1], "a send that could be repeated failed its receive"


class Inline(Message):
    size, sender_hears, has_rts = SMALL, False, False


class InlineBehindWork(Inline):
    is_busy, waitall = True, "mpi4py"


class InlineUnordered(Inline):
    """Its download starts only after the call has been accepted."""

    waitall = "gpucomm"

    def act(self, comm):
        super().act(comm.nosync())


class Ipc(Message):
    pass


class IpcBehindWork(Message):
    is_busy, waitall = True, "mpi4py"


class Vmm(Message):
    """Its bytes lie across two pieces, of which one is new each time."""

    def __init__(self, rank):
        super().__init__(rank)
        self.data = self.buffer_across_pieces(self.size, self.stream)
        self.array = self.data.array

    def prepare(self, seed):
        self.data.replace_a_piece()
        super().prepare(seed)


class Bounce(Message):
    kinds = ("pool", "device")
    usual_fallbacks = ("ipc: pool memory cannot be exported",)


class BounceThroughWaitall(Bounce):
    waitall = "mpi4py"


class Staged(Message):
    """In a job whose GPUCOMM_ROUTES leaves no other route."""


class StagedThroughWaitall(Staged):
    is_busy, waitall = True, "mpi4py"


class ToHost(Staged):
    kinds = ("device", "host")


class FromHost(Message):
    kinds, sender_hears = ("host", "device"), False


class OnStream(Message):
    is_busy, leaves_work, sender_hears = True, True, False

    def __init__(self, rank):
        super().__init__(rank)
        self.view_stream = cuda.Stream()

    def act(self, comm):
        super().act(comm.on_stream(self.view_stream.handle))


class Strided(Message):
    """Every other byte, at both ends."""

    size = 2 * LARGE

    def __init__(self, rank):
        super().__init__(rank)
        self.array = export(
            "cai", self.data.address, self.size // 2, "u1", strides=(2,), stream=self.stream.handle
        )

    def check(self):
        expected = self.expected.copy()
        if self.rank == 1:
            expected[1::2] = BLANK_BYTE
        self.data.check(expected)


class StridedInline(Strided):
    size, sender_hears, waitall = 2 * SMALL, False, "mpi4py"


class StridedOnStream(Strided, OnStream):
    pass


class StridedFromStream(StridedOnStream):
    """The receiver is in no stream, so it must never return with what a failed pack has left."""

    def __init__(self, rank):
        super().__init__(rank)
        self.leaves_work = rank == 0

    def act(self, comm):
        (Message if self.rank else OnStream).act(self, comm)


class Objects(Message):
    needs_context, sender_hears, has_rts = True, False, False

    def prepare(self, seed):
        self.expected = [pattern(size, seed) for size in (SMALL, LARGE)]
        self.arrays = [] if self.rank else [gpucomm.to_device(data) for data in self.expected]

    def call(self, comm):
        if self.rank == 0:
            comm.send(self.arrays, 1, DATA_TAG)
        else:
            self.arrays = comm.recv(source=0, tag=DATA_TAG)

    def check(self):
        for array, expected in zip(self.arrays, self.expected, strict=True):
            assert np.array_equal(array.to_numpy(), expected)

    def close(self):
        self.arrays = []
        super().close()


class Local(Scenario):
    """Each rank sends to itself, on a communicator of its own so that nothing stale is left."""

    def __init__(self, rank):
        super().__init__(rank)
        self.sent = self.buffer(LARGE)
        self.received = self.buffer(LARGE)

    def prepare(self, seed):
        from mpi4py import MPI

        self.alone, self.expected = gpucomm.wrap(MPI.COMM_SELF).Dup(), pattern(LARGE, seed)
        self.sent.write(self.expected)

    def act(self, comm):
        self.alone.Sendrecv(self.sent.array, 0, recvbuf=self.received.array)

    def await_peer(self, comm, has_failed):

        if has_failed and unintercepted(self.alone).Iprobe():
            with pytest.raises(gpucomm.TransferError, match="could not send"):
                self.alone.Recv(bytearray(LARGE))
        self.alone.Free()

    def check(self):
        self.received.check(self.expected)


class SmallAllreduce(Scenario):
    size = SMALL

    def __init__(self, rank):
        super().__init__(rank)
        self.own, self.result = self.buffer(self.size), self.buffer(self.size)

    def prepare(self, seed):
        parts = [pattern(self.size, 2 * seed + rank) // 2 for rank in range(2)]
        self.own.write(parts[self.rank])
        self.expected = sum(parts)

    def act(self, comm):
        comm.Allreduce(self.own.array, self.result.array)

    def check(self):
        self.result.check(self.expected)


class LargeAllreduce(SmallAllreduce):
    size = 2 * LARGE


class AllreduceThroughWaitall(LargeAllreduce):
    def act(self, comm):
        from mpi4py import MPI

        MPI.Request.Waitall([comm.Iallreduce(self.own.array, self.result.array)])


class AllreduceInPlace(LargeAllreduce):
    """A share that was done twice would show."""

    def act(self, comm):
        from mpi4py import MPI

        comm.Allreduce(MPI.IN_PLACE, self.own.array)

    def check(self):
        self.own.check(self.expected)


class AllreduceThroughStandIns(LargeAllreduce):
    def __init__(self, rank):
        Scenario.__init__(self, rank)
        self.own, self.result = self.buffer(self.size, "pool"), self.buffer(self.size, "pool")


class VmmAllreduceInPlace(AllreduceInPlace):
    def __init__(self, rank):
        Scenario.__init__(self, rank)
        self.own = self.buffer_across_pieces(self.size)

    def prepare(self, seed):
        self.own.replace_a_piece()
        super().prepare(seed)


class Alltoallv(LargeAllreduce):
    def prepare(self, seed):
        parts = [pattern(self.size, 2 * seed + rank) for rank in range(2)]
        self.own.write(parts[self.rank])
        self.expected = np.concatenate([part.reshape(2, -1)[self.rank] for part in parts])

    def act(self, comm):
        comm.Alltoallv(self.own.array, self.result.array)


class SmallBcast(SmallAllreduce):
    def prepare(self, seed):
        self.expected = pattern(self.size, seed)
        if self.rank == 0:
            self.result.write(self.expected)

    def act(self, comm):
        comm.Bcast(self.result.array)


class LargeBcast(SmallBcast):
    size = LARGE


class OnStreamComm:
    """Before a scenario: runs it on a stream communicator. A new one for each trial, since one
    takes a GPU that has failed to stay so."""

    leaves_work, sender_hears = True, False

    def prepare(self, seed):
        from mpi4py import MPI

        self.view_stream = getattr(self, "view_stream", None) or cuda.Stream()
        self.own_comm = self.duplicate(gpucomm.wrap(MPI.COMM_WORLD))
        super().prepare(seed)
        self.view_stream.delay(0.002)

    def duplicate(self, comm):
        return comm.Dup_on_stream(self.view_stream.handle)

    def act(self, comm):
        super().act(self.own_comm)

    def await_peer(self, comm, has_failed):
        super().await_peer(self.own_comm, has_failed)

    def finish(self, comm, has_failed):
        from mpi4py import MPI

        late = self.late_failure(self.own_comm.Iprobe, MPI.PROC_NULL)
        late += super().finish(self.own_comm, has_failed or bool(late))
        world().Barrier()
        return late + self.late_failure(self.own_comm.Free)

    def receive_again(self, comm):
        """The first call may have raised the sender's failure, which its message then has too."""
        return self.late_failure(super().receive_again, comm)

    def late_failure(self, call, *arguments):
        try:
            call(*arguments)
        except gpucomm.TransferError as error:
            return f"{error} "
        return ""


class QueuedSmall(OnStreamComm, Inline):
    waitall = "gpucomm"


class QueuedLarge(OnStreamComm, Message):
    pass


class QueuedStrided(OnStreamComm, Strided):
    waitall = "gpucomm"


class QueuedFromPool(OnStreamComm, Message):
    kinds, waitall = ("pool", "device"), "mpi4py"


class QueuedAllreduce(OnStreamComm, AllreduceInPlace):
    pass


class QueuedThroughStandIns(OnStreamComm, AllreduceThroughStandIns):
    pass


class QueuedNeighbours(OnStreamComm, LargeAllreduce):
    def duplicate(self, comm):
        line = comm.Create_cart([2])
        made = super().duplicate(line)
        line.Free()
        return made

    def prepare(self, seed):
        super().prepare(seed)
        half = self.size // 2
        theirs = pattern(self.size, 2 * seed + 1 - self.rank)[:half] // 2
        self.expected = np.roll(
            np.concatenate([filled(half, BLANK_BYTE), theirs]), self.rank * half
        )
        self.result.write(filled(self.size, BLANK_BYTE))

    def act(self, comm):
        self.own_comm.Neighbor_allgather([self.own.array, self.size // 2], self.result.array)


class Sharing(Scenario):
    """Rank 1 reads the first half of rank 0's array, and writes the second."""

    options: ClassVar = {}
    needs_context, may_span_gpus = True, False

    def __init__(self, rank):
        super().__init__(rank)
        self.data = self.buffer(2 * SMALL)

    def prepare(self, seed):
        self.expected, self.export, self.seen = pattern(2 * SMALL, seed), None, None
        self.data.write(np.concatenate([self.expected[:SMALL], filled(SMALL, BLANK_BYTE)]))

    def act(self, comm):
        if self.rank == 0:
            try:
                self.export = gpucomm.share(self.data.array, **self.options)
            finally:
                world().send(self.export and self.export.handle, 1)
        elif handle := world().recv(source=0):
            with handle.open() as view:
                self.seen = view[:SMALL].to_numpy()
                view[SMALL:] = self.expected[SMALL:]

    def check(self):
        assert self.seen is None or np.array_equal(self.seen, self.expected[:SMALL])

    def finish(self, comm, has_failed):
        if self.export is not None:
            self.export.revoke()
            assert self.export.wait_closed(10), "the view was never closed"
        self.export = None
        return super().finish(comm, has_failed)

    def judge(self, errors):
        if self.rank == 0 and not any(errors) and not self.options:
            self.data.check(self.expected)
        assert self.rank == 0 or any(errors) or self.seen is not None


class SharingACopy(Sharing):
    options: ClassVar = {"copy": True}


class SharingVmm(Sharing):
    def __init__(self, rank):
        Scenario.__init__(self, rank)
        self.data = self.buffer_across_pieces(2 * SMALL)
