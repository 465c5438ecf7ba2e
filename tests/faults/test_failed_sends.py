"""A send that the driver fails takes its place in MPI's order, and fails the matching receive."""

import time

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import MIB, Buffer, eventually, held, only, pattern, warm_up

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


def exchange(comm, form, sent, received):
    peer = 1 - comm.rank
    if form.endswith("replace"):
        received.write(sent.read())
        arguments = (received.array, peer, 0, peer)
    else:
        arguments = (sent.array, peer, 0, received.array, peer)
    return lambda: (request := getattr(comm, form)(*arguments)) and request.Wait()


@pytest.mark.parametrize("form", ["Sendrecv", "Isendrecv", "Sendrecv_replace"])
def test_a_failed_exchange_ends_on_both_ranks_and_leaves_no_message(comm, form):
    warm_up(comm, 1000, MIB)
    for view, size, symbol, code in (
        (comm, MIB, "cuPointerGetAttributes", 999),
        (comm, MIB, "cuStreamIsCapturing", 999),
        (comm, 1000, "cuMemcpyDtoHAsync", 999),
        (comm.nosync(), 1000, "cuMemcpyDtoHAsync", 999),
        (comm.nosync(), 1000, "cuMemcpyDtoHAsync", 2),
    ):
        if code == 2 and form.endswith("replace"):
            continue  # it fails while it is set up, and so can be repeated
        received = Buffer(size)
        call = exchange(view, form, Buffer(size, seed=1), received)
        if comm.rank == 0:
            cuda.inject_fault(symbol, code)
        else:
            time.sleep(0.02)
        is_repeat_unsafe = code == 2 and form == "Sendrecv"
        expected = gpucomm.TransferError if comm.rank or is_repeat_unsafe else gpucomm.DriverError
        with pytest.raises(expected, match=symbol):
            call()
        cuda.clear_faults()
        comm.Barrier()
        exchange(view, form, Buffer(size, seed=2 + comm.rank), received)()
        received.check_seed(3 - comm.rank)


def test_a_failed_exchange_with_oneself_lets_its_communicator_close(comm):
    copy, buffer = comm.Dup(), Buffer(MIB)
    cuda.inject_fault("cuStreamIsCapturing", 999, nth=1)
    with pytest.raises(gpucomm.DriverError):
        copy.Sendrecv(buffer.array, comm.rank, recvbuf=Buffer(MIB).array)
    copy.Free()
    eventually(lambda: gpucomm.stats()["communicators"]["closing"] == 0)


def test_a_failed_exchange_of_objects_leaves_no_message(comm):
    peer, array = 1 - comm.rank, gpucomm.to_device(pattern(MIB))
    if comm.rank == 0:
        cuda.inject_fault("cuMemcpyDtoDAsync", 999, nth=1)
    with pytest.raises(gpucomm.TransferError if comm.rank else gpucomm.DriverError):
        comm.sendrecv([array], peer, source=peer)
    assert comm.sendrecv("next", peer, source=peer) == "next"
    eventually(lambda: (pool := gpucomm.stats()["scratch"])["bytes"] == pool["idle_bytes"])


@pytest.mark.parametrize("env", [{"GPUCOMM_ANSWER_TIMEOUT": "0.5"}])
def test_a_failed_exchange_gives_up_on_an_answer_and_takes_no_later_one(comm, env):
    buffer = Buffer(MIB, seed=1)
    if comm.rank == 0:
        cuda.inject_fault("cuStreamIsCapturing", 999, nth=1)
        with pytest.raises(gpucomm.DriverError):
            comm.Sendrecv(buffer.array, 1, recvbuf=Buffer(MIB).array)
        comm.Sendrecv(buffer.array, 1, recvbuf=(answer := Buffer(MIB)).array)
        answer.check_seed(1)
    else:
        with pytest.raises(gpucomm.TransferError):
            comm.Recv(buffer.array, 0)
        comm.Recv(buffer.array, 0)
        comm.Send(buffer.array, 0)


@pytest.mark.parametrize("env", [only("staged")])
@pytest.mark.parametrize("symbol", ["cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync"])
def test_running_out_of_memory_midway_does_not_invite_a_repeat(comm, env, symbol):
    buffer = Buffer(MIB)
    if comm.rank == symbol.endswith("HtoDAsync"):
        cuda.inject_fault(symbol, 2, nth=1)
    with pytest.raises(gpucomm.TransferError, match=f"{symbol} failed with CUDA_ERROR_OUT_OF"):
        (comm.Recv if comm.rank else comm.Send)(buffer.array, 1 - comm.rank)


@pytest.mark.parametrize("env", [{"GPUCOMM_ROUTES": "inline,ipc"}])
def test_a_send_whose_last_route_the_driver_fails(comm, env):
    buffer = Buffer(MIB)
    cuda.inject_fault("cuIpcGetMemHandle", 999)
    with pytest.raises(gpucomm.TransferError, match=r"no route.*cuIpcGetMemHandle"):
        (comm.Recv if comm.rank else comm.Send)(buffer.array, 1 - comm.rank)
    with pytest.raises(gpucomm.TransferError, match=r"no route.*cuIpcGetMemHandle"):
        comm.recv(source=0) if comm.rank else comm.send([gpucomm.empty(MIB, "u1")], 1)
    cuda.clear_faults()
