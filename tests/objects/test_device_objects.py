"""Device arrays inside objects."""

import copyreg
import pickle
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import gpucomm
from tests.objects.arrays import await_snapshots, check, on_device
from tests.support import cuda
from tests.support.messages import (
    EACH_ROUTE,
    INLINE,
    KIB,
    MIB,
    SIZES,
    SMALL_AND_LARGE,
    eventually,
    held,
    pattern,
    route_of,
    routes_used,
    unintercepted,
)

pytestmark = pytest.mark.mpi


@dataclass
class Model:
    name: str
    layers: list


@pytest.mark.parametrize("env", EACH_ROUTE)
def test_arrays_take_the_device_routes(comm, env):
    from mpi4py import MPI

    peer, status = 1 - comm.rank, MPI.Status()
    layers = [{"weights": on_device(size, comm.rank)} for size in SIZES]
    model = comm.sendrecv(Model("mine", layers), peer, source=peer, status=status)
    assert model.name == "mine" and status.count < 1000
    for layer, size in zip(model.layers, SIZES, strict=True):
        check(layer["weights"], size, peer)
    await_snapshots()
    small = sum(size <= INLINE for size in SIZES)
    assert routes_used() == {
        "host": 2,
        "inline": 2 * small,
        route_of(env): 2 * (len(SIZES) - small),
    }


@pytest.mark.compact
def test_every_call(comm):
    from mpi4py import MPI

    sends = (comm.send, comm.bsend, comm.ssend, comm.isend, comm.ibsend, comm.issend)
    receives = (
        comm.recv,
        lambda: comm.irecv().wait(),
        lambda: MPI.Request.waitall([comm.irecv()])[0],
        lambda: comm.mprobe().recv(),
        lambda: MPI.Request.waitany([comm.mprobe().irecv()])[1],
        unintercepted(comm).recv,
    )
    MPI.Attach_buffer(bytearray(MIB))
    for size in SMALL_AND_LARGE:
        for seed, (send, receive) in enumerate(zip(sends, receives, strict=True)):
            if comm.rank == 1:
                check(receive(), size, seed)
            elif request := send(on_device(size, seed), 1):
                request.wait()
        comm.Barrier()
        check(comm.sendrecv([on_device(size)], comm.rank, source=comm.rank)[0], size)
        comm.Barrier()

        # Sends are waited first, and the receiver spends that time in plain MPI.
        receiving = comm.irecv(source=1 - comm.rank)
        comm.isend(on_device(size), 1 - comm.rank).wait()
        unintercepted(comm).Barrier()
        check(receiving.wait(), size)
    MPI.Detach_buffer()


@pytest.mark.compact
def test_objects_of_many_arrays_can_be_received_in_any_order(comm):
    """A network may hold only 64 unexpected messages from a sender."""
    peer, sizes = 1 - comm.rank, [*range(1, 100), 70 * KIB]
    sent = [[on_device(size, seed=tag) for size in sizes] for tag in range(3)]
    requests = [comm.isend(arrays, peer, tag) for tag, arrays in enumerate(sent)]
    comm.Barrier()
    for tag in (2, 0, 1):
        for array, size in zip(comm.recv(source=peer, tag=tag), sizes, strict=True):
            check(array, size, seed=tag)
    gpucomm.Request.Waitall(requests)


def test_types_shapes_and_orders(comm):
    host = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)
    whole = gpucomm.to_device(host)
    keys = [np.s_[1:, ::2], np.s_[::-1, 2, 1::3], np.s_[1, 2, 3], np.s_[:, :0], np.s_[2, None]]
    record = np.array([(1, 2.5), (3, 4.5)], np.dtype([("a", "u1"), ("b", "f8")], align=True))
    others = [record, np.array([1 + 2j]), np.array([True, False]), np.arange(3).astype("M8[s]")]
    fortran = gpucomm.DeviceArray._wrap(whole.address, (6, 20), (4, 24), "f4", 0, False, whole)
    sent = {
        "views": [whole[key] for key in keys],
        "others": [gpucomm.to_device(array) for array in others],
        "fortran": fortran,
        "bfloat16": gpucomm.empty(3, "bfloat16"),
        "twice": (whole, [whole]),
        "many": [on_device(10, seed) for seed in range(150)],
    }
    sent["itself"] = sent
    got = comm.sendrecv(sent, 1 - comm.rank)
    expected = [host[key] for key in keys] + others + [host.reshape(20, 6).T]
    for array, values in zip(
        got["views"] + got["others"] + [got["fortran"]], expected, strict=True
    ):
        np.testing.assert_array_equal(array.to_numpy(), values, strict=True)
    assert got["views"][0].strides == (72, 24, 4)
    assert got["fortran"].strides == (4, 24)
    assert "bfloat16" in repr(got["bfloat16"])
    assert got["twice"][0] is got["twice"][1][0] and got["itself"] is got
    for seed, array in enumerate(got["many"]):
        check(array, 10, seed)


