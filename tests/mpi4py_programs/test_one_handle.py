"""Every object on a wrapped handle behaves the same, and other handles are left to mpi4py."""

import itertools
import mmap
import threading
import time
import weakref

import numpy as np
import pytest

import gpucomm
from tests.mpi4py_programs.checks import KINDS, mpi_error, pass_round
from tests.objects.arrays import check, on_device
from tests.support import cuda
from tests.support.messages import (
    MIB,
    RTS_SIZE,
    SMALL_AND_LARGE,
    Buffer,
    held,
    routes_used,
    swap,
    unintercepted,
    warm_up,
)


def objects_on(comm):
    from mpi4py import MPI
    from mpi4py.util import pkl5

    class Own(MPI.Intracomm):
        pass

    made = [comm, gpucomm.wrap(comm), MPI.Intracomm(comm), MPI.Comm(comm), Own(comm)]
    made += [pkl5.Intracomm(comm), MPI.Comm.fromhandle(comm.handle), MPI.Comm.f2py(comm.py2f())]
    return [*made, comm.plain()]


@pytest.mark.compact
@pytest.mark.mpi
def test_any_two_objects_exchange_device_buffers(comm):
    from mpi4py import MPI

    for pair in itertools.product(objects_on(MPI.COMM_WORLD), repeat=2):
        for size, kind in zip(SMALL_AND_LARGE, KINDS, strict=True):
            received = Buffer(size, kind)
            swap(pair[comm.rank], Buffer(size, seed=comm.rank), received)
            received.check_seed(1 - comm.rank)


@pytest.mark.mpi
def test_ranks_may_hold_different_objects_in_collectives_and_constructors(comm):
    from mpi4py import MPI

    objects = objects_on(MPI.COMM_WORLD)[:-1]
    for turn in range(len(objects)):
        mine, other = (objects[(turn + step + comm.rank) % len(objects)] for step in (0, 3))
        for kind in KINDS:
            buffers = [Buffer(MIB, kind, seed=None if comm.rank else seed) for seed in (1, 2)]
            MPI.Request.Waitall([mine.Ibcast(buffers[0].array), other.Ibcast(buffers[1].array)])
            buffers[0].check_seed(1)
            buffers[1].check_seed(2)
        values = gpucomm.to_device(np.ones(4))
        mine.Allreduce(MPI.IN_PLACE, values)
        assert values.to_numpy().tolist() == [2] * 4
        for made in (mine.Dup(), mine.Split()):
            pass_round(made)
            made.Free()


@pytest.mark.mpi
def test_a_send_through_another_object_keeps_its_place(comm):
    from mpi4py import MPI

    stream = cuda.Stream()
    warm_up(comm, 8)
    first, second = Buffer(8, seed=1, stream=stream), Buffer(8, "host", seed=2)
    if comm.rank == 0:
        thread = threading.Thread(target=MPI.COMM_WORLD.Send, args=(second.array, 1))
        with held(stream):
            request = comm.Isend(first.array, 1)
            thread.start()
            time.sleep(0.1)
        request.Wait()
        return thread.join()
    for seed in (1, 2):
        MPI.COMM_WORLD.Recv((received := Buffer(8, "host")).array, 0)
        received.check_seed(seed)


@pytest.mark.mpi
def test_a_probe_hides_no_message_from_another_object(comm):
    from mpi4py import MPI

    if comm.rank == 0:
        sent = [Buffer(size, "host", seed=seed) for seed, size in enumerate((8, RTS_SIZE, 8))]
        requests = [comm.Isend(it.array, 1, tag) for it, tag in zip(sent, (7, 1, 7), strict=True)]
        return MPI.Request.Waitall(requests)
    comm.Probe(0, 1)
    for size, tag, seed in ((8, 7, 0), (8, 7, 2), (RTS_SIZE, 1, 1)):
        MPI.COMM_WORLD.Recv((received := Buffer(size, "host")).array, 0, tag)
        received.check_seed(seed)


