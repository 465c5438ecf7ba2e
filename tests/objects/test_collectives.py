"""The lowercase collectives: mpi4py's results for host objects, and device arrays out of band."""

import contextlib
import itertools
import marshal
import threading

import numpy as np
import pytest

import gpucomm
from tests.objects.arrays import await_snapshots, check, on_device
from tests.objects.test_failures import FailsToLoad
from tests.support import cuda
from tests.support.messages import MIB, SMALL_AND_LARGE, held, unintercepted

ROOTED = ("bcast", "gather", "scatter", "reduce")
REDUCING = ("reduce", "allreduce", "scan", "exscan")
NEIGHBORLY = ("neighbor_allgather", "neighbor_alltoall")
NAMES = (*ROOTED, "allgather", "alltoall", *REDUCING[1:], *NEIGHBORLY)


def pair(left, right):
    """Neither commutes nor associates, so the result shows how the operands met."""
    return [left, right]


def with_neighbors(comm):
    """A ring, twice the rank itself, and two that are missing."""
    return comm.Create_cart([comm.size, 1, 1], [True, True, False])


def run(comm, name, make, root=0, op=pair):
    """`make(seed)` gives one object."""
    count = {"scatter": comm.size, "alltoall": comm.size, "neighbor_alltoall": 6}.get(name)
    seed = 10 * comm.rank
    sent = make(seed) if count is None else [make(seed + i) for i in range(count)]
    options = ({"root": root} if name in ROOTED else {}) | ({"op": op} if name in REDUCING else {})
    return getattr(comm, name)(sent, **options)


def arrays(seed):
    large = on_device(SMALL_AND_LARGE[1], seed)
    return {"seed": seed, "arrays": (on_device(SMALL_AND_LARGE[0], seed), large, large)}


def checked_seeds(result):
    """The result, with the seed in the place of each of those objects."""
    if isinstance(result, list):
        return [checked_seeds(item) for item in result]
    if result is None:
        return None
    small, large, again = result["arrays"]
    assert again is large
    check(small, SMALL_AND_LARGE[0], result["seed"])
    check(large, SMALL_AND_LARGE[1], result["seed"])
    return result["seed"]


def carries_arrays(comm, names=NAMES, root=0):
    from mpi4py import MPI

    for name in names:
        expected = run(MPI.Cartcomm(comm), name, int, root)
        assert checked_seeds(run(comm, name, arrays, root)) == expected, name
    await_snapshots()


def same_as_mpi4py(comm):
    from mpi4py import MPI

    plain = MPI.Cartcomm(comm)
    objects = (lambda _: None, str, lambda n: {"a": [n, 0.1 * n], "b": range(n), "c": "x" * 9**5})
    for name in NAMES:
        for root, make in enumerate(objects):
            expected = run(plain, name, make, root % comm.size)
            assert run(comm, name, make, root % comm.size) == expected, name
        # Some ranks call mpi4py's own.
        assert run((comm, plain)[comm.rank % 2], name, make, root % comm.size) == expected, name
    for op in (MPI.SUM, MPI.MAX, MPI.LAND):
        assert comm.allreduce(0.1 + comm.rank, op) == plain.allreduce(0.1 + comm.rank, op)
    assert comm.allreduce((-comm.rank, comm.rank), MPI.MINLOC) == (1 - comm.size, comm.size - 1)
    assert comm.scatter(None) is None


@pytest.mark.mpi(ranks=5, timeout=200)
def test_every_collective_on_one_to_five_ranks(comm):
    for size in (5, 3, 1):  # and so on the other 2 and 4
        part = with_neighbors(comm.Split(comm.rank < size))
        same_as_mpi4py(part)
        carries_arrays(part, root=part.size - 1)
        part.Free()


@pytest.mark.mpi(ranks=4, timeout=120)
@pytest.mark.needs("a progress thread")
def test_any_one_rank_may_reduce_on_the_plain_communicator(comm):

    def make(seed):
        return [seed, "x" * 9**5]  # too large for an unmatched send to return

    plain = unintercepted(comm)
    for name in REDUCING:
        expected = run(plain, name, make, root=3)
        for rank in range(comm.size):
            assert run(plain if comm.rank == rank else comm, name, make, root=3) == expected, name


@pytest.mark.mpi(ranks=3, env={"MPI4PY_RC_FAST_REDUCE": "0", "MPI4PY_PICKLE_PROTOCOL": "2"})
def test_mpi4pys_settings_are_honoured(comm):
    from mpi4py import MPI

    comm = with_neighbors(comm)
    same_as_mpi4py(comm)
    carries_arrays(comm, REDUCING, root=1)
    assert comm.allreduce(comm.rank, pair) == [[0, 1], 2]

    MPI.pickle.__init__(marshal.dumps, marshal.loads)
    assert comm.allgather(pair.__code__) == [pair.__code__] * 3
    with pytest.raises(ValueError, match="marshal"):
        comm.bcast(threading.Lock())
    MPI.pickle.__init__()


@pytest.mark.mpi
def test_results_are_copies_and_operands_stay_as_they_were(comm):
    def overwrite(left, right):
        left[...] = right[...] = 0
        return left

    array, items = on_device(1000), [comm.rank]
    results = [comm.bcast(array), *comm.allgather(array), comm.scan(array, max_of)]
    assert len({array.address, *(result.address for result in results)}) == 5
    assert not comm.allreduce(array, overwrite).to_numpy().any()
    check(array, 1000)
    assert comm.allreduce(items, lambda left, right: left.__iadd__(right)) == [0, 1]
    assert items == [comm.rank] and comm.bcast(items) is not items


