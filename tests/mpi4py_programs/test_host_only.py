"""Methods without device support: mpi4py's result on the host, and an error on the device."""

import pytest

import gpucomm
from gpucomm._comm import methods
from tests.mpi4py_programs.checks import pass_round
from tests.support import cuda
from tests.support.messages import Buffer, unintercepted


def test_this_file_covers_every_host_only_method():
    listed = {n for n, policy in methods.COMMUNICATOR.items() if policy is methods.Policy.HOST_ONLY}
    assert listed == {"Psend_init", "Precv_init", "Iagree"}


@pytest.mark.mpi
def test_partitioned_sends_and_iagree(comm):
    with pytest.raises(gpucomm.UnsupportedError, match=r"Intracomm\.Iagree "):
        comm.Iagree(gpucomm.empty(1, "i"))
    name = ("Psend_init", "Precv_init")[comm.rank]
    with pytest.raises(gpucomm.UnsupportedError, match=rf"Intracomm\.{name} "):
        getattr(comm, name)(Buffer(8000).array, 2, 1 - comm.rank, 0)
    buffer = Buffer(8000, "host", seed=None if comm.rank else 1)
    try:
        request = getattr(comm, name)(buffer.array, 2, 1 - comm.rank, 0)
    except NotImplementedError:
        with pytest.raises(NotImplementedError):
            getattr(unintercepted(comm), name)(buffer.array, 2, 1 - comm.rank, 0)
        return
    request.Start()
    if comm.rank == 0:
        request.Pready_range(0, 1)
    request.Wait()
    request.Free()
    buffer.check_seed(1)


@pytest.mark.mpi
def test_intercommunicators(comm):
    from mpi4py import MPI

    peer, device = 1 - comm.rank, Buffer(8).array
    inter = comm.Split(comm.rank).Create_intercomm(0, comm, peer)
    wrapped = gpucomm.wrap(MPI.COMM_SELF.Create_intercomm(0, MPI.COMM_WORLD, peer))
    for each in (inter, wrapped, inter.Dup(), inter.Split()):
        assert isinstance(each, gpucomm.Intercomm)
        sent, received = Buffer(5000, seed=comm.rank), Buffer(5000)
        request = each.Isend(sent.array, 0)
        each.Mprobe(0).Recv(received.array)
        request.Wait()
        received.check_seed(peer)
        assert each.sendrecv(comm.rank, 0) == peer
        pass_round(each.Merge())

    # A pickle has to be on the host.
    for name, arguments in {"sendrecv": (b"", 0, 0), "recv": (), "irecv": ()}.items():
        with pytest.raises(gpucomm.UnsupportedError, match=rf"^Intercomm\.{name} "):
            getattr(inter, name)(*arguments, device)
    inter.Barrier()
    assert not inter.Iprobe()


@pytest.mark.mpi(ranks=1)
def test_a_method_that_the_table_lacks_is_guarded():
    from mpi4py import MPI

    # As if they were new in this mpi4py. Nothing is intercepted before the first wrap.
    del methods.COMMUNICATOR["Set_attr"], methods.COMMUNICATOR["Create_keyval"]
    del methods.OTHER_CLASSES["Op"]["Reduce_local"], methods.FUNCTIONS["Free_mem"]
    comm, device = gpucomm.wrap(MPI.COMM_WORLD), Buffer(8).array
    for name, call in {
        "Intracomm.Set_attr": lambda: comm.Set_attr(0, attrval=[device, 8, MPI.BYTE]),
        "Comm.Create_keyval": lambda: gpucomm.Comm.Create_keyval(device),
        "Op.Reduce_local": lambda: MPI.SUM.Reduce_local(device, device),
        "Free_mem": lambda: MPI.Free_mem(device),
    }.items():
        with pytest.raises(gpucomm.UnsupportedError, match=name):
            call()
    key = comm.Create_keyval()
    comm.Set_attr(key, b"host")
    assert comm.Get_attr(key) == b"host"


@pytest.mark.emulator
@pytest.mark.mpi
def test_managed_memory_reaches_mpi_once_its_stream_has_caught_up(comm):
    from mpi4py import MPI

    stream = cuda.Stream()
    managed = Buffer(8, "managed", stream=stream)
    stream.delay(0.05)
    stream.fill(managed.address, 7, 8)
    window = MPI.Win.Create_dynamic(comm=comm)
    window.Attach(managed.array)
    assert bytes(MPI.buffer.fromaddress(managed.address, 8)) == bytes([7] * 8)
    window.Detach(managed.array)
    window.Free()