@pytest.mark.mpi
def test_names_and_objects_from_before_the_first_wrap():
    from mpi4py import MPI
    from mpi4py.MPI import COMM_WORLD, Message, Prequest, Request

    def exchange(comm, kind):
        sent, received = Buffer(MIB, kind, seed=1), Buffer(MIB, kind)
        requests = [comm.Recv_init(received.array, peer), comm.Send_init(sent.array, peer)]
        Prequest.Startall(requests)
        Request.Waitall(requests)
        received.check_seed(1)
        for request in requests:
            request.Free()

    peer, copy = 1 - COMM_WORLD.rank, MPI.Intracomm(COMM_WORLD)
    for _ in range(100):  # so that the interpreter specialises the calls
        exchange(copy, "host")
    gpucomm.wrap(COMM_WORLD)
    exchange(copy, "device")
    request = COMM_WORLD.isend([on_device(MIB, 3)], peer)
    check(Message.recv(Message.probe(copy))[0], MIB, 3)
    request.wait()


@pytest.mark.mpi
def test_importing_gpucomm_changes_nothing_in_mpi4py():
    from mpi4py import MPI

    gpucomm.share(gpucomm.to_device(np.ones(4))).revoke()
    gpucomm.stats()
    for owner in (MPI, *(kind for kind in vars(MPI).values() if isinstance(kind, type))):
        for name, member in vars(owner).items():
            function = getattr(member, "__func__", member)
            origins = (type(function).__module__, getattr(function, "__module__", None) or "")
            assert not any(origin.startswith("gpucomm") for origin in origins), (owner, name)


@pytest.mark.mpi(fresh=True)
def test_a_communicator_that_was_never_wrapped_is_mpi4pys(comm):
    from mpi4py import MPI

    comm.Dup().Free()  # whose handle MPI may use again
    unintercepted(comm.Dup()).Free()
    never_wrapped, peer = unintercepted(comm).Split(), 1 - comm.rank
    routes_used()
    for each in (never_wrapped, never_wrapped.Dup(), never_wrapped.Create_cart([2])):
        mine = unintercepted(each) if comm.rank else each
        values = np.ones(4)
        mine.Allreduce(MPI.IN_PLACE, values)
        assert values.tolist() == [2] * 4 and mine.allgather(comm.rank) == [0, 1]
        mine.Dup().Free()
        request = each.Recv_init(np.zeros(MIB), peer)
        assert type(request) is MPI.Prequest and request.handle != MPI.REQUEST_NULL.handle
        request.Free()
        pass_round(each, "host")
        each.Send(gpucomm.empty(8, "u1"), MPI.PROC_NULL)  # its MPI may be CUDA-aware
    assert routes_used() == {} and gpucomm.stats()["communicators"]["open"] == 1


@pytest.mark.mpi(ranks=1)
def test_conversions_give_mpi4pys_types_and_errors(comm):
    from gpucomm import MPI

    def outcomes(world):
        grid, persistent = world.Create_cart([1]), world.Send_init(b"", MPI.PROC_NULL)
        started = world.Isend(b"", 0)
        message = world.Mprobe()
        values = [world.Dup(), grid, MPI.COMM_NULL, persistent, started, message]
        names = "Comm Intracomm Intercomm Cartcomm Graphcomm Request Prequest Grequest Message"
        found = []
        for name, value in itertools.product(names.split(), values):
            kind = getattr(MPI, name)
            conversions = [lambda kind=kind, value=value: kind(value)]
            if isinstance(value, kind):
                ways = [("fromhandle", value.handle), ("f2py", value.py2f())]
                conversions += [lambda w=way, k=kind: getattr(k, w[0])(w[1]) for way in ways]
            for convert in conversions:
                try:
                    found.append((name, type(convert())))
                except (TypeError, MPI.Exception) as error:
                    found.append((name, type(error)))
        message.Recv(bytearray())
        started.Wait()
        persistent.Free()
        return found

    assert outcomes(MPI.COMM_WORLD) == outcomes(comm.plain().Dup())
    for wrong in (MPI.COMM_SELF, MPI.INT):
        with pytest.raises(TypeError):
            gpucomm.Cartcomm(wrong)