def max_of(left, right):
    return gpucomm.to_device(np.maximum(left.to_numpy(), right.to_numpy()))


@pytest.mark.mpi(ranks=3)
def test_predefined_operations_treat_device_arrays_as_numpy_does(comm):
    from mpi4py import MPI

    values = np.random.default_rng(comm.rank).random((50, 3)).astype(np.float32)
    for op, host in ((MPI.SUM, values), (MPI.PROD, values.T), (MPI.BXOR, values.view(np.int32))):
        result = comm.allreduce(gpucomm.to_device(host), op).to_numpy()
        np.testing.assert_array_equal(result, unintercepted(comm).allreduce(host, op), strict=True)
    with pytest.raises((TypeError, gpucomm.TransferError), match="'>' not supported"):
        comm.allreduce(gpucomm.to_device(values), MPI.MAX)


@pytest.mark.compact
@pytest.mark.mpi
@pytest.mark.emulator
def test_arrays_stay_off_the_host_and_arrive_on_the_current_device(comm):
    cuda.use_device(comm.rank)
    array, comm = on_device(MIB, 3), with_neighbors(comm)
    for name in NAMES:
        run(comm, name, lambda _: array, op=lambda left, _: left)  # a first use is checked
        cuda.reset_counters()
        result = run(comm, name, lambda _: array, op=lambda left, _: left)
        assert cuda.counters()["bytes_d2h"] == cuda.counters()["bytes_h2d"] == 0, name
        for got in result if isinstance(result, list) else [result]:
            if got is not None:
                assert got.device == comm.rank
                check(got, MIB, 3)


@pytest.mark.mpi
def test_a_view_orders_the_arrays_after_its_stream(comm):
    stream, array = cuda.Stream(), gpucomm.empty(MIB, np.uint8)
    for byte, name in enumerate(("allgather", "alltoall", "allgather")):
        with held(stream) as latch:
            stream.fill(array.address, byte, MIB)
            threading.Timer(0.05, latch.release).start()
            result = run(comm.on_stream(stream.handle), name, lambda _: array)
        assert all((got.to_numpy() == byte).all() for got in result)


@pytest.mark.mpi
def test_bad_arguments_and_other_communicators(comm):
    from mpi4py import MPI

    for name in ROOTED:
        with pytest.raises(MPI.Exception) as caught:
            run(comm, name, arrays, root=2)
        assert caught.value.Get_error_class() == MPI.ERR_ROOT
    with pytest.raises((ValueError, gpucomm.TransferError), match="expecting 2 items, got 1"):
        comm.scatter([arrays(0)])
    await_snapshots()

    unwrapped = gpucomm.Cartcomm(with_neighbors(comm.plain()))
    same_as_mpi4py(unwrapped)
    gpucomm.wrap(unwrapped)
    carries_arrays(unwrapped)
    between = comm.Split(comm.rank).Create_intercomm(0, comm, 1 - comm.rank)
    assert between.allgather(comm.rank) == [1 - comm.rank]
    unwrapped.Free()
    with pytest.raises(MPI.Exception):
        unwrapped.bcast(None)


def outcomes(comm, call):
    """What each rank raised; an empty string where it did not."""

    text = ""
    try:
        call()
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
    return unintercepted(comm).allgather(text)


@pytest.mark.mpi(ranks=3, timeout=120)
def test_one_ranks_failure_neither_hangs_nor_leaks(comm):
    comm = with_neighbors(comm)
    for name in NAMES:
        culprit = 0 if name in ("bcast", "scatter") else 1
        for flaw, cause in ((threading.Lock(), "lock"), (FailsToLoad(), "no number")):

            def make(seed, flaw=flaw, culprit=culprit):
                return [arrays(seed), flaw if comm.rank == culprit else None]

            errors = outcomes(comm, lambda name=name, make=make: run(comm, name, make))
            assert any(errors) and all(cause in error for error in errors if error), (name, errors)
            if name in ("bcast", "scatter", "allgather", "alltoall", "allreduce"):
                assert all(errors), (name, errors)
            if cause == "lock":
                assert errors[culprit].startswith("TypeError")
            await_snapshots()
    errors = outcomes(comm, lambda: comm.allreduce(arrays(0), lambda *_: 1 / 0))
    assert errors[0].startswith("ZeroDivisionError")
    assert errors[1].startswith("TransferError: allreduce failed on rank 0: ZeroDivisionError")
    carries_arrays(comm)


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_driver_failure_gives_an_error_or_the_right_result(comm):
    from mpi4py import MPI

    comm, failures = with_neighbors(comm), 0
    carries_arrays(comm)
    symbols = ("cuMemAlloc", "cuMemcpyDtoDAsync", "cuMemcpyAsync", "cuEventRecord", "cuEventQuery")
    symbols += ("cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync", "cuPointerGetAttributes")
    cases = ((1, {0}), (2, {1}), (3, {0}), (1, {0, 1}), (None, {1}))
    for name in ("bcast", "alltoall", "allreduce"):
        expected = run(MPI.Cartcomm(comm), name, int)
        made = {seed: arrays(seed) for seed in (0, 1, 10, 11)}
        for symbol, (nth, culprits) in itertools.product(symbols, cases):
            if comm.rank in culprits:
                cuda.inject_fault(symbol, 999, nth)
            result = None
            with contextlib.suppress(gpucomm.GpucommError):
                result = [run(comm, name, made.get)]
            cuda.clear_faults()
            failures += result is None
            assert result is None or checked_seeds(result[0]) == expected, (name, symbol, nth)
            await_snapshots()
    assert failures > 20
    carries_arrays(comm)
