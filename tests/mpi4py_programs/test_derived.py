"""Communicators that are made from a wrapped one, and their end."""

import ctypes

import numpy as np
import pytest

import gpucomm
from tests.mpi4py_programs.checks import KINDS, mpi_error, pass_round
from tests.support import cuda
from tests.support.environment import has
from tests.support.messages import (
    MIB,
    SMALL_AND_LARGE,
    Buffer,
    eventually,
    held,
    unintercepted,
    warm_up,
)


def held_communicators():
    return sum(gpucomm.stats()["communicators"].values())


def size_according_to_c(comm):
    from mpi4py import MPI

    size = ctypes.c_int()
    assert (
        ctypes.CDLL(MPI.__file__).MPI_Comm_size(ctypes.c_void_p(comm.handle), ctypes.byref(size))
        == 0
    )
    return size.value


def once_made(comm, request):
    from mpi4py import MPI

    MPI.Request.Waitall([request])
    return comm


def constructors(world):
    """Each takes the parent, plain or wrapped, of three ranks."""
    from mpi4py import MPI

    rank, group = world.rank, world.Get_group()
    last_two, after, before = group.Excl([0]), (rank + 1) % 3, (rank - 1) % 3

    def from_temporary(parent, make):
        made = make(parent)
        parent.Free()
        return made

    def merge(comm):
        side = comm.Split(rank == 0)
        inter = from_temporary(side, lambda side: side.Create_intercomm(0, comm, int(rank == 0)))
        return from_temporary(once_made(*inter.Idup()), lambda copy: copy.Merge(rank == 0))

    table = {
        "Dup": lambda comm: comm.Dup(),
        "Dup with info": lambda comm: comm.Dup(info=MPI.Info.Create()),
        "Dup_with_info": lambda comm: comm.Dup_with_info(MPI.Info.Create()),
        "Clone": lambda comm: comm.Clone(),
        "Idup": lambda comm: once_made(*comm.Idup()),
        "Split": lambda comm: comm.Split(rank % 2, key=-rank),
        "Split, null": lambda comm: comm.Split(MPI.UNDEFINED if rank == 1 else 0),
        "Split_type": lambda comm: comm.Split_type(MPI.COMM_TYPE_SHARED, key=-rank),
        "Split_type, null": lambda comm: comm.Split_type(MPI.UNDEFINED),
        "Create": lambda comm: comm.Create(last_two),
        "Create_group": lambda comm: comm.Create_group(last_two if rank else MPI.GROUP_EMPTY, 5),
        "Create_cart": lambda comm: comm.Create_cart([3, 1], periods=[True, False]),
        "Create_cart, null": lambda comm: comm.Create_cart(dims=[2]),
        "Sub": lambda comm: from_temporary(comm.Create_cart([1, 3]), lambda c: c.Sub([0, 1])),
        "Dup of a Cartcomm": lambda comm: from_temporary(comm.Create_cart([3]), lambda c: c.Dup()),
        "Create_graph": lambda comm: comm.Create_graph([1, 2], [1, 0]),
        "Create_dist_graph": lambda comm: comm.Create_dist_graph([rank], [1], [after]),
        "adjacent": lambda comm: comm.Create_dist_graph_adjacent([before], [after]),
        "Merge": merge,
        "Idup_with_info": lambda comm: once_made(*comm.Idup_with_info(MPI.Info.Create())),
        "Create_from_group": lambda comm: type(comm).Create_from_group(group),
    }
    return table.items()


@pytest.mark.mpi(ranks=3, fresh=True)
def test_every_constructor_gives_a_wrapped_communicator(comm):
    from mpi4py import MPI

    never_wrapped = comm.plain().Dup()
    never_wrapped.Get_group().Free()  # or MPICH 4's own Create_group crashes
    for name, make in constructors(comm):
        try:
            expected = make(never_wrapped)
        except (NotImplementedError, MPI.Exception) as error:
            assert "not supported" in str(error) or isinstance(error, NotImplementedError)
            with pytest.raises(type(error)):
                make(comm)
            continue
        made = make(MPI.COMM_WORLD)
        assert type(made) is type(expected), name
        from_view = make(comm.nosync())
        for each in (made, from_view):
            assert not each or isinstance(each, getattr(gpucomm, type(expected).__name__)), name
        assert bool(made) == bool(expected) == (made != MPI.COMM_NULL), name
        if made:
            assert made.Compare(expected) == MPI.CONGRUENT, name
            assert size_according_to_c(made) == expected.size, name
            pass_round(made)
            pass_round(from_view)
        from_view.free()
        made.free()
        expected.free()
        assert not made
    eventually(lambda: held_communicators() == 1)


