"""Bad input and driver faults give an error that names the cause, and lose nothing."""

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import MIB, SMALL_AND_LARGE, Buffer, only, swap, warm_up


def check_still_usable(comm):
    comm.Barrier()
    assert not comm.Iprobe(), "a failed call sent something"
    comm.Barrier()
    for size in SMALL_AND_LARGE:
        received = Buffer(size)
        swap(comm, Buffer(size, seed=comm.rank), received)
        received.check_seed(1 - comm.rank)


@pytest.mark.mpi
def test_bad_buffers_raise_before_anything_is_sent(comm):
    from mpi4py import MPI

    peer, good = 1 - comm.rank, Buffer(MIB)
    column = MPI.BYTE.Create_vector(4, 1, 2 * MIB).Commit()
    either_end = [
        (object(), TypeError, "object"),
        ([good.array, MIB + 1, MPI.BYTE], ValueError, "count"),
        ([export("cai", good.address, (2, 2), "u1", strides=(8, 2)), (1, 1)], BufferError, "view"),
        ([good.array, 1, column], ValueError, "past the buffer's allocation"),
    ]
    read_only = [
        (export("jax", good.address, MIB, np.uint8), BufferError, "read-only|immutable"),
        (export("cai", good.address, 8, np.uint8, readonly=True), BufferError, "read-only"),
        (b"bytes", BufferError, "read-only"),
    ]
    for bad, error, text in either_end + read_only:
        calls = [
            lambda bad: comm.Recv(bad, peer),
            lambda bad: comm.Irecv(bad, peer),
            lambda bad: comm.Sendrecv(good.array, peer, 0, bad, peer),
        ]
        if "read-only" not in text:
            calls += [
                lambda bad: comm.Send(bad, peer),
                lambda bad: comm.Isend(bad, peer),
                lambda bad: comm.Sendrecv(bad, peer, 0, good.array, peer),
            ]
        for call in calls:
            with pytest.raises(error, match=text) as caught:
                call(bad)
            assert isinstance(caught.value, gpucomm.GpucommError)
    check_still_usable(comm)


@pytest.mark.mpi
def test_bad_ranks_tags_and_statuses(comm):
    from mpi4py import MPI

    peer = 1 - comm.rank
    for kind in ("device", "host"):
        for size in SMALL_AND_LARGE:
            a, b = Buffer(size, kind).array, Buffer(size, kind).array
            for call, arguments, error_class in (
                (comm.Send, (a, 2), MPI.ERR_RANK),
                (comm.Isend, (a, peer, -5), MPI.ERR_TAG),
                (comm.Recv, (a, 2), MPI.ERR_RANK),
                (comm.Irecv, (a, peer, -5), MPI.ERR_TAG),
                (comm.Sendrecv, (a, peer, 0, b, 7), MPI.ERR_RANK),
                (comm.Isendrecv, (a, peer, 0, b, 7), MPI.ERR_RANK),
            ):
                with pytest.raises(MPI.Exception) as caught:
                    call(*arguments)
                assert caught.value.Get_error_class() == error_class
            with pytest.raises(TypeError, match="Status"):
                comm.Recv(a, peer, 0, "status")
    check_still_usable(comm)


@pytest.mark.emulator
@pytest.mark.mpi
@pytest.mark.parametrize("env", [only("staged"), only("bounce")])
def test_a_copy_that_fails_midway_fails_both_ends(comm, env):
    from mpi4py import MPI

    from gpucomm._mpi import originals

    is_staged = "staged" in env["GPUCOMM_ROUTES"]
    warm_up(comm, 9 * MIB)
    buffer = Buffer(9 * MIB)
    for culprit in (0, 1):
        call = ("cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync")[culprit]
        call = call if is_staged else "cuMemcpyDtoDAsync"
        start = comm.Isend if comm.rank == 0 else comm.Irecv
        for nth, wait in enumerate((MPI.Request.Waitall, originals.Request.Waitall), start=2):
            if comm.rank == culprit:
                cuda.inject_fault(call, 999, nth=nth)
            expected = gpucomm.DriverError if comm.rank == culprit else gpucomm.TransferError
            expected, text = (expected, call) if nth == 2 else (MPI.Exception, None)
            with pytest.raises(expected, match=text):
                wait([start(buffer.array, 1 - comm.rank)])
            cuda.clear_faults()
    assert gpucomm.stats()["pinned"]["bytes_in_use"] == 0
    check_still_usable(comm)


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_driver_fault_at_the_start_fails_the_receive_too(comm):
    warm_up(comm, *SMALL_AND_LARGE)
    for size in SMALL_AND_LARGE:
        buffer = Buffer(size)
        cuda.inject_fault("cuStreamIsCapturing", 999, nth=1)
        with pytest.raises(gpucomm.DriverError) as caught:
            comm.Isend(buffer.array, 1 - comm.rank)
        error = caught.value
        assert (error.call, error.code, error.name) == (
            "cuStreamIsCapturing",
            999,
            "CUDA_ERROR_UNKNOWN",
        )
        with pytest.raises(gpucomm.TransferError, match=r"could not send.*cuStreamIsCapturing"):
            comm.Recv(buffer.array, 1 - comm.rank)
    check_still_usable(comm)


@pytest.mark.emulator
@pytest.mark.mpi(env={"GPUCOMM_ROUTES": "inline,staged"})
def test_memory_that_cannot_be_pinned_is_no_error(comm):
    cuda.inject_fault("cuMemHostRegister", 2)
    check_still_usable(comm)
    assert any("cuMemHostRegister" in reason for reason in gpucomm.stats()["fallbacks"])
    assert gpucomm.stats()["pinned"]["bytes"] == 0


@pytest.mark.emulator
@pytest.mark.mpi(env={"GPUCOMM_ANSWER_TIMEOUT": "0.5"})
def test_a_failed_send_does_not_leave_its_sendrecv_waiting(comm):
    view, peer = comm.nosync(), 1 - comm.rank
    warm_up(comm, 1000)
    for kind in ("device", "host"):
        arguments = (Buffer(1000).array, peer, 0, Buffer(1000, kind).array, peer, 1)
        cuda.inject_fault("cuMemcpyDtoHAsync", 999)
        with pytest.raises(gpucomm.DriverError, match="cuMemcpyDtoHAsync"):
            view.Sendrecv(*arguments)
        with pytest.raises(gpucomm.DriverError, match="cuMemcpyDtoHAsync"):
            view.Isendrecv(*arguments).Wait()
        cuda.clear_faults()
        for _ in range(2):
            with pytest.raises(gpucomm.TransferError, match="cuMemcpyDtoHAsync"):
                comm.Recv(Buffer(1000).array, peer, 0)
    check_still_usable(comm)
