"""Requests are real, and own their buffers."""

import functools
import gc
import itertools
import os
import tempfile
import threading
import weakref

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.exporters import WITH_DELETER, export
from tests.support.messages import (
    MIB,
    SMALL_AND_LARGE,
    Buffer,
    eventually,
    held,
    truncate,
    unintercepted,
    warm_up,
)


def complete_all(cls, how, requests):
    if how == "Waitall":
        cls.Waitall(requests)
    elif how == "Testall":
        eventually(lambda: cls.Testall(requests))
    elif how == "Get_status":
        eventually(lambda: all(request.Get_status() for request in requests))
        assert cls.Testall(requests)
    else:
        while any(requests):
            getattr(cls, how)(requests)


@pytest.mark.mpi
def test_every_way_of_completing_waits_for_the_data(comm):
    from mpi4py import MPI

    from gpucomm._mpi import originals

    stream, peer = cuda.Stream(), 1 - comm.rank
    ways = ["Waitall", "Waitany", "Waitsome", "Testall", "Testany", "Testsome", "Get_status"]
    for cls in (originals.Request, MPI.Request):
        for byte, how in enumerate([*ways, "waitall", "waitany", "testsome"]):
            sent = [Buffer(size, stream=stream) for size in SMALL_AND_LARGE]
            received = [Buffer(size) for size in SMALL_AND_LARGE]
            stream.delay(0.01)
            for buffer in sent:
                stream.fill(buffer.address, byte, buffer.size)
            requests = [comm.Irecv(buffer.array, peer) for buffer in received]
            requests += [comm.Isend(buffer.array, peer) for buffer in sent]
            requests.append(unintercepted(comm).Ibarrier())
            assert all(isinstance(request, MPI.Request) for request in requests)
            complete_all(cls, how, requests)
            assert not any(requests)
            for buffer in received:
                buffer.check(np.full(buffer.size, byte, np.uint8))


@pytest.mark.mpi
def test_a_temporary_lives_until_its_send_is_done(comm):
    from mpi4py import MPI

    stream = cuda.Stream()
    warm_up(comm, *SMALL_AND_LARGE)
    for size in SMALL_AND_LARGE:
        for framework, how in zip(WITH_DELETER, ("Wait", "Waitall", "Free", "drop"), strict=True):
            buffer = Buffer(size, seed=1 if comm.rank == 0 else None)
            if comm.rank == 1:
                comm.Recv(buffer.array, 0)
                buffer.check_seed(1)
                continue
            array = export(framework, buffer.address, size, np.uint8, stream=stream.handle)
            ledger = array.ledger
            comm.Send(array, MPI.PROC_NULL)
            with held(stream):
                request = comm.Isend(array, 1)
                del array
                if how == "Free":
                    request.Free()
                elif how == "drop":
                    del request
                gc.collect()
                assert (ledger.exports, ledger.deletions) == (1, 0)
            if how == "Wait":
                request.Wait()
                assert ledger.deletions == 1
            elif how == "Waitall":
                MPI.Request.Waitall([request])
            eventually(lambda ledger=ledger: ledger.deletions == 1)
            gc.collect()
            assert (ledger.exports, ledger.deletions) == (1, 1)


@pytest.mark.mpi(ranks=1)
def test_a_host_buffer_is_let_go_on_completion(comm):
    for size in (10, 10_000):
        sent, received = bytearray(size), bytearray(size)
        requests = [comm.Irecv(received, 0), comm.Isend(sent, 0)]
        with pytest.raises(BufferError):
            sent.clear()
        gpucomm.Request.Waitall(requests)
        sent.clear()
        received.clear()


@pytest.mark.mpi
def test_cancel(comm):
    from mpi4py import MPI

    for kind in ("device", "host"):
        for size in SMALL_AND_LARGE:
            unused, received, status = Buffer(size, kind), Buffer(size, kind), MPI.Status()
            request = comm.Irecv(unused.array, 1 - comm.rank)
            request.Cancel()
            MPI.Request.Wait(request, status)
            assert status.Is_cancelled()
            comm.Barrier()

            # Too late to cancel: the message arrives.
            request = comm.Irecv(received.array, 1 - comm.rank)
            comm.Ssend(Buffer(size, seed=1).array, 1 - comm.rank)
            comm.Barrier()
            request.Cancel()
            request.Wait(status)
            assert not status.Is_cancelled()
            received.check_seed(1)
            unused.check([])


@pytest.mark.mpi
def test_threads_share_a_communicator(comm):
    from mpi4py import MPI

    peer, failures = 1 - comm.rank, []

    def converse(tag):
        try:
            for turn in range(12):
                size = (8, MIB, 5000)[turn % 3]
                sent = Buffer(size, ("device", "pool", "host")[tag % 3], seed=tag + turn)
                received = Buffer(size, ("device", "host")[turn % 2])
                request = comm.Isend(sent.array, peer, tag)
                if turn % 4 == 0:
                    status = MPI.Status()
                    comm.Probe(peer, tag, status)
                    assert status.count == size
                comm.Recv(received.array, peer, tag)
                MPI.Request.Waitall([request])
                received.check_seed(tag + turn)
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=converse, args=(tag,)) for tag in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []


