"""Methods without device support: mpi4py's result on the host, and an error on the device."""

import inspect
import itertools
import tempfile

import numpy as np
import pytest

import gpucomm
from gpucomm._comm import methods
from tests.mpi4py_programs.checks import pass_round
from tests.support import cuda
from tests.support.messages import Buffer, unintercepted

# On two ranks, each the other's only neighbour twice over: items sent, items received, and the
# form of each message.
COLLECTIVES = {
    "Bcast": (4, None, "-"),
    "Gather": (4, 8, "--"),
    "Gatherv": (4, 8, "-v"),
    "Scatter": (8, 4, "--"),
    "Scatterv": (8, 4, "v-"),
    "Allgather": (4, 8, "--"),
    "Allgatherv": (4, 8, "-v"),
    "Alltoall": (8, 8, "--"),
    "Alltoallv": (8, 8, "vv"),
    "Alltoallw": (8, 8, "ww"),
    "Reduce": (4, 4, "--"),
    "Allreduce": (4, 4, "--"),
    "Reduce_scatter": (8, 4, "--"),
    "Reduce_scatter_block": (8, 4, "--"),
    "Scan": (4, 4, "--"),
    "Exscan": (4, 4, "--"),
    "Neighbor_allgather": (4, 8, "--"),
    "Neighbor_allgatherv": (4, 8, "-v"),
    "Neighbor_alltoall": (8, 8, "--"),
    "Neighbor_alltoallv": (8, 8, "vv"),
    "Neighbor_alltoallw": (8, 8, "ww"),
}


def forms(name):
    return name, f"I{name.lower()}", f"{name}_init"


def messages(name, arrays):
    from mpi4py import MPI

    tails = {
        "-": [MPI.INT],
        "v": [[4, 4], [4, 0], MPI.INT],
        "w": [[4, 4], [16, 0], [MPI.INT, MPI.INT]],
    }
    specs = [
        [array, *tails[form]] for array, form in zip(arrays, COLLECTIVES[name][2], strict=True)
    ]
    return [*specs, [4, 4]] if name == "Reduce_scatter" else specs


def host_arrays(name, rank):
    sizes = [size for size in COLLECTIVES[name][:2] if size]
    return [np.arange(size, dtype="i") + 100 * rank + 10 * i for i, size in enumerate(sizes)]


def outcome(comm, name, method):
    arrays = host_arrays(name, comm.rank)
    try:
        request = getattr(comm, method)(*messages(name, arrays))
    except NotImplementedError as error:
        return type(error)
    if method.endswith("_init"):
        gpucomm.Prequest.Startall([request])
    if request is not None:
        gpucomm.Request.Waitall([request])
        request.free()
    return None if (name, comm.rank) == ("Exscan", 0) else [array.tolist() for array in arrays]


def test_this_file_covers_every_host_only_method():
    listed = {n for n, policy in methods.COMMUNICATOR.items() if policy is methods.Policy.HOST_ONLY}
    assert listed == {"Psend_init", "Precv_init", "Iagree"}


@pytest.mark.mpi
def test_collectives_on_a_communicator_that_is_not_wrapped(comm):
    from mpi4py import MPI

    plain = comm.plain().Create_cart([2], periods=[True])
    ours = gpucomm.Cartcomm(plain)
    for name in COLLECTIVES:
        for method in forms(name):
            for position, array in enumerate(host_arrays(name, 0)):
                on_device = gpucomm.to_device(array)
                address = on_device.__cuda_array_interface__["data"][0]
                for device_form in (on_device, MPI.buffer.fromaddress(address, array.nbytes)):
                    arrays = host_arrays(name, 0)
                    arrays[position] = device_form
                    with pytest.raises(gpucomm.UnsupportedError, match=rf"^Cartcomm\.{method} "):
                        getattr(ours, method)(*messages(name, arrays))
            assert outcome(ours, name, method) == outcome(plain, name, method), method

    for call in (
        lambda: ours.Allreduce(MPI.IN_PLACE, recvbuf=on_device),
        lambda: ours.Gather(sendbuf=(on_device, 1, "i"), recvbuf=None, root=1),
        lambda: comm.Iagree(on_device),
    ):
        with pytest.raises(gpucomm.UnsupportedError):
            call()
    pass_round(gpucomm.wrap(ours))


