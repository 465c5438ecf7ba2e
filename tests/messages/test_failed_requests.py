"""Every way to complete a request raises gpucomm's own error, and misused objects say so."""

import collections
import contextlib

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import Buffer, eventually

pytestmark = pytest.mark.mpi


def completions():
    class OwnRequest(gpucomm.Request):
        pass

    kind = gpucomm.Request
    return [
        lambda request: kind.Waitany([request]),
        lambda request: kind.Waitsome([request]),
        lambda request: eventually(lambda: kind.Testall([request])),
        lambda request: eventually(lambda: kind.Testany([request])[1]),
        lambda request: eventually(lambda: kind.Testsome([request])),
        lambda request: kind.Waitall(collections.deque([request])),
        lambda request: OwnRequest(request).Wait(),
    ]


def waits_for_what_has_failed_already(comm, sent, received):
    """With another transfer open, as Open MPI 4.1's own Waitall would then hang."""
    from mpi4py import MPI

    peer = 1 - comm.rank
    later = comm.Irecv(received.array, peer, 1)
    for room in (Buffer(8), Buffer(8, "host")):
        truncated = comm.Irecv(room.array, peer, 0)
        comm.Send(np.zeros(16, "u1"), peer, 0)
        with contextlib.suppress(MPI.Exception):  # some MPIs report the failure here too
            eventually(truncated.Get_status)
        with pytest.raises(MPI.Exception) as caught:
            gpucomm.Request.Waitall([truncated])
        assert caught.value.Get_error_class() == MPI.ERR_IN_STATUS
    comm.Barrier()
    comm.Send(sent.array, peer, 1)
    later.Wait()


@pytest.mark.emulator
def test_each_completion_raises_the_cause(comm):
    sent, received = Buffer(1000, seed=1), Buffer(1000)
    expected = gpucomm.TransferError if comm.rank else gpucomm.DriverError
    for complete in completions():
        if comm.rank == 0:
            cuda.inject_fault("cuMemcpyDtoHAsync", 2)
            request = comm.nosync().Isend(sent.array, 1)
        else:
            request = comm.Irecv(received.array, 0)
        with pytest.raises(expected, match=r"cuMemcpyDtoHAsync.*OUT_OF_MEMORY"):
            complete(request)
        cuda.clear_faults()
    received.check([])
    waits_for_what_has_failed_already(comm, sent, received)
    received.check_seed(1)


def test_misused_objects(comm):
    from mpi4py import MPI

    peer, room = 1 - comm.rank, gpucomm.to_device(np.zeros(4, "i4"))
    persistent = comm.Recv_init(room, peer)
    with pytest.raises(TypeError, match=r"expected an MPI\.Prequest, got Request"):
        gpucomm.Prequest.Startall([persistent, MPI.Request()])
    assert persistent.Test(), "nothing may have been started"
    persistent.Free()

    with pytest.raises(MPI.Exception) as caught:
        gpucomm.Intracomm().Send(room, peer)
    assert caught.value.Get_error_class() == MPI.ERR_COMM
    plain = comm.plain().Split()
    with pytest.raises(gpucomm.GpucommError, match="not wrapped"):
        gpucomm.Intracomm(plain).nosync()

    sending = plain.Isend(own := np.full(4, comm.rank, "i4"), peer)
    message = gpucomm.Message(plain.Mprobe(peer))
    message.Irecv(received := gpucomm.empty(4, "i4")).Wait()
    assert (received.to_numpy() == peer).all()
    sending.Wait()
    plain.Free()

    comm.Sendrecv(own, peer, 0, room, peer, 0)
    assert (room.to_numpy() == peer).all()
