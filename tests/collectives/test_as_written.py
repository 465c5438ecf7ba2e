"""Calls as people write them, which are right or else refused with the cause."""

import subprocess

import numpy as np
import pytest

import gpucomm
from gpucomm._cli.launch import run_ranks
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import KIB, MIB, Buffer, pattern, unintercepted

pytestmark = pytest.mark.mpi


def on_device(host, select=lambda array: array):
    """The device view that `select(host)` is, and the array behind it."""
    whole, view = gpucomm.to_device(host), select(host)
    address = whole.address + view.ctypes.data - host.ctypes.data
    made = export("cai", address, view.shape, view.dtype, strides=view.strides)
    made.whole = whole
    return made, whole


def test_one_calls_buffers_in_different_orders_are_refused(comm):
    field, peer = np.arange(48.0).reshape(6, 8), 1 - comm.rank
    for fortran_view in (field.T[1:-1], on_device(field, lambda x: x.T[1:-1])[0]):
        for make in (np.empty, gpucomm.empty):
            for call in (
                lambda v, make: comm.Allreduce(v, make((6, 6), "f8")),
                lambda v, make: comm.Iallreduce(make((6, 6), "f8"), v),
                lambda v, make: comm.Allgather(v, make((2, 6, 6), "f8")),
                lambda v, make: comm.Allgatherv(v, [make((12, 6), "f8"), [36, 36]]),
                lambda v, make: comm.Alltoall_init(v, make((6, 6), "f8")),
                lambda v, make: comm.Sendrecv(v, peer, 0, make((6, 6), "f8"), peer),
            ):
                with pytest.raises(gpucomm.BufferAccessError, match=r"Fortran order.*use a copy"):
                    call(fortran_view, make)
    # Rows of an array in Fortran order are not its blocks.
    with pytest.raises(gpucomm.BufferAccessError, match="Fortran order"):
        comm.Allgather(np.ones(6), field.T[:2])

    # As in mpi4py, contiguous arrays travel in memory order; and a flat buffer has no order.
    result, flat = np.empty((8, 6)), np.empty(36)
    comm.Allreduce(field.T, result)
    comm.Allreduce(field.T[1:-1], flat)
    assert result.tobytes() == (2 * field).tobytes()
    assert np.array_equal(flat, 2 * field[:, 1:-1].ravel())


def test_channels_last_meets_contiguous(comm):
    values = np.arange(8 * 4 * 3 * 5, dtype="f4").reshape(8, 4, 3, 5)
    memory = np.ascontiguousarray(values.transpose(0, 2, 3, 1))
    view = on_device(memory, lambda x: x.transpose(0, 3, 1, 2))[0]
    result = gpucomm.empty(values.shape, "f4")
    comm.Allreduce(view if comm.rank else gpucomm.to_device(values), result)
    assert np.array_equal(result.to_numpy(), 2 * values)


@pytest.mark.emulator
def test_in_place_as_nccl_has_it_takes_no_snapshot(comm):
    gathered = gpucomm.to_device(np.full((2, MIB), comm.rank, "u1"))
    comm.Allgather(gathered[comm.rank], gathered)
    assert np.array_equal(gathered.to_numpy(), np.arange(2).repeat(MIB).reshape(2, MIB))
    assert gpucomm.stats()["scratch"]["bytes"] == 0


def test_one_array_in_a_neighbor_exchange_and_to_oneself(comm):
    ring, size = comm.Create_cart([2], periods=[True]), 300 * KIB
    values = [pattern(2 * size, rank).reshape(2, size) for rank in range(2)]
    for array in (gpucomm.to_device(values[comm.rank]), values[comm.rank].copy()):
        ring.Neighbor_alltoall(array, array)
        result = array if isinstance(array, np.ndarray) else array.to_numpy()
        assert np.array_equal(result, values[1 - comm.rank][::-1])
    array = gpucomm.to_device(pattern(size))
    comm.Sendrecv(array[:-100], comm.rank, 0, array[100:], comm.rank)
    assert np.array_equal(array.to_numpy()[100:], pattern(size)[:-100])
    ring.Free()


