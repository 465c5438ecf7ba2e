"""A failure after a stream communicator's call has returned is raised wherever it spoils data."""

import contextlib
import time

import pytest

import gpucomm
from gpucomm._cli.launch import run_ranks
from tests.faults.sweep import active_operations
from tests.messages.test_late_failures import ILLEGAL_ADDRESS, LATE, raises_late_failure
from tests.stream_comms.queued import SIZES, Queue
from tests.support import cuda
from tests.support.messages import eventually, unintercepted

pytestmark = [pytest.mark.emulator, pytest.mark.needs("one node")]


def relay(queue, array):
    """From rank 0 to rank 2, which never hears from rank 0 itself."""
    if queue.rank:
        queue.comm.Recv(array, queue.rank - 1)
    if queue.rank < 2:
        queue.comm.Send(array, queue.rank + 1)


def allreduce(queue, array):
    from mpi4py import MPI

    queue.comm.Iallreduce(MPI.IN_PLACE, array).Wait()


def neighbours(queue, array):
    queue.comm.Neighbor_allgather(array, queue.halos)


@pytest.mark.mpi(ranks=3, fresh=True)
@pytest.mark.parametrize("size", SIZES[::2])
@pytest.mark.parametrize("calls", [relay, allreduce, neighbours])
@pytest.mark.needs("a progress thread")
def test_the_call_after_a_synchronisation_raises_once(comm, calls, size):
    from mpi4py import MPI

    from gpucomm._progress.api import ProgressPause

    queue, plain = Queue(comm.Create_cart([3], periods=[True])), unintercepted(comm)
    array, queue.halos = queue.array(size), queue.array(2 * size)
    with queue.stream.hold():
        calls(queue, array)
        plain.Barrier()
        if comm.rank == 0:
            pause = ProgressPause(0.2)  # so that it has told nobody when they come to ask
            cuda.inject_fault("cuStreamQuery", ILLEGAL_ADDRESS, 1)
            with pytest.raises(cuda.CudaError):
                queue.stream.is_idle()
    if comm.rank == 0:
        cuda.raw("cuStreamSynchronize", queue.stream.handle)
        time.sleep(0.3)
        del pause
        eventually(lambda: raises_late_failure(queue.comm.Send, b"", MPI.PROC_NULL))
    else:
        queue.stream.synchronize()
        with pytest.raises(gpucomm.TransferError, match=f"{LATE}.*rank 0.*ILLEGAL_ADDRESS"):
            queue.comm.Send(b"", MPI.PROC_NULL)
    plain.Barrier()
    assert queue.comm.allgather(comm.rank) == [0, 1, 2]


@pytest.mark.mpi(fresh=True)
@pytest.mark.parametrize("size", SIZES[::2])
@pytest.mark.needs("a progress thread")
def test_what_was_sent_before_a_failure_cannot_be_received_after_it(comm, size):
    from mpi4py import MPI

    queue, plain = Queue(comm), unintercepted(comm)
    array = queue.array(size)
    if comm.rank == 0:
        with queue.stream.hold():
            requests = [queue.comm.Isend(array, 1) for _ in range(3)]
            queue.comm.Bcast(array)
            cuda.inject_fault("cuStreamQuery", ILLEGAL_ADDRESS, 1)
            cuda.raw("cuStreamQuery", queue.stream.handle)
    else:
        queue.comm.Bcast(array)
        eventually(lambda: raises_late_failure(queue.comm.Send, b"", MPI.PROC_NULL))
        for _ in range(3):
            with pytest.raises(gpucomm.TransferError, match="rank 0"):
                queue.comm.Recv(array, 0)
    plain.Barrier()
    if comm.rank == 0:
        with contextlib.suppress(gpucomm.GpucommError):
            MPI.Request.Waitall(requests)
        eventually(lambda: active_operations().value == 0)
        assert raises_late_failure(queue.comm.Send, b"", MPI.PROC_NULL)


def leave_work_queued(comm, is_faulty):
    from mpi4py import MPI

    queue = Queue(comm)
    array = queue.array(8)
    queue.stream.delay(0.3)
    (queue.comm.Recv if comm.rank else queue.comm.Send)(array, 1 - comm.rank)
    queue.comm.Allreduce(MPI.IN_PLACE, array)
    if is_faulty and comm.rank == 0:
        cuda.inject_fault("cuStreamQuery", ILLEGAL_ADDRESS, 1)
        cuda.raw("cuStreamQuery", queue.stream.handle)


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize("is_faulty", [False, True])
def test_an_exit_waits_for_queued_work_and_fails_if_that_does(capfd, pytestconfig, is_faulty):
    program = f"""
import sys
sys.path.insert(0, {str(pytestconfig.rootpath)!r})
from gpucomm import MPI
from {__name__} import leave_work_queued
leave_work_queued(MPI.COMM_WORLD, {is_faulty})
"""
    assert run_ranks(2, ["-c", program], timeout=60) == is_faulty
    assert ("the exit status is 1" in capfd.readouterr().err) == is_faulty
