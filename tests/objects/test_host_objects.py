"""Objects without device arrays behave as in mpi4py."""

import json
import pickle
import threading

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.environment import has
from tests.support.messages import KIB, RTS_SIZE, Buffer, held, unintercepted, warm_up

pytestmark = pytest.mark.mpi

SHARED = [1, 2]
OBJECTS = (None, 7, "text", b"x" * 200 * KIB, {"a": SHARED, "b": (SHARED, range(3))}, {1.5, 2j})


def pickled_in(size):
    """An object whose pickle is that long."""
    overhead = len(pickle.dumps(b"x" * 1000, pickle.HIGHEST_PROTOCOL)) - 1000
    return b"x" * (size - overhead)


def wire_bytes(comm):
    from mpi4py import MPI

    status = MPI.Status()
    comm.Probe(0, status=status)
    content = bytearray(status.count)
    comm.Recv(content, 0)
    return bytes(content)


@pytest.mark.parametrize("env", [{}, {"GPUCOMM_DRIVER": "none"}], ids=["driver", "no_driver"])
def test_every_call(comm, env):
    from mpi4py import MPI

    peer, status = 1 - comm.rank, MPI.Status()
    sends = (
        comm.send,
        comm.bsend,
        comm.ssend,
        lambda *arguments: comm.isend(*arguments).wait(),
        lambda *arguments: comm.ibsend(*arguments).wait(),
        lambda *arguments: comm.issend(*arguments).wait(),
    )

    def poll(probe):
        while not (found := probe()):
            pass
        return found

    def with_buf(buf):
        with pytest.warns(UserWarning, match="deprecated"):
            return comm.recv(buf, 0, status=status)

    receives = (
        lambda: comm.recv(status=status),
        lambda: with_buf(bytearray(300 * KIB)),
        lambda: with_buf(300 * KIB),
        lambda: comm.probe(0) and comm.recv(source=0, status=status),
        lambda: poll(comm.iprobe) and comm.irecv(300 * KIB).wait(status),
        lambda: MPI.Request.wait(comm.irecv(np.empty(300 * KIB, np.uint8), 0), status),
        lambda: comm.mprobe().recv(status),
        lambda: comm.Mprobe().recv(status),
        lambda: poll(comm.improbe).irecv().wait(status),
        lambda: MPI.Request.wait(gpucomm.Message.probe(comm).irecv(), status),
        lambda: poll(lambda: gpucomm.Message.iprobe(comm)).recv(status),
    )
    MPI.Attach_buffer(bytearray(8 << 20))
    for row, obj in enumerate((*OBJECTS, pickled_in(RTS_SIZE))):
        for tag, receive in enumerate(receives):
            if comm.rank == 0:
                assert sends[(row + tag) % len(sends)](obj, 1, tag) is None
            else:
                assert receive() == obj
                assert (status.source, status.tag) == (0, tag)
                assert status.count == len(MPI.pickle.dumps(obj))
        assert comm.sendrecv((comm.rank, obj), peer, 3, source=peer, status=status) == (peer, obj)
        assert (status.source, status.tag) == (peer, 3)
    MPI.Detach_buffer()

    requests = [comm.irecv(source=peer, tag=tag) for tag in range(4)]
    assert all(isinstance(request, gpucomm.Request) for request in requests)
    assert requests[0].test() == (False, None)
    comm.Barrier()
    for tag in range(4):
        comm.send({"tag": tag}, peer, tag)
    index, first = MPI.Request.waitany(requests)
    assert first == {"tag": index}
    rest = [None if tag == index else {"tag": tag} for tag in range(4)]
    assert MPI.Request.waitall(requests) == rest

    unpicklable = threading.Lock()
    comm.send(unpicklable, MPI.PROC_NULL)
    assert comm.isend(unpicklable, MPI.PROC_NULL).wait() is None
    assert comm.recv(source=MPI.PROC_NULL, status=status) is None
    assert (status.source, status.count) == (MPI.PROC_NULL, 0)
    assert comm.irecv(source=MPI.PROC_NULL).wait() is None
    assert comm.sendrecv(unpicklable, MPI.PROC_NULL, source=MPI.PROC_NULL) is None
    assert comm.mprobe(MPI.PROC_NULL) == MPI.MESSAGE_NO_PROC
    assert comm.mprobe(MPI.PROC_NULL).recv() is None
    assert comm.mprobe(MPI.PROC_NULL).irecv().wait() is None

    request = comm.irecv(source=peer, tag=99)
    request.cancel()
    if gpucomm.cuda.available() or has("no count after a cancel"):
        assert request.wait(status) is None
    else:
        request.Wait(status)
    assert status.Is_cancelled()


