"""Calls on an `on_stream` view are ordered inside that stream."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import (
    EACH_ROUTE,
    MIB,
    SMALL_AND_LARGE,
    Buffer,
    eventually,
    filled,
    held,
    routes_used,
    swap,
)


def queue_copy(stream, target, source):
    cuda.call("cuMemcpyDtoDAsync_v2", target.address, source.address, source.size, stream.handle)


def warm_up_in_stream(view, stream, sent, received):
    for _ in range(2):
        stream.delay(0.02)
        swap(view, sent, received)
        stream.synchronize()


@pytest.mark.compact
@pytest.mark.mpi
def test_the_host_does_not_wait_on_the_ipc_route(comm):
    """Ten rounds of kernel, send, receive and kernel queue up behind a stream that is held."""
    stream, peer, rounds = cuda.Stream(), 1 - comm.rank, 10
    view = comm.on_stream(stream.handle)
    sent, received = Buffer(MIB), Buffer(MIB)
    results = [Buffer(MIB) for _ in range(rounds)]
    warm_up_in_stream(view, stream, sent, received)
    with held(stream):
        for turn, result in enumerate(results):
            stream.fill(sent.address, 2 * turn + comm.rank, MIB)
            if turn % 2:
                swap(view, sent, received)
            elif comm.rank == 0:
                view.Send(sent.array, peer)
                view.Recv(received.array, peer)
            else:
                view.Recv(received.array, peer)
                view.Send(sent.array, peer)
            queue_copy(stream, result, received)
        comm.Barrier()
    stream.synchronize()
    for turn, result in enumerate(results):
        result.check(filled(MIB, 2 * turn + peer))
    eventually(lambda: gpucomm.stats()["routes"]["ipc"]["messages"] == 2 * rounds + 4)
    assert gpucomm.stats()["fallbacks"] == {}


@pytest.mark.mpi
def test_only_one_end_is_in_its_stream(comm):
    from mpi4py import MPI

    stream = cuda.Stream()
    view = comm.on_stream(stream.handle)
    buffer, other = Buffer(MIB, stream=stream), Buffer(MIB)
    warm_up_in_stream(view, stream, buffer, other)
    for byte, in_stream in enumerate((0, 1)):
        status = MPI.Status()
        with held(stream):
            stream.fill(buffer.address, byte if comm.rank == 0 else 0xFF, MIB)
            if comm.rank != in_stream:
                request = (comm.Isend if comm.rank == 0 else comm.Irecv)(
                    buffer.array, 1 - comm.rank
                )
            elif comm.rank == 0:
                view.Send(buffer.array, 1)
                stream.fill(buffer.address, 0xEE, MIB)
            else:
                view.Recv(buffer.array, 0, status=status)
                assert (status.source, status.count) == (0, MIB)
            comm.Barrier()
        if comm.rank != in_stream:
            request.Wait()
        stream.synchronize()
        if comm.rank == 1:
            buffer.check(filled(MIB, byte))


@pytest.mark.mpi
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_the_views_stream_and_the_arrays_own_both_come_first(comm, env):
    stream, own, peer = cuda.Stream(), cuda.Stream(), 1 - comm.rank
    view = comm.on_stream(stream.handle)
    for size in SMALL_AND_LARGE:
        for busy in (stream, own):
            for kind in ("device", "pinned") if busy is stream else ("device",):
                sent, received = Buffer(size, kind, stream=own), Buffer(size, kind, stream=own)
                source = Buffer(size, seed=comm.rank)
                busy.delay(0.02)
                for target in (sent, received):
                    cuda.call("cuMemcpyAsync", target.address, source.address, size, busy.handle)
                if kind == "pinned" and "staged" not in env["GPUCOMM_ROUTES"]:  # both forms
                    requests = [view.Irecv(received.array, peer), view.Isend(sent.array, peer)]
                    gpucomm.Request.Waitall(requests)
                else:
                    swap(view, sent, received)
                stream.synchronize()
                own.synchronize()
                received.check_seed(peer)


@pytest.mark.mpi
def test_the_array_is_kept_until_the_gpu_is_done(comm):
    stream = cuda.Stream()
    view = comm.on_stream(stream.handle)
    buffer = Buffer(MIB, seed=comm.rank)
    warm_up_in_stream(view, stream, buffer, Buffer(MIB))
    array = export("dlpack", buffer.address, MIB, np.uint8)
    ledger = array.ledger
    with held(stream):
        (view.Send if comm.rank == 0 else view.Recv)(array, 1 - comm.rank)
        del array
        gc.collect()
        assert (ledger.exports, ledger.deletions) == (1, 0)
        comm.Barrier()
    eventually(lambda: ledger.deletions == 1)
    buffer.check_seed(0)


@pytest.mark.emulator
@pytest.mark.mpi
@pytest.mark.parametrize("call", ["cuIpcGetEventHandle", "cuIpcOpenEventHandle"])
def test_without_interprocess_events_the_host_waits(comm, call):
    cuda.inject_fault(call, 801)
    stream = cuda.Stream()
    sent, received = Buffer(MIB), Buffer(MIB)
    stream.delay(0.2)
    stream.fill(sent.address, comm.rank, MIB)
    swap(comm.on_stream(stream.handle), sent, received)
    stream.synchronize()
    received.check(filled(MIB, 1 - comm.rank))
    assert any(call in reason for reason in gpucomm.stats()["fallbacks"])
    eventually(lambda: gpucomm.stats()["routes"]["ipc"]["messages"] == 2)
    assert routes_used() == {"ipc": 2}


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_refused_message_on_a_busy_stream_holds_up_no_other_stream(comm):
    busy, other = cuda.Stream(), cuda.Stream()
    view = comm.on_stream(other.handle)
    refused, sent, received = Buffer(MIB, seed=comm.rank), Buffer(MIB, seed=2), Buffer(MIB)
    warm_up_in_stream(view, other, sent, received)
    received.write(filled(MIB, 0))
    if comm.rank:
        request = comm.Irecv(refused.array, 0, 1)
        cuda.inject_fault("cuIpcOpenMemHandle", 2, nth=1)
        comm.Barrier()
        view.Recv(received.array, 0, 2)
        other.synchronize()
        comm.Barrier()
        request.Wait()
        received.check_seed(2)
        refused.check_seed(0)
        return
    with ThreadPoolExecutor(1) as pool:
        with held(busy):
            comm.Barrier()
            sending = pool.submit(comm.on_stream(busy.handle).Send, refused.array, 1, 1)
            eventually(lambda: gpucomm.stats()["fallbacks"])
            other.delay(0.2)
            view.Send(sent.array, 1, 2)
            other.synchronize()
            comm.Barrier()
        sending.result()
