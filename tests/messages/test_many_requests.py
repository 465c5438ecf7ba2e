"""With many requests open, a turn of the engine looks at only some. None may be forgotten."""

import collections
import time
import weakref

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import (
    KIB,
    NO_OVERRUN,
    RTS_SIZE,
    Buffer,
    eventually,
    unintercepted,
)

MANY, LARGE = 200, 70 * KIB


def post_idle_receives(comm, tag):
    room = np.empty(2 * RTS_SIZE, np.uint8)
    return [comm.Irecv(room, 1 - comm.rank, tag) for _ in range(MANY)]


def cancel_all(requests):
    from mpi4py import MPI

    for request in requests:
        request.Cancel()
    statuses = []
    MPI.Request.Waitall(requests, statuses)
    assert [status.Is_cancelled() for status in statuses] == [True] * len(requests)


@pytest.mark.mpi
@pytest.mark.needs("a progress thread")
def test_a_request_in_the_middle_of_many_completes(comm):
    from mpi4py import MPI

    ways = [
        lambda request, idle: request.Wait(),
        lambda request, idle: eventually(request.Test),
        lambda request, idle: MPI.Request.Wait(request),
        lambda request, idle: MPI.Request.Waitany([*idle, request]),
        lambda request, idle: eventually(lambda: MPI.Request.Testsome([*idle, request])),
        lambda request, idle: None,  # only the progress thread, or MPI's hook, answers the sender
    ]
    for seed, complete in enumerate(ways):
        for kind in ("host", "device"):
            if comm.rank == 0:
                unintercepted(comm).Barrier()
                comm.Send(Buffer(LARGE, seed=seed).array, 1, 1)
                unintercepted(comm).Barrier()
                continue
            received = Buffer(LARGE, kind)
            idle = post_idle_receives(comm, 2)
            request = comm.Irecv(received.array, 0, 1)
            idle += post_idle_receives(comm, 2)
            unintercepted(comm).Barrier()
            complete(request, idle)
            unintercepted(comm).Barrier()
            request.Wait()
            received.check_seed(seed)
            cancel_all(idle)


@pytest.mark.mpi
@pytest.mark.needs("a progress thread")
def test_a_receive_is_answered_while_many_behind_it_keep_changing(comm):
    from mpi4py import MPI

    if comm.rank == 0:
        sent = Buffer(LARGE, seed=1)
        unintercepted(comm).Barrier()
        time.sleep(0.3)  # until the search has gone past the receive
        comm.Send(sent.array, 1, 1)
        unintercepted(comm).Send(b"", 1, 3)
        return
    alone, received = gpucomm.wrap(MPI.COMM_SELF), Buffer(LARGE, "host")
    room, small = np.empty(2 * RTS_SIZE, np.uint8), np.ones(8, np.uint8)
    idle = [comm.Irecv(room, 0, 2) for _ in range(8)]
    request = comm.Irecv(received.array, 0, 1)
    window = collections.deque(alone.Irecv(room, 0) for _ in range(60_000))
    unintercepted(comm).Barrier()
    while not unintercepted(comm).Iprobe(0, 3):
        for _ in range(10_000):
            alone.Send(small, 0)
            window.popleft().Wait()
            window.append(alone.Irecv(room, 0))
    unintercepted(comm).Recv(bytearray(), 0, 3)
    request.Wait()
    received.check_seed(1)
    for waiting in window:
        alone.Send(small, 0)
        waiting.Wait()
    cancel_all(idle)


@pytest.mark.mpi(ranks=1, env={"MPI4PY_RC_THREAD_LEVEL": "single", "GPUCOMM_DRIVER": "none"})
def test_a_test_of_an_exchange_among_many_advances_its_halves(comm):
    from mpi4py import MPI

    def exchange(room, tag):
        return comm.Isendrecv(b"", MPI.PROC_NULL, 0, room, 0, tag)

    received, room = np.zeros(4), np.zeros(4)
    idle = [exchange(room, 2) for _ in range(5000)]
    request = exchange(received, 1)
    idle += [exchange(room, 2) for _ in range(MANY)]
    comm.Send(np.ones(4), 0, 1)
    later = exchange(received, 1)
    idle += [exchange(room, 2) for _ in range(MANY)]
    request.Wait()  # spends the long search that the pause has earned
    comm.Send(np.full(4, 2.0), 0, 1)
    assert later.Test() or later.Test()
    assert received.tolist() == [2] * 4
    cancel_all(idle)


@pytest.mark.mpi
def test_many_mixed_transfers_keep_their_order(comm):
    from mpi4py import MPI

    from gpucomm._mpi import originals

    peer, stream, random = 1 - comm.rank, cuda.Stream(), np.random.default_rng(5)
    for wait in (MPI.Request.Waitall, originals.Request.Waitall):
        sizes = random.choice([8, RTS_SIZE, 8 * KIB, LARGE], 100).tolist()
        kinds = random.choice(["host", "device"], (2, len(sizes))).tolist()
        sent = [Buffer(size, kinds[0][i], seed=i, stream=stream) for i, size in enumerate(sizes)]
        received = [Buffer(size, kinds[1][i]) for i, size in enumerate(sizes)]
        stream.delay(0.02)
        requests = [comm.Isend(buffer.array, peer) for buffer in sent]
        requests += [comm.Irecv(buffer.array, peer) for buffer in received]
        wait([requests[i] for i in random.permutation(len(requests))])
        assert not any(requests)
        for seed, buffer in enumerate(received):
            buffer.check_seed(seed)


@pytest.mark.needs("no overruns")
@pytest.mark.mpi(env=NO_OVERRUN)
def test_a_failure_among_many_is_raised_as_mpi4py_raises_it(comm):
    from mpi4py import MPI

    from gpucomm._mpi import originals

    def outcome(comm, cls, count):
        sent, room = np.zeros(3 * RTS_SIZE, np.uint8), np.zeros(2 * RTS_SIZE, np.uint8)
        if comm.rank == 0:
            for message in [sent, *[room] * (count - 1), sent]:
                comm.Send(message, 1)
            return None
        fitting = [comm.Irecv(room, 0) for _ in range(count)][::-1]
        with pytest.raises(MPI.Exception) as of_all:
            cls.Waitall(fitting)
        cls.Waitall(fitting)
        with pytest.raises(MPI.Exception) as of_one:
            cls.Wait(comm.Irecv(room, 0))
        return of_all.value.Get_error_class(), of_one.value.Get_error_class()

    plain = unintercepted(comm)
    for count in (2, 40):
        assert outcome(comm, MPI.Request, count) == outcome(plain, originals.Request, count)


@pytest.mark.mpi(ranks=1)
def test_a_receive_buffer_lives_as_long_as_it_must(comm):

    from gpucomm._mpi import originals

    sent = np.ones(2 * RTS_SIZE, np.uint8)
    for ending in ("Wait", "plain Wait", "drop"):
        room = np.zeros_like(sent)
        watched, request = weakref.ref(room), comm.Irecv(room, 0)
        del room
        if ending == "drop":
            request.Free()
            del request
        assert watched() is not None
        comm.Send(sent, 0)
        if ending == "Wait":
            request.Wait()
        elif ending == "plain Wait":
            originals.Request.Wait(request)
            del request
        eventually(lambda watched=watched: watched() is None, 20 if ending == "drop" else 0)

    # An export forbids resizing, so it ends with the transfer, however that is waited for.
    room = bytearray(sent.size)
    request = comm.Irecv(room, 0)
    comm.Send(sent, 0)
    originals.Request.Wait(request)
    room.clear()