@pytest.mark.mpi(fresh=True)
def test_a_held_send_survives_a_free_from_c(comm):
    from mpi4py import MPI

    stream, peer = cuda.Stream(), 1 - comm.rank
    warm_up(comm, 1000)
    for size in (8, 8000):
        plain = unintercepted(comm).Dup()
        wrapped = gpucomm.wrap(plain)
        early, late = Buffer(size, "host"), Buffer(1000)
        requests = [wrapped.Irecv(early.array, peer, 1), wrapped.Irecv(late.array, peer, 2)]
        wrapped.Send(Buffer(size, "host", seed=1).array, peer, 1)
        sent = Buffer(1000, seed=2, stream=stream)
        stream.delay(0.3)
        requests.append(wrapped.Isend(sent.array, peer, 2))
        if comm.rank == 0:
            MPI.Request.Waitall([requests.pop(0)])
        unintercepted(plain).Free()
        MPI.Request.Waitall(requests)
        early.check_seed(1)
        late.check_seed(2)
    eventually(lambda: gpucomm.stats()["communicators"] == {"open": 1, "closing": 0})


@pytest.mark.mpi(env={"GPUCOMM_DRIVER": "none", "MPI4PY_RC_THREAD_LEVEL": "single"})
def test_no_thread_calls_mpi_below_thread_multiple(comm):
    from mpi4py import MPI

    from gpucomm._mpi import originals, table

    assert MPI.Query_thread() == MPI.THREAD_SINGLE
    peer, received, echo = 1 - comm.rank, np.zeros(4), np.zeros(4)
    request = comm.Isendrecv(np.ones(4), MPI.PROC_NULL, 0, received, peer, 9)
    for turn in range(5000):
        unintercepted(comm).Sendrecv(np.full(4, float(turn)), peer, 0, echo, peer, 0)
        assert echo[0] == turn
    comm.Send(np.full(4, 7.0), peer, 9)
    # With neither a thread nor a hook, only gpucomm's own waits can make progress.
    (originals if table.capabilities()["poll_hook"] else MPI).Request.Waitall([request])
    assert received.tolist() == [7] * 4


@pytest.mark.mpi(ranks=1)
@pytest.mark.parametrize("env", [{}, {"GPUCOMM_REPORT_WAITS": "30"}], ids=["quiet", "traced"])
def test_a_cancelled_receive_takes_no_later_message(comm, env):
    from mpi4py import MPI

    def as_pair(array, source, tag):
        return comm.Isendrecv(b"", MPI.PROC_NULL, 0, array, source, tag)

    idle, room = [], np.empty(8000, np.uint8)
    forms = itertools.product(("host", "device"), (8, 4000), (comm.Irecv, as_pair))
    for idle_count, (kind, size, receive) in itertools.product((0, 40), forms):
        for how in ("Cancel", "cancel"):
            unused, received = Buffer(size, kind), Buffer(size, "host")
            sent = Buffer(size, "host", seed=1)
            request = receive(unused.array, 0, 1)
            idle += [comm.Irecv(room, 0, 2) for _ in range(idle_count)]
            getattr(request, how)()
            request.Free()
            requests = [comm.Isend(sent.array, 0, 1), comm.Irecv(received.array, 0, 1)]
            eventually(functools.partial(gpucomm.Request.Testall, requests), 5)
            received.check_seed(1)
            unused.check([])
    for request in idle:
        request.Cancel()
    gpucomm.Request.Waitall(idle)


@pytest.mark.mpi(ranks=1, env={"MPI4PY_RC_THREAD_LEVEL": "single", "GPUCOMM_DRIVER": "none"})
def test_mpi4pys_own_cancel_acts_at_once_if_the_engine_is_free(comm):
    from mpi4py import MPI

    unused, received = np.zeros(4), np.zeros(4)
    request = comm.Isendrecv(b"", MPI.PROC_NULL, 0, unused, 0, 1)
    MPI.Request.Cancel(request)
    request.Free()
    requests = [comm.Isend(np.ones(4), 0, 1), comm.Irecv(received, 0, 1)]
    eventually(lambda: gpucomm.Request.Testall(requests), 5)
    assert (unused.sum(), received.sum()) == (0, 4)


@pytest.mark.mpi
def test_a_wait_that_raises_does_not_leak_a_collective(comm):
    from mpi4py import MPI

    def reduce(misuse):
        stream, result = cuda.Stream(), np.zeros(MIB, np.uint8)
        sent = Buffer(MIB, seed=1, stream=stream)
        stream.delay(0.05)
        request = comm.Iallreduce(sent.array, result)
        with pytest.raises(TypeError):
            misuse(request)
        MPI.Request.Wait(request)
        return weakref.ref(result)

    for misuse in (lambda r: gpucomm.Request.Waitall([r, None]), lambda r: r.Wait("status")):
        watched = reduce(misuse)
        eventually(lambda watched=watched: watched() is None, 5)


@pytest.mark.needs("safe truncation")
@pytest.mark.mpi
@pytest.mark.needs("a progress thread")
def test_a_failure_after_an_unsuccessful_test_is_logged(comm):
    from mpi4py import MPI

    from gpucomm._mpi import originals

    for test in (gpucomm.Request.Test, lambda request: gpucomm.Request.Testall([request])):
        if comm.rank == 1:
            comm.Barrier()
            truncate(comm, 0)
            continue
        request = comm.Isend(Buffer(MIB).array, 1)
        assert not test(request)
        comm.Barrier()
        with tempfile.TemporaryFile() as log:
            stderr = os.dup(2)
            os.dup2(log.fileno(), 2)
            try:
                with pytest.raises(MPI.Exception):
                    originals.Request.Waitall([request])
            finally:
                os.dup2(stderr, 2)
                os.close(stderr)
            log.seek(0)
            assert b"a request failed: rank 1 matched" in log.read()