@pytest.mark.mpi
def test_partitioned_sends(comm):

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
        sent, received = Buffer(5000, "host", seed=comm.rank), Buffer(5000, "host")
        request = each.Isend(sent.array, 0)
        message = each.Mprobe(0)
        for receive in (message.Recv, message.Irecv):
            with pytest.raises(gpucomm.UnsupportedError, match=rf"Message\.{receive.__name__} "):
                receive(device)
        message.Recv(received.array)
        request.Wait()
        received.check_seed(peer)
        assert each.sendrecv(comm.rank, 0) == peer
        pass_round(each.Merge())

    calls = {name: (device, 0) for mode in ("", "B", "S", "R") for name in forms(f"{mode}send")}
    calls = {name.capitalize(): arguments for name, arguments in calls.items()}
    calls |= dict.fromkeys([*forms("Recv"), "Sendrecv_replace", "Isendrecv_replace"], (device, 0))
    calls |= dict.fromkeys(["Sendrecv", "Isendrecv", "sendrecv"], (b"", 0, 0, device))
    calls |= dict.fromkeys(["Bcast", "recv", "irecv"], (device,))
    for name, arguments in calls.items():
        with pytest.raises(gpucomm.UnsupportedError, match=rf"^Intercomm\.{name} "):
            getattr(inter, name)(*arguments)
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


def buffer_arguments(method, buffer_for):
    """A call of any method that takes buffers, with 0 for whatever else it needs."""
    wanted = list(inspect.signature(method).parameters.values())
    buffers = [each.name for each in wanted if "buf" in str(each.annotation).lower()]
    others = {each.name: 0 for each in wanted if each.default is each.empty}
    return [others | {name: buffer_for(name == one) for name in buffers} for one in buffers]


@pytest.mark.mpi(ranks=1)
def test_files_windows_datatypes_and_operations_refuse_device_buffers(comm):
    from mpi4py import MPI

    on_device = gpucomm.empty(8, "u1")
    address = MPI.buffer.fromaddress(on_device.address, 8)
    spellings = (on_device, [on_device, MPI.BYTE], address, Buffer(8, framework="cupy").array)
    window = MPI.Win.Allocate(8, comm=comm)
    with tempfile.NamedTemporaryFile() as target:
        file = MPI.File.Open(comm, target.name, MPI.MODE_RDWR)
        owners = {"File": file, "Win": window, "Datatype": MPI.BYTE, "Op": MPI.BOR}
        for (kind, owner), device in itertools.product(owners.items(), spellings):
            for name in methods.OTHER_CLASSES[kind]:
                method = getattr(owner, name)
                calls = buffer_arguments(method, lambda it, on=device: on if it else bytearray(8))
                assert calls, name
                for keywords in calls:
                    with pytest.raises(gpucomm.UnsupportedError, match=rf"^{kind}\.{name} "):
                        method(**keywords)
        with pytest.raises(gpucomm.UnsupportedError, match=r"^File\.Iwrite_at_all "):
            file.Iwrite_at_all(0, on_device)
        file.Iwrite_at_all(0, b"on the host").Wait()
        file.Close()
        assert target.read() == b"on the host"
    window.Fence()
    window.Put(b"12345678", 0)
    window.Fence()
    assert bytes(window.tomemory()) == b"12345678"
    window.Free()


@pytest.mark.emulator
@pytest.mark.mpi(ranks=1)
def test_managed_memory_reaches_mpi_once_its_stream_has_caught_up(comm):
    from mpi4py import MPI

    stream, packed = cuda.Stream(), bytearray(8)
    managed = Buffer(8, "managed", stream=stream)
    stream.delay(0.05)
    stream.fill(managed.address, 7, 8)
    MPI.BYTE.Pack(managed.array, packed, 0, comm)
    assert packed == bytes([7] * 8)
