"""A sender's copies of an object's arrays are bounded, and go even if nobody unpickles it."""

import pickle
import time

import pytest

import gpucomm
from tests.objects.arrays import await_snapshots, check, on_device, scratch_in_use
from tests.support.environment import has
from tests.support.messages import KIB, MIB, NO_OVERRUN, eventually

SIZES = (100, 300 * KIB, *[8] * 20)


def completed_by_wait(comm):
    comm.irecv(bytearray(MIB), 0).Wait()


def completed_by_mpi4py(comm):
    from mpi4py import MPI

    MPI.Request.Waitall([comm.irecv(bytearray(MIB), 0)])


def matched_and_completed_by_test(comm):
    eventually(comm.mprobe(0).irecv().Test)


ENDINGS = [completed_by_wait, completed_by_mpi4py, matched_and_completed_by_test]


@pytest.mark.compact
@pytest.mark.mpi
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_receive_that_ends_without_unpickling_lets_the_arrays_go(comm, ending):
    if comm.rank == 0:
        comm.send([on_device(size) for size in SIZES], 1)
        await_snapshots()
        comm.send(on_device(100, seed=1), 1)
    else:
        ending(comm)
        check(comm.recv(source=0), 100, seed=1)
    comm.Barrier()


@pytest.mark.compact
@pytest.mark.mpi(fresh=True, env=NO_OVERRUN)
def test_free_drops_the_arrays_of_every_other_object(comm):
    from mpi4py import MPI

    before, own = gpucomm.stats()["communicators"], comm.Dup()
    if comm.rank == 0:
        for _ in range(2):
            own.send([on_device(size) for size in SIZES], 1)
    else:
        own.Recv(bytearray(MIB), 0)
        if has("safe truncation"):
            with pytest.raises(MPI.Exception):
                own.irecv(bytearray(8), 0).wait()
        else:
            own.Recv(bytearray(MIB), 0)
    own.Free()
    await_snapshots()
    eventually(lambda: gpucomm.stats()["communicators"] == before)
    comm.Barrier()


@pytest.mark.mpi(fresh=True)
def test_a_communicator_that_is_freed_straight_after_such_a_receive_closes(comm):
    before = gpucomm.stats()["communicators"]
    for _ in range(10):
        own = comm.Dup()
        if comm.rank == 0:
            own.send(on_device(16), 1)
        else:
            time.sleep(0.03)  # until the array has arrived too
            completed_by_wait(own)
        own.Free()
    eventually(lambda: gpucomm.stats()["communicators"] == before)


@pytest.mark.mpi
def test_a_pickle_cannot_be_loaded_after_free_though_its_message_lives(comm):
    own, content = comm.Dup(), bytearray(1000)
    if comm.rank == 0:
        own.send(on_device(16), 1)
        own.Free()
        await_snapshots()
        return
    message = own.Mprobe()
    message.Recv(content)
    own.Free()
    with pytest.raises(gpucomm.TransferError, match="has been freed"):
        pickle.loads(content)


@pytest.mark.mpi(fresh=True, env={"GPUCOMM_SCRATCH_LIMIT": "1M"})
def test_a_sender_waits_while_its_copies_are_at_the_limit(comm):
    count, array = 200, on_device(32 * KIB)
    if comm.rank == 0:
        for _ in range(count):
            comm.send(array, 1)
            assert scratch_in_use() <= MIB + 2 * array.size
        comm.send(None, 1, tag=1)
        return
    deadline = time.monotonic() + 0.5
    while time.monotonic() < deadline:
        assert not comm.iprobe(0, tag=1)
    for _ in range(count):
        check(comm.recv(source=0, tag=0), array.size)
    assert comm.recv(source=0, tag=1) is None