@pytest.mark.mpi(fresh=True)
def test_one_host_array_twice_is_in_place_where_mpi4py_takes_it_so(comm):
    from gpucomm._mpi import workarounds

    workarounds.ALIAS_IS_IN_PLACE = True
    for count in (4, 1 << 16):
        array = np.ones(count)
        comm.Allreduce(array, array)
        assert (array == 2).all()


def test_a_count_of_records_needs_a_datatype(comm):
    from mpi4py import MPI

    particles, peer = np.ones(80, [("position", "f8", 3), ("cell", "i8")]), 1 - comm.rank
    sent, received = gpucomm.to_device(particles), gpucomm.to_device(np.zeros_like(particles))
    for array in (sent, particles):
        for call in (
            lambda array: comm.Send([array, 40], peer),
            lambda array: comm.Recv([array, (None, 40)], peer),
            lambda array: comm.Bcast([array, 40]),
            lambda array: comm.Allgatherv(MPI.IN_PLACE, [array, [40, 40]]),
        ):
            with pytest.raises(gpucomm.BufferTypeError, match="no MPI datatype matches"):
                call(array)
    comm.Sendrecv(sent[:40], peer, 0, [received, 40 * particles.itemsize, MPI.BYTE], peer)
    assert received.to_numpy()["cell"].tolist() == [1] * 40 + [0] * 40


@pytest.mark.mpi(ranks=3, env={"GPUCOMM_SEGMENT_SIZE": "64K"})
def test_a_users_operation_sees_as_much_as_on_the_host(comm):
    from mpi4py import MPI

    seen, count = set(), 3 << 15

    def add(left, right, _datatype):
        seen.add(len(left))
        np.frombuffer(right)[:] += np.frombuffer(left)

    def most_seen(name, make):
        seen.clear()
        result = make(np.zeros(count))
        request = getattr(comm, name)(make(np.ones(count)), result, operation)
        if name.endswith("_init"):
            request.Start()
        assert request is None or request.Wait()
        assert make is np.asarray or comm.rank or result.to_numpy()[-1] == 1 + 2 * ("duce" in name)
        return comm.allreduce(max(seen, default=0), MPI.MAX)

    for commute in (True, False):
        operation = MPI.Op.Create(add, commute)
        for name in ("Allreduce", "Iallreduce", "Allreduce_init", "Reduce", "Scan", "Scan_init"):
            on_host = most_seen(name.removesuffix("_init"), np.asarray)
            assert most_seen(name, gpucomm.to_device) >= on_host, name
            assert on_host > 64 * KIB or name == "Reduce"  # which Intel MPI cuts up itself


def test_an_operation_that_the_type_lacks_names_the_cure(comm):
    from mpi4py import MPI

    for count in (4, MIB):
        for dtype, op, text in (
            ("?", MPI.MAX, "MPI.MAX is not defined for MPI_C_BOOL: use MPI.LOR"),
            ("c8", MPI.MIN, "MPI.MIN is not defined for .*COMPLEX: convert"),
            ("f2", MPI.BOR, "MPI.BOR is not defined for 16-bit floats: convert"),
        ):
            with pytest.raises(MPI.Exception, match=text) as caught:
                comm.Allreduce(MPI.IN_PLACE, gpucomm.empty(count, dtype), op)
            assert caught.value.Get_error_class() == MPI.ERR_OP
    assert comm.allreduce(1) == 2


def test_counts_may_be_tensors(comm):
    torch = pytest.importorskip("torch")
    counts, places = torch.tensor([1, 3]), torch.tensor([3, 0], dtype=torch.int32)
    mine, result = (
        gpucomm.to_device(np.full(1 + 2 * comm.rank, comm.rank + 1)),
        gpucomm.empty(4, int),
    )
    comm.Allgatherv(mine, [result, counts, places, "l"])
    assert result.to_numpy().tolist() == [2, 2, 2, 1]
    request = comm.Allgatherv_init(mine, [result, counts])
    comm.Reduce_scatter(gpucomm.to_device(np.arange(4)), mine, counts)
    counts[:] = 0
    request.Start()
    request.Wait()
    assert result.to_numpy().tolist() == [0, 2, 4, 6]


