"""Objects that cannot be delivered: a clear error, no hang, and a communicator that still works."""

import os
import pickle
import sys
import threading

import pytest

import gpucomm
from tests.objects.arrays import await_snapshots, check, on_device, scratch_in_use
from tests.support import cuda
from tests.support.messages import SMALL_AND_LARGE, routes_used, unintercepted

pytestmark = pytest.mark.mpi


def both_sizes():
    return [on_device(size) for size in SMALL_AND_LARGE]


def still_works(comm):
    for array, size in zip(
        comm.sendrecv(both_sizes(), 1 - comm.rank), SMALL_AND_LARGE, strict=True
    ):
        check(array, size)


class FailsToLoad:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.mpi(fresh=True)
def test_a_send_that_fails_sends_nothing(comm):
    from mpi4py import MPI

    arrays, peer, stream = both_sizes(), 1 - comm.rank, cuda.Stream()
    with pytest.raises(TypeError, match="lock"):
        comm.send([arrays, threading.Lock()], peer)
    for dest, tag in ((2, 0), (peer, -5)):
        with pytest.raises(MPI.Exception):
            comm.isend(arrays, dest, tag)
    with stream.capturing(), pytest.raises(gpucomm.UnsupportedError, match="capture"):
        comm.on_stream(stream.handle).send(arrays, peer)
    closed = on_device(8)
    closed.close()
    with pytest.raises(gpucomm.BufferAccessError, match="closed"):
        comm.send([arrays, closed], peer)
    comm.Barrier()
    assert not comm.iprobe() and not routes_used() and not scratch_in_use()
    comm.Barrier()
    still_works(comm)


@pytest.mark.mpi(fresh=True)
def test_a_receive_that_fails_releases_the_snapshots(comm):
    from gpucomm._objects.array_kinds import KINDS

    peer = 1 - comm.rank
    with pytest.raises(ValueError, match="no number"):
        comm.sendrecv([FailsToLoad(), both_sizes()], peer)
    await_snapshots()

    # The outline of a DeviceArray also serves for a CuPy array, so the sender needs no CuPy.
    sys.modules["cupy"] = None
    KINDS["gpucomm"].name = "CuPy"
    with pytest.raises(gpucomm.TransferError, match=r"CuPy array .* cupy cannot be imported"):
        comm.sendrecv(both_sizes(), peer)
    KINDS["gpucomm"].name = "gpucomm"
    await_snapshots()
    still_works(comm)


@pytest.mark.emulator
def test_a_receiver_with_no_gpu(comm):
    if comm.rank == 0:
        comm.send(both_sizes(), 1)
        await_snapshots()
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with pytest.raises(gpucomm.TransferError, match="no driver or no device"):
            comm.recv()
    assert comm.sendrecv([comm.rank], 1 - comm.rank) == [1 - comm.rank]


def test_the_message_can_be_unpickled_once_and_only_by_its_receiver(comm):
    peer, content = 1 - comm.rank, bytearray(1000)
    sending = comm.isend(both_sizes(), peer)
    comm.Recv(content, peer)
    sending.wait()
    still_works(comm)
    with pytest.raises(gpucomm.TransferError, match=f"sent to rank {peer}"):
        pickle.loads(comm.sendrecv(content, peer))
    check(pickle.loads(content)[1], SMALL_AND_LARGE[1])
    with pytest.raises(gpucomm.TransferError, match="unpickled before"):
        pickle.loads(content)


@pytest.mark.needs("safe truncation")
@pytest.mark.mpi(fresh=True)
def test_arrays_that_are_never_fetched_harm_nothing(comm):
    from mpi4py import MPI

    peer, copy, content = 1 - comm.rank, comm.Dup(), bytearray(1000)
    receiving = copy.irecv(16, peer)
    copy.send(both_sizes(), peer)
    with pytest.raises(MPI.Exception) as caught:
        receiving.wait()
    assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
    still_works(copy)

    sending = copy.isend(on_device(8), peer)
    copy.Recv(content, peer)
    sending.wait()
    copy.Free()
    del receiving, caught
    with pytest.raises(gpucomm.TransferError, match="has been freed"):
        pickle.loads(content)
    for later in [unintercepted(comm).Dup() for _ in range(4)]:
        assert not later.Iprobe()
    still_works(comm.Dup())