@pytest.mark.mpi
def test_duplicates_keep_their_traffic_apart(comm):
    # Idup must not wait for the other rank, which here waits for a message first.
    if comm.rank == 1:
        comm.recv(source=0)
    late, request = comm.Idup()
    if comm.rank == 0:
        comm.send(None, 1)
    request.Wait()
    comms, peer = [comm, late, comm.Dup(), comm.Split()], 1 - comm.rank
    sends = [each.Isend(Buffer(MIB, seed=seed).array, peer) for seed, each in enumerate(comms)]
    for seed, each in reversed(list(enumerate(comms))):
        received = Buffer(MIB)
        each.Recv(received.array)
        received.check_seed(seed)
    gpucomm.Request.Waitall(sends)


@pytest.mark.mpi(fresh=True)
def test_attribute_callbacks_fire_as_in_mpi4py(comm):
    from mpi4py import MPI

    events = []
    key = MPI.Comm.Create_keyval(
        lambda _comm, _key, value: events.append("copy") or value + 1,
        lambda _comm, _key, value: events.append(f"delete {value}"),
    )
    parent = comm.plain().Dup()
    parent.Set_attr(key, 1)
    parent = gpucomm.wrap(parent)
    made = [parent.Dup(), once_made(*parent.Idup()), parent.Split(), parent.Create_cart([2])]
    assert [each.Get_attr(key) for each in made] == [2, 2, None, None]
    for each in (*made, parent):
        each.Free()
    eventually(lambda: held_communicators() == 1)
    assert events == ["copy", "copy", "delete 2", "delete 2", "delete 1"]


@pytest.mark.mpi(fresh=True)
def test_views_share_one_state_and_one_end(comm):
    from mpi4py import MPI

    stream, peer = cuda.Stream(), 1 - comm.rank
    for freer in range(6):
        plain = comm.plain().Dup()
        first = gpucomm.wrap(plain)
        # Local, now that it is wrapped.
        second = gpucomm.wrap(plain) if comm.rank == 0 else gpucomm.wrap(first)
        views = [first, second, first.nosync(), second.on_stream(stream.handle)]
        views += [gpucomm.Intracomm(plain), gpucomm.Comm(MPI.Comm.fromhandle(plain.handle))]
        assert gpucomm.stats()["communicators"]["open"] == 2

        received, request = Buffer(MIB), second.Isend(Buffer(MIB, seed=1).array, peer)
        first.Probe()
        views[-1].Recv(received.array)
        request.Wait()
        received.check_seed(1)
        pass_round(views[-2])

        views[freer].Free()
        assert not any([plain, *views])
        for view in views:
            for call in (view.Dup, view.Free, view.Barrier, view.Iprobe):
                with mpi_error(MPI.ERR_COMM):
                    call()
            with mpi_error(MPI.ERR_COMM):
                view.Send(received.array, peer)
            view.free()
    eventually(lambda: held_communicators() == 1)


@pytest.mark.mpi(fresh=True)
def test_a_communicator_that_c_code_has_freed(comm):
    from mpi4py import MPI

    for misuse in (
        lambda view: view.Send(Buffer(8).array, 0),
        lambda view: view.Dup(),
        lambda view: view.Split(),
        lambda view: view.Free(),
        gpucomm.wrap,
    ):
        plain = MPI.COMM_WORLD.Dup()
        view = gpucomm.wrap(plain)
        pass_round(view)
        unintercepted(plain).Free()
        eventually(lambda: held_communicators() == 1)
        successor = comm.Dup()  # which may get the same handle
        with mpi_error(MPI.ERR_COMM):
            misuse(view)
        view.free()
        pass_round(successor)
        successor.Free()


@pytest.mark.mpi(fresh=True)
def test_pending_transfers_survive_free(comm):
    from mpi4py import MPI

    stream, peer = cuda.Stream(), 1 - comm.rank
    warm_up(comm, *SMALL_AND_LARGE)
    frees = [MPI.Comm.Free, lambda made: unintercepted(made).Free()]
    for free in frees if has("synchronous sends to a freed communicator") else frees[:1]:
        for kind in KINDS:
            made = comm.Dup()
            sent = [Buffer(size, stream=stream) for size in SMALL_AND_LARGE]
            received = [Buffer(size, kind, stream=stream) for size in SMALL_AND_LARGE]
            if comm.rank == 0:
                stream.delay(0.02)
                for buffer in sent:
                    stream.fill(buffer.address, 3, buffer.size)
                comm.Barrier()  # the receiver has freed it by now
                requests = [made.Isend(buffer.array, peer) for buffer in sent]
                free(made)
            else:
                with held(stream):
                    requests = [made.Irecv(buffer.array, peer) for buffer in received]
                    free(made)
                    comm.Barrier()
            MPI.Request.Waitall(requests)
            for buffer in received if comm.rank == 1 else []:
                buffer.check(np.full(buffer.size, 3, np.uint8))
    eventually(lambda: held_communicators() == 1)


@pytest.mark.mpi(timeout=150, fresh=True)
def test_ten_thousand_duplicates_hold_few(comm):
    most = 0
    for turn in range(10_000):
        made = comm.Dup()
        if turn % 1000 == 0:
            pass_round(made)
        made.Free()
        most = max(most, held_communicators())
    assert most <= 100
    eventually(lambda: held_communicators() == 1)