@pytest.mark.mpi(ranks=1)
def test_a_request_or_a_message_from_a_bare_handle_works(comm):
    from mpi4py import MPI

    for size, kind in itertools.product(SMALL_AND_LARGE, KINDS):
        received = Buffer(size, kind)
        requests = [comm.Irecv(received.array), comm.Isend(Buffer(size, seed=1).array, 0)]
        MPI.Request.Waitall([MPI.Request.fromhandle(request.handle) for request in requests])
        received.check_seed(1)

    request, received = comm.Isend(Buffer(8, seed=2).array, 0), Buffer(8)
    message = comm.Mprobe()
    MPI.Message.fromhandle(message.handle).Recv(received.array)
    received.check_seed(2)
    request.Wait()
    with mpi_error(MPI.ERR_REQUEST):
        message.Recv(received.array)

    persistent = comm.Recv_init((received := Buffer(8000, "host")).array, 0)
    for seed in range(2):
        persistent.Start()
        comm.Send(Buffer(8000, "host", seed=seed).array, 0)
        MPI.Prequest.f2py(persistent.py2f()).Wait()
        received.check_seed(seed)
    persistent.Free()


@pytest.mark.mpi(ranks=1)
def test_a_request_may_outlive_the_memory_of_its_buffer(comm):
    from mpi4py import MPI

    memory = mmap.mmap(-1, 4096)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    request = comm.Recv_init(MPI.buffer.fromaddress(address, 8), 0)
    request.Start()
    comm.Send(b"12345678", 0)
    request.Wait()
    request.Free()
    assert memory[:8] == b"12345678"
    memory.close()
    del request


@pytest.mark.mpi(ranks=1)
def test_a_subclass_may_define_getattr(comm):
    class Forwarding(gpucomm.Intracomm):
        def __getattr__(self, name):
            raise KeyError(name)

    made = Forwarding(comm).Dup()
    pass_round(made.nosync())
    assert weakref.WeakMethod(made.Send)() == made.Send
    made.free()


@pytest.mark.mpi
def test_a_group_that_is_wrapped_merges_with_one_that_is_not():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    part = world.Split(world.rank)
    if world.rank == 0:
        gpucomm.wrap(part)
    merged = part.Create_intercomm(0, world, 1 - world.rank).Merge()
    assert merged.allreduce(1) == 2
    pass_round(gpucomm.wrap(merged))


@pytest.mark.mpi(fresh=True)
def test_a_freed_intercommunicator_leaves_nothing_to_its_handle(comm):
    from mpi4py import MPI

    between = comm.Split(comm.rank).Create_intercomm(0, comm, 1 - comm.rank)
    between.Dup().Free()
    if comm.rank == 0:
        MPI.COMM_SELF.Dup()  # so that only the other rank may get the freed handle
    duplicate = between.plain().Dup()
    assert not isinstance(duplicate, gpucomm.Comm)
    assert duplicate.Merge().allreduce(1) == 2


@pytest.mark.mpi
def test_a_free_does_not_disturb_the_next_holder_of_its_handle(comm):
    from mpi4py import MPI

    from gpucomm._comm import constructors, handles, split_and_free
    from gpucomm._mpi import originals

    made = []

    def fail(_):
        raise MPI.Exception(MPI.ERR_COMM)

    def free_while_another_thread_duplicates(unwrapped):
        originals.Comm.Free(unwrapped)
        made.append(comm.Dup())

    unwrapped = comm.plain().Dup()
    constructors.leave_unwrapped(unwrapped)
    with mpi_error(MPI.ERR_COMM):
        split_and_free.release(fail, unwrapped)
    assert handles.handle_state(unwrapped) is handles.HostOnly.UNWRAPPED
    seen = []
    key = MPI.Comm.Create_keyval(delete_fn=lambda it, *_: seen.append(handles.handle_state(it)))
    unwrapped.Set_attr(key, 0)
    split_and_free.release(free_while_another_thread_duplicates, unwrapped)
    assert seen == [handles.HostOnly.UNWRAPPED]
    assert handles.handle_state(made[0]) is not None
    pass_round(MPI.Intracomm(made[0]))
    made[0].Free()
