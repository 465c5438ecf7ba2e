"""Messages come after their array's stream, and wait for no other."""

import threading

import pytest

import gpucomm
from tests.support import cuda
from tests.support.exporters import WITH_STREAM
from tests.support.messages import (
    EACH_ROUTE,
    MIB,
    SMALL_AND_LARGE,
    Buffer,
    filled,
    held,
    routes_used,
    swap,
    warm_up,
)


def fill_slowly(stream, buffer, byte):
    stream.delay(0.02)
    stream.fill(buffer.address, byte, buffer.size)


@pytest.mark.mpi
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_a_send_comes_after_its_stream(comm, env):
    stream = cuda.Stream()
    for size in SMALL_AND_LARGE:
        for byte, framework in enumerate(WITH_STREAM):
            buffer = Buffer(size, framework=framework if comm.rank == 0 else "cai", stream=stream)
            if comm.rank == 0:
                fill_slowly(stream, buffer, byte)
                comm.Send(buffer.array, 1)
            else:
                comm.Recv(buffer.array, 0)
            buffer.check(filled(size, byte))


@pytest.mark.mpi
def test_a_send_comes_after_the_default_streams(comm):
    """An array that names no stream is on the legacy one, which comes after blocking streams."""
    cuda.use_device()
    per_thread = cuda.per_thread_stream()
    cases = [(cuda.legacy_stream(), None), (cuda.Stream(blocking=True), None)]
    for size in SMALL_AND_LARGE:
        for byte, (busy, named) in enumerate([*cases, (per_thread, per_thread)]):
            buffer = Buffer(size, framework="cai" if named else "raw", stream=named)
            if comm.rank == 0:
                fill_slowly(busy, buffer, byte)
                comm.Isend(buffer.array, 1).Wait()
            else:
                comm.Recv(buffer.array, 0)
            buffer.check(filled(size, byte))


@pytest.mark.mpi
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_an_unrelated_stream_is_not_waited_for(comm, env):
    own, unrelated = cuda.Stream(), cuda.Stream()
    for size in SMALL_AND_LARGE:
        sent, received = Buffer(size, seed=comm.rank, stream=own), Buffer(size, stream=own)
        swap(comm, sent, received)
        received.write(filled(size, 0))
        with held(unrelated):
            swap(comm, sent, received)
        received.check_seed(1 - comm.rank)


@pytest.mark.mpi
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_a_receive_comes_after_its_stream_and_is_then_visible_everywhere(comm, env):
    """`check` reads on a non-blocking stream of its own, at once."""
    stream = cuda.Stream()
    for size in SMALL_AND_LARGE:
        for kind in ("device", "host"):
            buffer = Buffer(size, kind, seed=5) if comm.rank == 0 else Buffer(size, stream=stream)
            comm.Barrier()
            if comm.rank == 0:
                comm.Send(buffer.array, 1)
            else:
                fill_slowly(stream, buffer, 0xFF)
                comm.Recv(buffer.array, 0)
            buffer.check_seed(5)
            stream.synchronize()
            buffer.check_seed(5)


@pytest.mark.mpi
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_nonblocking_calls_do_not_wait_for_the_gpu(comm, env):
    stream, peer = cuda.Stream(), 1 - comm.rank
    for size in SMALL_AND_LARGE:
        sent, received = Buffer(size, stream=stream), Buffer(size, stream=stream)
        swap(comm, sent, received)
        with held(stream):
            stream.fill(sent.address, 10 + comm.rank, size)
            requests = [comm.Irecv(received.array, peer), comm.Isend(sent.array, peer)]
            comm.Barrier()
            assert not any(request.Test() for request in requests)
            comm.Barrier()
        gpucomm.Request.Waitall(requests)
        received.check(filled(size, 10 + peer))


@pytest.mark.mpi
def test_a_send_that_waits_for_its_stream_is_not_overtaken(comm):
    stream = cuda.Stream()
    warm_up(comm, *SMALL_AND_LARGE)
    kinds = [(1000, "device"), (8, "host"), (MIB, "device"), (MIB, "host"), (16, "device")]
    if comm.rank == 0:
        buffers = [Buffer(size, kind, seed=i) for i, (size, kind) in enumerate(kinds)]
        buffers[0] = Buffer(1000, seed=0, stream=stream)
        with held(stream):
            requests = [comm.Isend(buffer.array, 1) for buffer in buffers]
            comm.Barrier()
        gpucomm.Request.Waitall(requests)
    else:
        buffers = [Buffer(size) for size, _ in kinds]
        comm.Barrier()
        for seed, buffer in enumerate(buffers):
            comm.Recv(buffer.array, 0)
            buffer.check_seed(seed)


