"""Persistent requests."""

import gc
import itertools

import numpy as np
import pytest

import gpucomm
from tests.mpi4py_programs.checks import KINDS, attached_buffer, mpi_error, summary
from tests.support import cuda
from tests.support.messages import (
    INLINE,
    MIB,
    RTS_SIZE,
    SMALL_AND_LARGE,
    Buffer,
    eventually,
    held,
    pattern,
    warm_up,
)


@pytest.mark.mpi
def test_every_form_sends_what_the_buffer_holds_at_each_start(comm):
    from mpi4py import MPI

    from gpucomm._mpi import originals

    peer, seeds = 1 - comm.rank, itertools.count()
    names = ("Send_init", "Bsend_init", "Ssend_init", "Rsend_init")
    for size, source_kind, target_kind in itertools.product(
        (8, RTS_SIZE, INLINE + 1), KINDS, KINDS
    ):
        sent, received = Buffer(size, source_kind), Buffer(size, target_kind)
        receive = comm.Recv_init(received.array)
        for tag, name in enumerate(names):
            send = getattr(comm, name)([sent.array, MPI.BYTE], dest=peer, tag=tag)
            assert isinstance(send, MPI.Prequest)
            for completer in (originals.Request, MPI.Request, originals.Request):
                seed, statuses = next(seeds), []
                sent.write(pattern(size, seed))
                receive.Start()
                comm.Barrier()
                with attached_buffer(MIB):
                    gpucomm.Prequest.Startall([send])
                    completer.Waitall([receive, send], statuses)
                assert summary(statuses[0]) == (peer, tag, size)
                received.check_seed(seed)
                assert send and receive and send != MPI.REQUEST_NULL and send != receive
            send.Free()
            assert not send and send == MPI.REQUEST_NULL
        receive.free()
        assert not receive


@pytest.mark.mpi
def test_inactive_requests_cancel_and_get_status(comm):
    from mpi4py import MPI

    peer, status = 1 - comm.rank, MPI.Status()
    for size, kind in itertools.product(SMALL_AND_LARGE, KINDS):
        received = Buffer(size, kind)
        request = comm.Recv_init(received.array, peer)
        for _ in range(2):
            assert request.Get_status() and request.Test() and request.Wait(status)
            assert summary(status) == (MPI.ANY_SOURCE, MPI.ANY_TAG, 0)
            assert MPI.Request.Waitany([request]) == MPI.UNDEFINED
            assert gpucomm.Request.Testsome([request]) is None

            request.Start()
            assert not request.Get_status() and not request.Test()
            request.Cancel()
            request.Wait(status)
            assert status.Is_cancelled()

            request.Start()
            comm.Barrier()
            comm.Send(Buffer(size, seed=1).array, peer, 6)
            eventually(lambda request=request: request.Get_status(status))
            assert summary(status) == (peer, 6, size) and not status.Is_cancelled()
            received.check_seed(1)
            request.Wait()
        request.Free()
        with mpi_error(MPI.ERR_REQUEST):
            request.Start()

    array = Buffer(8).array
    nowhere = [comm.Recv_init(array, MPI.PROC_NULL), comm.Send_init(array, MPI.PROC_NULL)]
    for _ in range(2):
        MPI.Prequest.Startall(nowhere)
        assert MPI.Request.Testall(nowhere)


@pytest.mark.mpi
def test_a_request_that_is_freed_or_copied_while_active(comm):
    from mpi4py import MPI

    peer = 1 - comm.rank
    for size, kind in itertools.product(SMALL_AND_LARGE, KINDS):
        sent, received = Buffer(size, kind, seed=1), Buffer(size, kind)
        request = comm.Send_init(sent.array, peer)
        request.Start()
        request.Free()
        assert not request
        comm.Recv(received.array, peer)
        received.check_seed(1)
        comm.Barrier()

        # The copy is all that keeps the buffer.
        copy = gpucomm.Prequest(comm.Send_init(Buffer(size, kind, seed=2).array, peer))
        gc.collect()
        copy.Start()
        comm.Recv(received.array, peer)
        copy.Wait()
        copy.Free()
        received.check_seed(2)

    request = comm.Recv_init(Buffer(8).array, peer)
    request.Start()
    with mpi_error(MPI.ERR_REQUEST):
        request.Start()
    request.Cancel()
    request.Wait()


