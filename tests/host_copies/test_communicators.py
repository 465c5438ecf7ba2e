"""Intercommunicators, and communicators that are not wrapped."""

import gc
import tracemalloc

import numpy as np
import pytest

import gpucomm
from gpucomm._collectives.api import ROLES
from tests.host_copies.trials import compare, finish
from tests.support import cuda
from tests.support.environment import has
from tests.support.messages import MIB, Buffer, eventually

ON_INTERCOMMS = [name for name in ROLES if "Neighbor" not in name and "can" not in name]


def two_groups(comm):
    """Rank 0 is alone in its group."""
    is_first = comm.rank == 0
    return comm.Split(is_first).Create_intercomm(0, comm, int(is_first))


def has_isendrecv(MPI):
    return MPI.Get_version() >= (4, 0) or MPI.get_vendor()[1][0] >= 5  # Open MPI's says 3.1


def make(trial, comm, name, form, *arguments, status=None, **keywords):
    """In the blocking, nonblocking or persistent form."""
    if form == 0:
        getattr(comm, name)(*arguments, **keywords, **{"status": status} if status else {})
    elif form == 1:
        finish(trial, getattr(comm, f"I{name.lower()}")(*arguments, **keywords), status)
    else:
        request = getattr(comm, f"{name}_init")(*arguments, **keywords)
        for start in (request.Start, lambda: trial.MPI.Prequest.Startall([request])):
            start()
            finish(trial, request, status)
        request.Free()


def messages(trial, inter, is_first):
    MPI, rng, own = trial.MPI, trial.common, trial.own
    items, form, status = rng.choice([0, 1, 5, 500]), rng.randrange(3), MPI.Status()
    spare = own.choice([0, 2])
    if is_first:
        make(trial, inter, own.choice(["Send", "Ssend"]), form, trial.message(items).spec, 0, 5)
    elif form == 2 or own.random() < 0.5:
        make(trial, inter, "Recv", form, trial.message(items + spare).spec, status=status)
    else:
        make(trial, inter.Mprobe(), "Recv", form, trial.message(items + spare).spec, status=status)
    trial.note("Recv", (status.source, status.tag, status.Get_elements(MPI.BYTE)))
    sent, received = trial.message(items).spec, trial.message(items + spare).spec
    inter.Sendrecv(sent, 0, recvbuf=received, status=status)
    trial.note("Sendrecv", status.Get_elements(MPI.BYTE))
    replaced = trial.message(items) if has("structs in Sendrecv_replace") else trial.ints(items)
    inter.Sendrecv_replace(replaced.spec, 0)
    make(trial, inter, "Recv", form, trial.message(items).spec, MPI.PROC_NULL)
    if has_isendrecv(MPI):
        plain = [trial.bytes(items + 1).spec for _ in range(3)]
        finish(trial, inter.Isendrecv(plain[0], 0, 0, plain[1], 0, 0))
        finish(trial, inter.Isendrecv_replace(plain[2], 0, 0, 0, 0))


@pytest.mark.mpi
def test_messages_give_what_they_do_on_the_host(comm):
    compare(messages, comm.rank, range(40), two_groups(comm), comm.rank == 0)


def blocks(trial, words, count, items, is_reduced):
    """A collective's buffer. The blocks of a v or w form lie last first."""
    if is_reduced:
        return trial.ints(items * count).spec
    if "v" not in words and "w" not in words:
        return trial.message(items, count).spec
    memory, _, datatype = trial.typed(items + 1, count).spec
    starts = [(items + 1) * place for place in reversed(range(count))]
    if "v" in words:
        return [memory, [items] * count, starts, datatype]
    return [memory, [items] * count, [it * datatype.extent for it in starts], [datatype] * count]