@pytest.mark.mpi
def test_nosync_waits_for_no_stream(comm):
    stream = cuda.Stream()
    for size in SMALL_AND_LARGE:
        sent, received = Buffer(size, seed=comm.rank, stream=stream), Buffer(size, stream=stream)
        swap(comm, sent, received)
        received.write(filled(size, 0))
        with held(stream):
            swap(comm.nosync(), sent, received)
        received.check_seed(1 - comm.rank)


@pytest.mark.mpi
def test_a_stream_under_capture_is_refused(comm):
    stream, peer = cuda.Stream(), 1 - comm.rank
    for size in SMALL_AND_LARGE:
        sent, received = Buffer(size, seed=comm.rank, stream=stream), Buffer(size, stream=stream)
        plain = Buffer(size)
        swap(comm, sent, received)
        with stream.capturing():
            for call, buffer in (
                (comm.Send, sent),
                (comm.Isend, sent),
                (comm.Recv, received),
                (comm.Irecv, received),
                (comm.on_stream(stream.handle).Send, plain),
            ):
                with pytest.raises(gpucomm.UnsupportedError, match="graph capture"):
                    call(buffer.array, peer)
        received.write(filled(size, 0))
        swap(comm, sent, received)
        received.check_seed(peer)


@pytest.mark.mpi
def test_messages_do_not_break_another_streams_capture(comm):
    own, captured = cuda.Stream(), cuda.Stream()
    sent, received = Buffer(MIB, seed=comm.rank, stream=own), Buffer(MIB, stream=own)
    with captured.capturing():
        swap(comm, sent, received)
        requests = [
            comm.Irecv(received.array, 1 - comm.rank),
            comm.Isend(sent.array, 1 - comm.rank),
        ]
        comm.Barrier()
        gpucomm.Request.Waitall(requests)
    received.check_seed(1 - comm.rank)


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_gpu_picked_after_wrap_is_the_only_one_used(comm):
    assert not cuda.primary_is_active(0)
    context = cuda.use_device(1) or cuda.current_context()
    for size in SMALL_AND_LARGE:
        for kind in ("device", "pool", "host"):
            received = Buffer(size, kind)
            swap(comm, Buffer(size, "pool" if kind == "pool" else "device", seed=1), received)
            received.check_seed(1)
    assert not cuda.primary_is_active(0)
    assert cuda.current_context() == context


@pytest.mark.mpi
def test_a_fresh_thread_and_a_foreign_context(comm):
    foreign = cuda.create_context(0)
    for size in SMALL_AND_LARGE:
        sent, received = Buffer(size, seed=comm.rank), Buffer(size)
        contexts = []

        def from_fresh_thread(sent=sent, received=received, contexts=contexts):
            swap(comm, sent, received)
            contexts.append(cuda.current_context())

        thread = threading.Thread(target=from_fresh_thread)
        thread.start()
        thread.join()
        assert contexts == [0]
        received.check_seed(1 - comm.rank)

        received = Buffer(size)
        with cuda.pushed(foreign):
            swap(comm, sent, received)
            assert cuda.current_context() == foreign
        received.check_seed(1 - comm.rank)
    assert routes_used() == {"inline": 4, "ipc": 4}


@pytest.mark.mpi(fresh=True)
def test_buffers_outside_the_primary_context(comm):
    with cuda.pushed(cuda.create_context(0)):
        stream = cuda.Stream()
        buffers = [(Buffer(n, stream=stream), Buffer(n)) for n in SMALL_AND_LARGE]
        for sent, _ in buffers:
            fill_slowly(stream, sent, 20 + comm.rank)
    for sent, received in buffers:
        swap(comm, sent, received)
        received.check(filled(sent.size, 21 - comm.rank))
    assert not cuda.primary_is_active(0)