@pytest.mark.compact
@pytest.mark.mpi(ranks=3)
def test_a_broadcast_whose_counts_differ_ends(comm):
    for name in ("Bcast", "Ibcast", "Scatter"):
        for at_root, elsewhere in ((800, 2 * MIB), (800, 1600), (2 * MIB, 800), (MIB, 2 * MIB)):
            size = elsewhere if comm.rank == 2 else at_root
            buffers = [Buffer(3 * size).array] * (name == "Scatter") + [Buffer(size).array]
            try:
                request = getattr(comm, name)(*buffers)
                assert request is None or request.Wait()
                assert comm.rank != 2
            except gpucomm.TransferError as error:
                assert all(f" {number}" in str(error) for number in (at_root, elsewhere))
            assert comm.allreduce(1) == 3
            buffer = Buffer(800, seed=None if comm.rank else 1)
            comm.Bcast(buffer.array)
            buffer.check_seed(1)


@pytest.mark.needs("an end to a broadcast whose counts differ")
@pytest.mark.mpi(fresh=True)  # counts that differ can leave MPI unable to make a window
def test_a_broadcast_into_a_larger_host_buffer_is_mpis_own(comm):
    from mpi4py import MPI

    def outcome(on):
        array = np.zeros(1 << 18) if comm.rank else np.ones(100)
        try:
            on.Bcast(array)
        except MPI.Exception as error:
            return error.Get_error_class()
        return array.sum()

    assert outcome(comm) == outcome(unintercepted(comm))
    assert comm.allreduce(1) == 2


def test_a_large_host_view_is_not_left_unwritten_by_a_small_broadcast(comm):
    for count in (1000, 100_000):
        if comm.rank == 0:
            comm.Bcast(np.ones(10))
            continue
        with pytest.raises(gpucomm.TransferError, match=f"80 bytes and another {8 * count}"):
            comm.Bcast(np.zeros(2 * count)[::2])


def test_blocks_of_two_sizes_in_one_call_are_refused(comm):
    with pytest.raises(
        gpucomm.BufferValueError, match="sent block is 8, but a received one's is 16"
    ):
        comm.Allgather(gpucomm.empty(1, "f8"), gpucomm.empty(4, "f8"))


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.needs("a progress thread")
def test_counts_on_both_sides_of_the_limit_end_the_job(capfd):
    program = """
from gpucomm import MPI, empty
comm = MPI.COMM_WORLD
count = 100 if comm.rank else 100_000
comm.Gather(empty(count, "u1"), empty(2 * count, "u1"))
"""
    try:
        status = run_ranks(2, ["-c", program], timeout=60)
    except subprocess.TimeoutExpired:
        status = 0
    assert status != 0
    assert "rank 1 passed 100 bytes and rank 0 passed 100000" in capfd.readouterr().err


@pytest.mark.emulator
@pytest.mark.mpi(ranks=1, env={"GPUCOMM_ROUTES": "inline,ipc"})
def test_a_copy_between_a_ranks_own_gpus_is_never_unchecked(comm):
    cuda.corrupt_peer_copies()
    sent, received = gpucomm.to_device(pattern(MIB), device=0), gpucomm.empty(MIB, "u1", device=1)
    with pytest.raises(gpucomm.TransferError, match="no route"):
        comm.Allgather(sent, received)


def start_three_times(comm):
    """In another order on each rank, with new data each time."""
    sent, ranks = np.zeros((comm.size, 5000)), np.arange(comm.size)
    gathered, everywhere, scattered = np.zeros_like(sent), np.zeros_like(sent), np.zeros(5000)
    requests = [
        comm.Gather_init(sent[0], gathered),
        comm.Allgather_init(sent[0], everywhere),
        comm.Scatter_init(sent, scattered),
    ]
    for turn in range(1, 4):
        sent[:] = 100 * turn + 10 * ranks[:, None] + comm.rank
        gpucomm.Prequest.Startall(requests[:: -1 if comm.rank % 2 else 1])
        gpucomm.Request.Waitall(requests)
        assert (everywhere == 100 * turn + ranks[:, None]).all()
        assert comm.rank or (gathered == everywhere).all()
        assert (scattered == 100 * turn + 10 * comm.rank).all()
    for request in requests:
        request.Free()


