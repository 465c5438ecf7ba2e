"""A persistent request keeps what it has read of its buffers, for as long as that is safe."""

import contextlib
import sys
import types

import numpy as np
import pytest

import gpucomm
from tests.faults.sweep import active_operations
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import KIB, MIB, Buffer, eventually, held, pattern

# How often these are made depends on timing.
POLLS = ("cuEventQuery", "cuStreamQuery", "cuThreadExchangeStreamCaptureMode", "cuCtxGetCurrent")
POLLS += ("cuCtxPushCurrent", "cuCtxPopCurrent")


def driver_calls(comm, stream, call):
    """The fewest of several repeats. A stream communicator's stream is held meanwhile, or it would
    be busy at some calls and idle at others."""
    counts = []
    for _ in range(6):
        comm.Barrier()
        with held(stream) if stream else contextlib.nullcontext():
            cuda.reset_counters()
            call()
            comm.Barrier()
        eventually(lambda: active_operations().value == 0)
        counters = cuda.counters()
        names = {name.removesuffix("_v2") for name in counters if name.startswith("cu")}
        counts.append({name: counters[name] for name in names - set(POLLS) if counters[name]})
    return min(counts, key=lambda count: sum(count.values()))


@pytest.mark.emulator
@pytest.mark.needs("one node")
@pytest.mark.mpi
@pytest.mark.parametrize("is_on_stream", [False, True])
@pytest.mark.parametrize("framework", ["cupy", "own"])
@pytest.mark.needs("a progress thread")
def test_a_start_asks_the_driver_nothing_about_its_buffers(comm, framework, is_on_stream):
    from mpi4py import MPI

    stream, other = cuda.Stream() if is_on_stream else None, 1 - comm.rank
    own = comm.Dup_on_stream(stream.handle) if is_on_stream else comm.Dup()
    for size in (8, MIB):
        buffers = [Buffer(size, framework="cupy") for _ in range(2)]
        sent, received = (
            gpucomm.empty(size, "u1") if framework == "own" else b.array for b in buffers
        )
        for plain, requests in (
            (
                lambda a=sent, b=received: [own.Irecv(b, other), own.Isend(a, other)],
                [own.Recv_init(received, other), own.Send_init(sent, other)],
            ),
            (
                lambda a=sent, b=received: [own.Iallreduce(a, b)],
                [own.Allreduce_init(sent, received)],
            ),
        ):
            anew = driver_calls(comm, stream, lambda start=plain: MPI.Request.Waitall(start()))
            again = driver_calls(
                comm,
                stream,
                lambda each=requests: (MPI.Prequest.Startall(each), MPI.Request.Waitall(each)),
            )
            assert again.get("cuPointerGetAttributes", 0) <= anew["cuPointerGetAttributes"] - 2, (
                size,
                again,
                anew,
            )
            assert sum(again.values()) < sum(anew.values()), (size, again, anew)
            for request in requests:
                request.Free()
    own.Free()


class Movable:
    """An array that can be pointed at other memory, and can change its stream."""

    def __init__(self, buffer):
        self.buffer, self.stream = buffer, None

    @property
    def __cuda_array_interface__(self):
        return self.buffer.array.__cuda_array_interface__ | {"stream": self.stream}


def both_kinds(comm, array):
    """Each takes rank 0's bytes to rank 1."""
    yield comm.Recv_init(array, 0) if comm.rank else comm.Send_init(array, 1)
    yield comm.Bcast_init(array)


@pytest.mark.mpi
@pytest.mark.parametrize("size", [8, 300 * KIB])
def test_a_start_follows_the_arrays_stream_and_address(comm, size):
    array = Movable(Buffer(size))
    for request in both_kinds(comm, array):
        for byte in range(1, 5):
            stream = cuda.Stream()
            array.stream = stream.handle
            if byte == 3:
                array.buffer = Buffer(size)
            stream.delay(0.01)
            stream.fill(array.buffer.address, 0 if comm.rank else byte, size)
            request.Start()
            request.Wait()
            array.buffer.check(np.full(size, byte, np.uint8))
        request.Free()


@pytest.mark.mpi
@pytest.mark.parametrize("framework", ["torch", "cai", "raw"])
def test_memory_that_is_new_at_the_same_address_is_read_anew(comm, framework):
    buffer = Buffer(MIB)
    tensor = export(framework, address := buffer.address, MIB, "u1")
    for request in both_kinds(comm, tensor):
        for seed in range(3):
            buffer.free()
            buffer = Buffer(MIB, seed=None if comm.rank else seed)
            if not all(comm.allgather(buffer.address == address)):
                pytest.skip("the driver chose another address")
            request.Start()
            request.Wait()
            buffer.check(pattern(MIB, seed))
        request.Free()


@pytest.mark.mpi(ranks=1)
def test_a_start_refuses_a_view_that_has_been_closed(comm):
    with gpucomm.share(gpucomm.empty(8, "u1")) as offered:
        view = offered.handle.open()
        requests = [comm.Send_init(view, 0), comm.Bcast_init(view)]
        view.close()
        for request in requests:
            with pytest.raises(gpucomm.BufferAccessError, match="closed"):
                request.Start()
            request.Free()


@pytest.mark.mpi
@pytest.mark.parametrize("size", [8, 300 * KIB])
def test_a_kept_array_comes_after_the_stream_that_is_current_at_each_start(comm, size):
    buffer = Buffer(size, framework="cupy", stream=cuda.Stream())  # and so of a class of its own
    cupy = sys.modules[type(buffer.array).__module__]
    for request in both_kinds(comm, buffer.array):
        for byte in range(1, 4):
            stream = cuda.Stream()
            cupy.cuda.get_current_stream = lambda _, it=stream: types.SimpleNamespace(ptr=it.handle)
            stream.delay(0.01)
            stream.fill(buffer.address, 0 if comm.rank else byte, size)
            request.Start()
            request.Wait()
            buffer.check(np.full(size, byte, np.uint8))
        request.Free()
