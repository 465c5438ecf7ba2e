"""A send that the driver fails takes its place in MPI's order, and fails the matching receive."""

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import MIB, Buffer, held, pattern, warm_up

pytestmark = [pytest.mark.emulator, pytest.mark.mpi]


def test_every_kind_of_receive_fails_and_the_order_holds(comm):
    from mpi4py import MPI

    warm_up(comm, 1000)
    stream, status = cuda.Stream(), MPI.Status()
    if comm.rank == 0:
        first, last = Buffer(1000, seed=1, stream=stream), Buffer(1000, seed=2)
        with held(stream):
            requests = [comm.Isend(first.array, 1)]
            for _ in range(4):
                cuda.inject_fault("cuMemcpyDtoHAsync", 999, nth=1)
                with pytest.raises(gpucomm.DriverError):
                    comm.Isend(last.array, 1)
            requests.append(comm.Isend(last.array, 1))
        gpucomm.Request.Waitall(requests)
        return
    received, cause = Buffer(1000), "rank 0 could not send the message: cuMemcpyDtoHAsync"
    comm.Recv(received.array, 0)
    with pytest.raises(gpucomm.TransferError, match=cause):
        comm.Irecv(received.array, 0).Wait()
    with pytest.raises(gpucomm.TransferError, match=cause):
        comm.Recv(Buffer(MIB, "host").array, 0)
    with pytest.raises(MPI.Exception) as caught:
        comm.Recv(Buffer(1000, "host").array, 0)
    assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
    message = comm.Mprobe(0, status=status)
    assert status.Get_count() == 1000
    with pytest.raises(gpucomm.TransferError, match=cause):
        message.Recv(received.array)
    received.check_seed(1)
    comm.Recv(received.array, 0)
    received.check_seed(2)


def test_a_send_that_fails_while_its_buffer_is_read(comm):
    buffer = Buffer(2000)
    view = export("cai", buffer.address, 1000, "u1", strides=(2,))
    expected = gpucomm.TransferError if comm.rank else gpucomm.DriverError
    for symbol in ("cuMemAlloc", "cuPointerGetAttributes"):
        if comm.rank == 0:
            cuda.inject_fault(symbol, 999)
        with pytest.raises(expected, match=f"{symbol} failed with CUDA_ERROR_UNKNOWN"):
            (comm.Recv if comm.rank else comm.Send)(view, 1 - comm.rank)


def test_a_call_that_runs_out_of_memory_can_be_repeated(comm):
    small, large = (Buffer(size, seed=None if comm.rank else 1) for size in (1000, MIB))
    spread = Buffer(2000)
    view = export("cai", spread.address, 1000, "u1", strides=(2,))
    data = pattern(MIB, 2)
    if comm.rank == 0:
        array = gpucomm.to_device(data)
        for symbol, call, message in (
            ("cuMemAlloc", comm.send, [array]),
            ("cuMemAlloc", comm.Send, view),
            ("cuMemcpyDtoHAsync", comm.Isend, small.array),
            ("cuMemcpyDtoHAsync", comm.nosync().Send, small.array),
            ("cuStreamIsCapturing", comm.Send, large.array),
        ):
            cuda.inject_fault(symbol, 2)
            with pytest.raises(gpucomm.DriverError, match="OUT_OF_MEMORY"):
                call(message, 1)
            cuda.clear_faults()
        comm.send([array], 1)
    else:
        assert np.array_equal(comm.recv(source=0)[0].to_numpy(), data)
    for buffer in (small, large):
        (comm.Recv if comm.rank else comm.Send)(buffer.array, 1 - comm.rank)
        buffer.check_seed(1)


def test_a_request_that_runs_out_of_memory_fails_its_receive(comm):
    buffer = Buffer(1000)
    if comm.rank == 0:
        cuda.inject_fault("cuMemcpyDtoHAsync", 2)
        request = comm.nosync().Isend(buffer.array, 1)
    else:
        request = comm.Irecv(buffer.array, 0)
    expected = gpucomm.TransferError if comm.rank else gpucomm.DriverError
    with pytest.raises(expected, match="OUT_OF_MEMORY"):
        request.Wait()
