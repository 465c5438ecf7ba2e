"""Windows over host memory, with device origins and results."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import gpucomm
from tests.host_copies.trials import Predefined, Vectors, compare, finish
from tests.support import cuda
from tests.support.environment import has
from tests.support.messages import MIB, Buffer

pytestmark = pytest.mark.mpi(timeout=120)

CALLS = ["Put", "Get", "Accumulate", "Get_accumulate", "Fetch_and_op", "Compare_and_swap"]
WITH_REQUESTS = ["Rput", "Rget", "Raccumulate", "Rget_accumulate"]
PASSIVE = ["Unlock", "Unlock_all", "Flush", "Flush_all", "Flush_local", "Flush_local_all"]


@contextlib.contextmanager
def epoch(window, peer, completion, after):
    """Calls `after` as soon as `completion` has returned."""
    if completion == "Fence":
        window.Fence()
        yield
        window.Fence()
        after()
    elif completion == "Complete":
        group = window.group.Incl([peer])
        window.Post(group)
        window.Start(group)
        yield
        window.Complete()
        after()
        window.Wait()
    else:
        ranks = [] if completion.endswith("_all") else [peer]
        window.Lock(peer) if ranks else window.Lock_all()
        yield
        getattr(window, completion)(*ranks)
        after()
        if not completion.startswith("Unlock"):
            window.Unlock(peer) if ranks else window.Unlock_all()


def operate(trial, window, name, peer, start, items):
    MPI, rng, ints = trial.MPI, trial.own, items * trial.item_size // 4
    target = (start, ints, MPI.INT)
    op = rng.choice([MPI.SUM, MPI.MAX, MPI.BXOR, MPI.REPLACE])
    method = getattr(window, name)
    if name == "Compare_and_swap":
        origin, result = trial.ints(1).spec, trial.ints(1).spec
        equal = np.array([start], "i4")
        compared = equal if trial.on_host else gpucomm.to_device(equal)
        return method(origin, rng.choice([compared, trial.ints(1).spec]), result, peer, start)
    if name == "Fetch_and_op":
        return method(trial.ints(1).spec, trial.ints(1).spec, peer, target_disp=start, op=op)
    if name.lower().endswith("get_accumulate"):
        origin = trial.message(items).spec
        if rng.random() < 0.3:
            op = MPI.NO_OP
        return method(origin, trial.message(items).spec, peer, target, op)
    origin = trial.ints(ints).spec
    if rng.random() < 0.5:
        target = rng.choice([start, (start,), [start, ints]])  # the rest is the origin's
    else:
        origin = trial.message(items).spec
    return method(origin, peer, target, *[op] * name.lower().endswith("accumulate"))


def one_sided(trial, comm):
    MPI, rng, peer = trial.MPI, trial.common, 1 - comm.rank
    completion = ["Fence", "Complete", *PASSIVE][trial.seed % 8]
    names = CALLS + WITH_REQUESTS * (completion in PASSIVE)
    items = rng.choice([1, 2, 50])
    room = items * trial.item_size // 4
    size = 4 * room * len(names)
    window = MPI.Win.Allocate(size + -size % 16, 4, comm=comm)  # else MPICH 4.0 misplaces it
    memory = np.frombuffer(window.tomemory(), "i4")
    window.Lock(comm.rank)
    memory[:] = np.arange(len(memory))
    window.Unlock(comm.rank)
    comm.Barrier()
    requests = []
    with epoch(window, peer, completion, lambda: trial.note_memory(completion)):
        for number, name in enumerate(names):
            request = operate(trial, window, name, peer, number * room, items)
            if request is not None and trial.own.random() < 0.5:
                finish(trial, request)
                trial.note(name, trial.messages[-1].content())
            requests.append(request)
    MPI.Request.Waitall(list(filter(None, requests)))
    comm.Barrier()
    window.Lock(comm.rank)
    trial.note("the window", memory.tolist())
    window.Unlock(comm.rank)
    window.Free()


def test_every_call_under_every_synchronisation_gives_what_it_does_on_the_host(comm):
    maker = Vectors if has("Rget into derived types") else Predefined
    compare(one_sided, comm.rank, range(48), comm, basics=("INT",), maker=maker)


def test_a_target_may_have_the_origins_derived_datatype_or_be_nobody(comm):
    from mpi4py import MPI

    memory, peer = np.zeros(8, "i4"), 1 - comm.rank
    window, pairs = MPI.Win.Create(memory, 4, comm=comm), MPI.INT.Create_vector(2, 1, 2).Commit()
    origin, fetched = (gpucomm.to_device(np.arange(6, dtype="i4") + it) for it in (1, 10))
    window.Fence()
    window.Put([origin, 2, pairs], peer, 1)
    window.Get(origin, MPI.PROC_NULL)
    window.Fence()
    assert memory.tolist() == [0, 1, 0, 3, 4, 0, 6, 0]
    window.Get([fetched, 2, pairs], peer)
    window.Fence()
    assert fetched.to_numpy().tolist() == [0, 11, 0, 3, 14, 0]
    assert origin.to_numpy().tolist() == [1, 2, 3, 4, 5, 6]
    window.Free()


def test_calls_come_after_the_arrays_stream_and_their_copies_are_released(comm):
    from mpi4py import MPI

    window, stream, peer = MPI.Win.Allocate(MIB, comm=comm), cuda.Stream(), 1 - comm.rank
    origin, fetched = Buffer(MIB, stream=stream), Buffer(MIB, stream=stream)
    window.Lock(peer)
    stream.delay(0.05)
    stream.fill(origin.address, 7, MIB)
    window.Put(origin.array, peer)
    window.Flush(peer)
    stream.delay(0.05)
    stream.fill(fetched.address, 9, MIB)
    tracemalloc.start()
    for _ in range(10):
        window.Rget(fetched.array, peer).Wait()
    assert tracemalloc.get_traced_memory()[0] < MIB // 8
    window.Get(fetched.array, peer)
    window.Unlock(peer)
    assert tracemalloc.get_traced_memory()[0] < MIB // 8
    tracemalloc.stop()
    stream.synchronize()
    fetched.check(np.full(MIB, 7, np.uint8))
    window.Free()


def test_a_window_over_one_ranks_device_memory_is_refused_on_every_rank(comm):
    from mpi4py import MPI

    from gpucomm._mpi.table import supports_cuda

    if supports_cuda():
        pytest.skip("this MPI takes device memory")
    with pytest.raises(gpucomm.UnsupportedError, match="rank 1's device memory"):
        MPI.Win.Create(Buffer(64, ("host", "device")[comm.rank]).array, comm=comm)
    MPI.Win.Create(None, comm=comm).Free()
