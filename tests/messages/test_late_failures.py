"""A failure that comes after its call has returned is raised by the communicator's next call."""

import pytest

import gpucomm
from gpucomm._cli.launch import run_ranks
from tests.support import cuda
from tests.support.messages import MIB, Buffer, eventually, swap, truncate, unintercepted

pytestmark = pytest.mark.emulator

ILLEGAL_ADDRESS = 700
LATE = "an earlier call on this communicator failed after it had returned"


def fault_after_both_calls_have_returned(comm):
    """The receiver's stream then ends as if all were well."""

    stream, buffer = cuda.Stream(), Buffer(MIB, seed=1)
    view = comm.on_stream(stream.handle)
    for _ in range(2):
        stream.delay(0.02)
        swap(view, buffer, Buffer(MIB))
        stream.synchronize()
    if comm.rank == 0:
        with stream.hold():
            view.Send(buffer.array, 1)
            unintercepted(comm).Barrier()
            cuda.inject_fault("cuStreamQuery", ILLEGAL_ADDRESS, 1)
            with pytest.raises(cuda.CudaError):
                stream.is_idle()
    else:
        view.Recv(buffer.array, 0)
        unintercepted(comm).Barrier()
        stream.synchronize()
    unintercepted(comm).Barrier()


@pytest.mark.mpi
@pytest.mark.parametrize("call", ["Barrier", "Isend", "allgather", "Dup", "Free"])
def test_the_next_call_raises_once(comm, call):
    from mpi4py import MPI

    own = comm.Dup()
    fault_after_both_calls_have_returned(own)
    arguments = {"Isend": (b"", MPI.PROC_NULL), "allgather": (1,)}.get(call, ())
    if comm.rank == 0:  # which, unlike the receiver, has no stale data to be kept from
        eventually(lambda: raises_late_failure(own.Send, b"", MPI.PROC_NULL))
    else:
        with pytest.raises(gpucomm.TransferError, match=f"{LATE}.*rank 0"):
            getattr(own, call)(*arguments)
    if call != "Free":
        assert own.allgather(comm.rank) == [0, 1]


def raises_late_failure(call, *arguments):
    try:
        call(*arguments)
    except gpucomm.TransferError as error:
        return LATE in str(error)
    return False


@pytest.mark.needs("safe truncation")
@pytest.mark.mpi
def test_the_failure_of_a_freed_request_is_raised(comm):
    from mpi4py import MPI

    if comm.rank == 0:
        comm.Isend(Buffer(MIB).array, 1).Free()
        unintercepted(comm).Barrier()
        eventually(lambda: raises_late_failure(comm.Send, b"", MPI.PROC_NULL))
    else:
        unintercepted(comm).Barrier()
        truncate(comm, 0)
    comm.Barrier()


@pytest.mark.needs("one node")
@pytest.mark.mpi(launches_itself=True)
def test_a_failure_that_no_call_raises_fails_the_process(capfd, pytestconfig):
    program = f"""
import sys
sys.path.insert(0, {str(pytestconfig.rootpath)!r})
from gpucomm import MPI
from {__name__} import fault_after_both_calls_have_returned
fault_after_both_calls_have_returned(MPI.COMM_WORLD)
"""
    assert run_ranks(2, ["-c", program], timeout=60) == 1
    assert "the exit status is 1, because a transfer failed" in capfd.readouterr().err