@pytest.mark.mpi
def test_each_start_follows_its_stream_and_keeps_its_place(comm):
    from mpi4py import MPI

    stream, peer = cuda.Stream(), 1 - comm.rank
    warm_up(comm, *SMALL_AND_LARGE)
    for size in SMALL_AND_LARGE:
        sent = [Buffer(size, stream=stream), Buffer(8, "host", seed=1)]
        received = [Buffer(size), Buffer(8, "host")]
        requests = [comm.Send_init(buffer.array, peer) for buffer in sent]
        requests += [comm.Recv_init(buffer.array, peer) for buffer in received]
        for byte in range(3):
            with held(stream):
                stream.fill(sent[0].address, byte, size)
                gpucomm.Prequest.Startall(requests)
            MPI.Request.Waitall(requests)
            received[0].check(np.full(size, byte, np.uint8))
            received[1].check_seed(1)
        for request in requests:
            request.Free()


@pytest.mark.mpi
def test_a_start_from_c_starts_or_fails(comm):
    from mpi4py import MPI

    from gpucomm._mpi import originals

    peer = 1 - comm.rank
    for size, kind in itertools.product((RTS_SIZE - 1, RTS_SIZE, MIB), KINDS):
        received = Buffer(size, kind)
        send = comm.Send_init(Buffer(size, kind, seed=1).array, peer)
        receive = comm.Recv_init(received.array, peer)
        is_mpis = {id(send): kind == "host", id(receive): kind == "host" and size < RTS_SIZE}
        for _ in range(2):
            received.write(np.zeros(size, np.uint8))
            for request in (receive, send):
                if is_mpis[id(request)]:
                    originals.Prequest.Startall([request])
                    continue
                with mpi_error(MPI.ERR_REQUEST):
                    originals.Prequest.Startall([request])
                request.Start()
                with mpi_error(MPI.ERR_REQUEST):
                    originals.Prequest.Startall([request])
            MPI.Request.Waitall([receive, send])
            received.check_seed(1)
        send.Free()
        receive.Free()


@pytest.mark.mpi
def test_mpis_own_persistent_collective_completes_beside_an_open_transfer(comm):
    from mpi4py import MPI

    never_wrapped, values = comm.plain().Dup(), np.ones(4)
    try:
        request = never_wrapped.Allreduce_init(MPI.IN_PLACE, values)
    except NotImplementedError:
        return
    receiving = comm.Irecv(Buffer(MIB).array, 1 - comm.rank)
    for statuses in (None, []):
        request.Start()
        MPI.Request.Waitall([request], statuses)
    assert values.tolist() == [4] * 4
    request.Free()
    receiving.Cancel()
    receiving.Wait()


@pytest.mark.needs("safe truncation")
@pytest.mark.mpi
@pytest.mark.parametrize("waits_for_any", [False, True])
@pytest.mark.parametrize("on_a_copy", [False, True])
def test_a_receive_that_was_truncated_can_be_started_again(comm, waits_for_any, on_a_copy):
    from mpi4py import MPI

    channel = comm.Split(comm.rank).Create_intercomm(0, comm, 1 - comm.rank) if on_a_copy else comm
    if comm.rank == 0:
        for size in (100, 64):
            comm.Barrier()
            channel.Send(np.full(size, size, np.uint8), channel.size - 1)
        return
    room = Buffer(64, "device" if on_a_copy else "host")
    request = channel.Recv_init(room.array, 0)
    request.Start()
    comm.Barrier()
    with pytest.raises(MPI.Exception):
        MPI.Request.Waitany([request]) if waits_for_any else request.Wait()
    request.Start()
    comm.Barrier()
    request.Wait()
    request.Free()
    assert room.read().tolist() == [64] * 64