@pytest.mark.compact
@pytest.mark.mpi(ranks=3, fresh=True)
@pytest.mark.parametrize("env", [{}, {"GPUCOMM_DRIVER": "none"}], ids=["driver", "no driver"])
def test_persistent_collectives_on_the_host_are_right_whether_or_not_mpi_is_trusted(comm, env):
    from gpucomm._mpi import workarounds

    open_before = gpucomm.stats()["communicators"]["open"]
    start_three_times(comm)
    workarounds._VENDOR = "Cray MPICH"
    assert not workarounds.is_sound_when_persistent("Bcast")
    start_three_times(comm)
    assert gpucomm.stats()["communicators"]["open"] == open_before


@pytest.mark.compact
@pytest.mark.parametrize("env", [{}, {"GPUCOMM_DRIVER": "none"}], ids=["driver", "no driver"])
def test_other_calls_while_an_idup_is_open(comm, env):
    import time

    from mpi4py import MPI

    for step in range(40):
        first, request = comm.Idup()
        time.sleep(0.003 * (comm.rank == step % 2))
        barrier = comm.Ibarrier()
        second, other_request = comm.Idup()
        copies = [gpucomm.Intracomm(second)] * (step % 4 == 0)
        third = comm.Split() if step % 3 == 0 else None
        MPI.Request.Waitall([request, barrier, other_request])
        for made in (first, *copies, second):
            assert made.allreduce(1) == 2
        for made in filter(None, (first, second, third)):
            made.Free()


@pytest.mark.mpi(env={"GPUCOMM_DRIVER": "none"})
@pytest.mark.needs("a progress thread")
def test_a_barrier_does_not_overtake_the_calls_that_an_idup_has_held_back(comm):
    import time

    for step in range(100):
        duplicate, making = comm.Idup()
        sums = np.arange(200).reshape(-1, 1)
        requests = [comm.Iallreduce(row.copy(), row) for row in sums]
        while not making.Test():
            time.sleep(0.002 + step * 2e-5)
        gpucomm.Request.Waitall([*requests, comm.Ibarrier()])
        assert sums.ravel().tolist() == list(range(0, 400, 2))
        duplicate.Free()


@pytest.mark.needs("a poll hook")
@pytest.mark.mpi(env={"GPUCOMM_DRIVER": "none", "MPI4PY_RC_THREAD_LEVEL": "funneled"})
def test_two_open_idups_need_no_progress_thread(comm):
    import time

    for step in range(20):
        time.sleep(0.002 * (step % 2 == comm.rank))  # so that the peer's first message is here
        (first, one), (second, other) = comm.Idup(), comm.Idup()
        copy, requests = gpucomm.Intracomm(second), [one, other]
        assert {gpucomm.Request.Waitany(requests) for _ in requests} == {0, 1}
        assert first.allreduce(1) == copy.allreduce(1) == 2


@pytest.mark.mpi(fresh=True)
@pytest.mark.parametrize("is_flawed", [False, True])
@pytest.mark.needs("a progress thread")
def test_the_program_may_call_mpi_while_the_progress_thread_runs_its_operation(comm, is_flawed):
    import threading
    import time

    from mpi4py import MPI

    from gpucomm._mpi import workarounds

    workarounds.MAY_LOCK_AROUND_OPERATIONS |= is_flawed

    def add(left, right, datatype):
        assert datatype == MPI.DOUBLE and len(left) == len(right) == 800
        threads.add(threading.current_thread())
        time.sleep(0.05)
        np.frombuffer(right)[:] += np.frombuffer(left)

    operation, threads, total = MPI.Op.Create(add, commute=True), set(), np.ones(100)
    persistent = comm.Allreduce_init(MPI.IN_PLACE, total, operation)
    for start in (lambda: comm.Iallreduce(MPI.IN_PLACE, total, operation), persistent.Start):
        comm.Barrier()
        time.sleep(0.1 * comm.rank)  # so that rank 0's start finds nothing to add yet
        request, deadline = start() or persistent, time.monotonic() + 0.3
        while time.monotonic() < deadline:
            MPI.INT.Create_contiguous(2).Free()
        request.Wait()
    assert (total == 4).all()
    assert comm.allreduce(len(threads - {threading.current_thread()})) > 0