@pytest.mark.mpi(fresh=True)
def test_the_wire_is_that_of_mpi4py(comm):
    from mpi4py import MPI

    def from_json(data):
        return json.loads(data.tobytes())

    plain, array = unintercepted(comm), np.arange(100_000)
    for protocol in (None, 0, 2, 4):
        MPI.pickle.PROTOCOL = protocol
        for obj in (*OBJECTS, [array, array.T, list(range(50_000))]):
            if comm.rank == 0:
                comm.send(obj, 1)
            else:
                assert wire_bytes(plain) == MPI.pickle.dumps(obj)
    MPI.pickle.__init__(lambda obj: json.dumps(obj).encode(), from_json)
    if comm.rank == 0:
        comm.send({"a": (1, 2)}, 1)
        assert comm.recv() == comm.irecv().wait() == ["b"]
    else:
        assert wire_bytes(plain) == b'{"a": [1, 2]}'
        plain.send(("b",), 0)
        plain.send(("b",), 0)


def test_objects_keep_their_place_among_device_messages(comm):
    from mpi4py import MPI

    stream = cuda.Stream()
    small, large = Buffer(1000, seed=1, stream=stream), Buffer(300 * KIB, seed=2, stream=stream)
    warm_up(comm, small.size, large.size)
    if comm.rank == 0:
        with held(stream):
            requests = [comm.Isend(small.array, 1), comm.isend("after small", 1)]
            requests += [comm.Isend(large.array, 1, 1), comm.isend("after large", 1)]
        MPI.Request.Waitall(requests)
        return
    small, large = Buffer(small.size), Buffer(large.size)
    comm.probe(0, 1)  # takes the first three out of MPI's queue
    comm.Recv(small.array, 0)
    assert comm.recv(source=0) == "after small"
    comm.mprobe(0).Recv(large.array)
    assert comm.irecv(source=0).wait() == "after large"
    small.check_seed(1)
    large.check_seed(2)


@pytest.mark.mpi(env={"MPI4PY_RC_IRECV_BUFSZ": "100"})
def test_mistakes(comm):
    from mpi4py import MPI

    peer = 1 - comm.rank
    comm.send(b"x" * 50, peer)
    assert comm.irecv(source=peer).wait() == b"x" * 50
    receiving = comm.irecv(source=peer)
    comm.send(b"x" * 150, peer)
    with pytest.raises(MPI.Exception) as caught:
        receiving.wait()
    assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE

    with pytest.raises(gpucomm.UnsupportedError, match="into device memory"):
        comm.irecv(gpucomm.empty(100, np.uint8))
    with pytest.raises(BufferError, match="read-only"):
        comm.irecv(b"constant")
    with pytest.raises(MPI.Exception):
        comm.sendrecv("never sent", peer, source=5)
    with pytest.raises(TypeError):
        comm.sendrecv("never sent", peer, status="status")
    assert comm.sendrecv("first", peer) == "first"

    freed = comm.Dup()
    freed.Free()
    for call in (lambda: freed.send(1, 0), freed.recv, freed.irecv, freed.iprobe):
        with pytest.raises(MPI.Exception):
            call()