@pytest.mark.emulator
@pytest.mark.mpi(env={"GPUCOMM_EMULATOR_DEVICES": "4"})
def test_arrays_arrive_on_the_current_device(comm):
    cuda.use_device(2 if comm.rank == 0 else 1)
    if comm.rank == 0:
        comm.send([on_device(size, device=3) for size in (0, *SMALL_AND_LARGE)], 1)
        await_snapshots()
    else:
        for array, size in zip(comm.recv(), (0, *SMALL_AND_LARGE), strict=True):
            check(array, size)
            assert array.device == 1 and (not size or gpucomm.pointer_info(array).device == 1)
    active = [device for device in range(4) if cuda.primary_is_active(device)]
    assert active == ([2, 3] if comm.rank == 0 else [1])


def test_what_is_sent_is_the_array_at_the_call(comm):
    legacy, side = cuda.legacy_stream(), cuda.Stream()
    for size in SMALL_AND_LARGE:
        array = on_device(size)
        for sender, stream in ((comm, legacy), (comm.on_stream(side.handle), side)):
            comm.sendrecv(array, 1 - comm.rank)  # first use may wait for the whole device
            await_snapshots()
            if comm.rank == 0:
                with held(stream):
                    stream.fill(array.address, 1, size)
                    request = sender.isend({"x": array}, 1)
                    stream.fill(array.address, 2, size)
                    comm.Barrier()
                request.wait()
                stream.synchronize()
            else:
                comm.Barrier()
                assert (comm.recv()["x"].to_numpy() == 1).all()


@pytest.mark.needs("eager sends")
def test_a_large_send_waits_for_its_receive_and_a_small_one_does_not(comm):
    small, large = SMALL_AND_LARGE
    if comm.rank == 0:
        comm.send(on_device(small), 1)
        request = comm.isend(on_device(large), 1)
        assert not request.Test()
    comm.Barrier()
    if comm.rank == 0:
        request.wait()
    else:
        check(comm.recv(), small)
        check(comm.recv(), large)


@pytest.mark.mpi(fresh=True)
def test_a_freed_communicator_still_delivers(comm):
    from mpi4py import MPI

    peer = 1 - comm.rank
    for size in SMALL_AND_LARGE:
        copy = comm.Dup()
        receiving = copy.irecv(source=peer, tag=0)
        sends = [copy.isend(on_device(size, tag), peer, tag) for tag in range(2)]
        message = copy.mprobe(peer, 1)
        copy.Free()
        del copy
        comm.Barrier()
        check(message.recv(), size, 1)
        check(MPI.Request.wait(receiving), size, 0)
        MPI.Request.waitall(sends)
        del message
        eventually(lambda: gpucomm.stats()["communicators"] == {"open": 1, "closing": 0})


@pytest.mark.mpi(fresh=True)
def test_a_serialiser_of_the_programs_own(comm):
    from mpi4py import MPI

    seen = []

    def dumps(obj, protocol):
        seen.append(protocol)
        return zlib.compress(pickle.dumps(obj, protocol))

    table = dict(copyreg.dispatch_table)
    MPI.pickle.__init__(dumps, lambda data: pickle.loads(zlib.decompress(data)), 3)
    array = on_device(MIB)
    first, second = comm.sendrecv((array, array), 1 - comm.rank)
    check(first, MIB)
    assert first is second and set(seen) == {3}
    assert copyreg.dispatch_table == table
    check(MPI.pickle.loads(MPI.pickle.dumps(array)), MIB)


@pytest.mark.needs("a progress thread")
def test_threads(comm):
    peer, start = 1 - comm.rank, threading.Barrier(4)

    def converse(tag):
        start.wait()
        for turn in range(6):
            size, seed = SMALL_AND_LARGE[turn % 2], 10 * tag + turn
            receiving = comm.irecv(source=peer, tag=tag)
            comm.send([on_device(size, seed), on_device(8, seed)], peer, tag)
            first, second = receiving.wait()
            check(first, size, seed)
            check(second, 8, seed)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(4)))


@pytest.mark.mpi(ranks=3)
def test_pylops_mpi_ghost_cells(comm):
    """Slices of a local block go to both neighbours by keyword, and the ends have none."""
    from mpi4py import MPI

    def block(rank):
        return pattern(400 * 300, rank).reshape(400, 300)

    line = comm.Create_cart([comm.size], periods=[False])
    before, after = line.Shift(0, 1)
    local = gpucomm.to_device(block(line.rank))
    front = line.recv(source=before, tag=1)
    line.send(local[:, -250:], dest=after, tag=1)
    back = line.recv(source=after, tag=0)
    line.send(local[:2], dest=before, tag=0)
    for ghost, rank, key in ((front, before, np.s_[:, -250:]), (back, after, np.s_[:2])):
        if rank == MPI.PROC_NULL:
            assert ghost is None
        else:
            np.testing.assert_array_equal(ghost.to_numpy(), block(rank)[key])


@pytest.mark.mpi(fresh=True)
def test_the_sender_may_exit_before_the_receiver_unpickles(comm):
    if comm.rank == 0:
        comm.send([on_device(size) for size in SMALL_AND_LARGE], 1)
        return
    receiving = comm.irecv()
    time.sleep(1)
    for array, size in zip(receiving.wait(), SMALL_AND_LARGE, strict=True):
        check(array, size)