def collective(trial, comm, names, is_first):
    from gpucomm._mpi.workarounds import is_sound_when_persistent

    MPI, rng, name = trial.MPI, trial.common, names[trial.seed % len(names)]
    has_persistent = MPI.Get_version() >= (4, 0) and has("sound persistent collectives")
    has_persistent &= is_sound_when_persistent(name)
    form = trial.seed // len(names) % (3 if has_persistent else 2)
    if name == "Reduce" and comm.Is_inter() and not has("Ireduce between groups"):
        form = 0
    items, is_inter, keywords = rng.choice([1, 3, 60]), comm.Is_inter(), {}
    is_reduced = "educe" in name or "can" in name
    is_root, is_other = comm.rank == 0, True
    if "root" in " ".join(ROLES[name]):
        keywords["root"] = 0
        if is_inter:
            has_root = is_first == (rng.random() < 0.5)
            is_root, is_other = has_root and comm.rank == 0, not has_root
            keywords["root"] = MPI.ROOT if is_root else MPI.PROC_NULL if has_root else 0
    if name.startswith("Reduce_scatter"):
        total = 6 * items
        buffers = [trial.ints(total).spec, trial.ints(total // comm.size).spec]
        buffers += [[total // comm.size] * comm.size] * (name == "Reduce_scatter")
    else:
        ranks = comm.Get_remote_size() if is_inter else comm.size
        buffers = []
        for words in map(str.split, ROLES[name][: 1 if name == "Bcast" else 2]):
            count = 2 if "neighbours" in words else ranks if "ranks" in words else 1
            has_part = name == "Bcast" or (is_root if "root" in words else is_other)
            # An array without a part is ignored.
            spec = blocks(trial, words, count, items, is_reduced)
            if name.endswith("v") and "v" not in words:  # Open MPI may count in the root's type
                spec = trial.typed(items).spec
            buffers.append(spec if has_part or trial.own.random() < 0.5 else None)
    if is_reduced:
        keywords["op"] = rng.choice([MPI.SUM, MPI.MIN, MPI.BXOR])
    if name == "Exscan" and comm.rank == 0:
        trial.messages[-1].content = bytes  # MPI leaves it undefined
    # In MPICH, a rank with PROC_NULL for its root falls out of step in nonblocking collectives.
    make(trial, (duplicate := comm.Dup()), name, form, *buffers, **keywords)
    duplicate.Free()


@pytest.mark.mpi(ranks=3, timeout=120)
def test_collectives_between_groups_give_what_they_do_on_the_host(comm):
    seeds = range(6 * len(ON_INTERCOMMS))
    compare(collective, comm.rank, seeds, two_groups(comm), ON_INTERCOMMS, comm.rank == 0)


@pytest.mark.mpi(timeout=120)
def test_so_do_those_on_a_communicator_that_is_not_wrapped(comm):
    ring = gpucomm.Cartcomm(comm.plain().Create_cart([2], periods=[True]))
    compare(collective, comm.rank, range(3 * len(ROLES)), ring, list(ROLES), None)


@pytest.mark.mpi
def test_in_place_pair_types_and_a_programs_own_operation(comm):
    from mpi4py import MPI

    def add_ends(source, target, datatype):
        assert datatype.extent == 12
        np.frombuffer(target, "i4").reshape(-1, 3)[:, ::2] += np.frombuffer(source, "i4")[0]

    ends, own_op = MPI.INT.Create_vector(2, 1, 2).Commit(), MPI.Op.Create(add_ends, commute=True)
    pairs = np.zeros(5, np.dtype("f8, i4", align=True))
    pairs["f0"], pairs["f1"] = np.arange(5) * (-1) ** comm.rank + 3 * comm.rank, comm.rank
    for name, values, tail, op in [
        ("Allreduce", np.array([5, 6, 5], "i4"), [1, ends], own_op),
        ("Allreduce", pairs.view("u1"), [MPI.DOUBLE_INT], MPI.MAXLOC),
        ("Reduce_scatter_block", np.arange(6.0), [MPI.DOUBLE], MPI.SUM),
    ]:
        on_device = gpucomm.to_device(values)
        for array in (values, on_device):
            getattr(comm.plain(), name)(MPI.IN_PLACE, [array, *tail], op)
        assert on_device.to_numpy().tolist() == values.tolist(), name


@pytest.mark.mpi
def test_the_other_group_may_be_plain_mpi_and_objects_arrive_on_the_device(comm):
    from gpucomm._mpi import originals

    inter = two_groups(comm)
    calls, kind = (originals.Comm, "host") if comm.rank else (type(inter), "device")
    sent, received, gathered = Buffer(MIB, kind, seed=comm.rank), *(Buffer(MIB, kind) for _ in "12")
    calls.Sendrecv(inter, sent.array, 0, 0, received.array)
    calls.Allgather(inter, sent.array, gathered.array)
    for each in (received, gathered):
        each.check_seed(1 - comm.rank)
    array = gpucomm.to_device(np.arange(6).reshape(2, 3) + comm.rank)
    for got in (inter.sendrecv({"x": array}, 0)["x"], inter.allgather(array)[0]):
        assert isinstance(got, gpucomm.DeviceArray)
        assert (got.to_numpy() == np.arange(6).reshape(2, 3) + 1 - comm.rank).all()


@pytest.mark.mpi
def test_each_start_comes_after_the_stream_and_a_wait_in_c_has_the_data(comm):
    from gpucomm._mpi import originals

    inter, stream = two_groups(comm), cuda.Stream()
    buffer = Buffer(MIB, stream=stream)
    request = (inter.Recv_init if comm.rank else inter.Send_init)(buffer.array, 0)
    for byte in (1, 2):
        stream.delay(0.05)
        stream.fill(buffer.address, 9 if comm.rank else byte, MIB)
        request.Start()
        request.Wait()
        stream.synchronize()
        buffer.check(np.full(MIB, byte, np.uint8))
    request.Free()
    request = inter.Irecv((received := Buffer(MIB)).array, 0)
    inter.Send(Buffer(MIB, seed=3).array, 0)
    originals.Request.Wait(request)
    received.check_seed(3)


@pytest.mark.mpi(fresh=True)
def test_requests_that_are_cancelled_freed_or_too_short(comm):
    from mpi4py import MPI

    inter, status, untouched = two_groups(comm), MPI.Status(), Buffer(MIB, seed=0)
    tracemalloc.start()
    request = inter.Irecv(untouched.array, 0, 1)
    request.Cancel()
    request.Wait(status)
    assert status.Is_cancelled()
    untouched.check_seed(0)
    inter.Isend(Buffer(MIB, seed=1).array, 0).Free()
    gc.collect()
    inter.Recv(untouched.array, 0)
    untouched.check_seed(1)

    def is_released():
        inter.Irecv(Buffer(1).array, MPI.PROC_NULL).Wait()
        return tracemalloc.get_traced_memory()[0] < MIB // 2

    eventually(is_released)
    for receive in (inter.Recv, lambda *it: inter.Irecv(*it).Wait()):
        sending = inter.Isend(Buffer(16, seed=1).array, 0)
        with pytest.raises(MPI.Exception) as caught:
            receive((short := Buffer(8)).array, 0)
        assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
        short.read()
        sending.Wait()


@pytest.mark.mpi
def test_a_plain_view_comes_after_the_views_stream(comm):
    stream, buffer = cuda.Stream(), Buffer(MIB)
    for byte, view in enumerate([comm.on_stream(stream.handle), comm.Dup_on_stream(stream.handle)]):
        stream.delay(0.05)
        stream.fill(buffer.address, 9 if comm.rank else byte, MIB)
        view.plain().Bcast(buffer.array)
        stream.synchronize()
        buffer.check(np.full(MIB, byte, np.uint8))


@pytest.mark.mpi
def test_disconnect_outlasts_persistent_requests_that_are_freed_or_idle(comm):
    for _ in range(5):
        inter, buffer = two_groups(comm), Buffer(1000, seed=None if comm.rank else 1)
        request = (inter.Recv_init if comm.rank else inter.Send_init)(buffer.array, 0)
        request.Start()
        request.Wait() if comm.rank else request.Free()
        inter.Disconnect()
        buffer.check_seed(1)
        # The idle one's handle may have been given out again by now.
        later = [comm.Irecv(bytearray(1), comm.rank) for _ in range(4)]
        del request
        later.append(comm.Irecv(bytearray(1), comm.rank))
        assert len({it.handle for it in later}) == len(later)
        for each in later:
            comm.Send(b"x", comm.rank)
            each.Wait()


@pytest.mark.mpi
def test_nothing_is_copied_back_from_nobody(comm):
    from mpi4py import MPI

    inter, halo = two_groups(comm), Buffer(8)
    if not has_isendrecv(MPI):
        with pytest.raises(NotImplementedError):
            inter.Isendrecv(b"x", 0, 0, halo.array, MPI.PROC_NULL)
        return
    request = inter.Isendrecv(b"x", 0, 0, halo.array, MPI.PROC_NULL)
    halo.write(np.ones(8, np.uint8))
    inter.Recv(bytearray(1))
    request.Wait()
    halo.check(np.ones(8, np.uint8))
