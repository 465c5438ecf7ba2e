"""Unusual arguments, orders and failures."""

import time

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.environment import TWO_NODES
from tests.support.messages import MIB, unintercepted

OUT_OF_MEMORY, ILLEGAL_ADDRESS = 2, 700


@pytest.mark.mpi
def test_in_place_inside_a_list(comm):
    from mpi4py import MPI

    for size in (1, 20_000):
        mine = np.repeat(np.arange(2.0) == comm.rank, size) * (5.0 + comm.rank)
        array = gpucomm.to_device(mine)
        comm.Allgather([MPI.IN_PLACE, 0, MPI.DOUBLE], array)
        comm.Allreduce([MPI.IN_PLACE, MPI.DOUBLE], [mine, MPI.DOUBLE])
        assert array.to_numpy().tolist() == mine.tolist() == [5] * size + [6] * size


@pytest.mark.mpi
def test_the_blocks_of_missing_neighbours_are_left_alone(comm):
    from mpi4py import MPI

    def edges(row, column):
        shapes = [([1, 4], [row, 0]), ([1, 4], [3 - row, 0])]
        shapes += [([4, 1], [0, column]), ([4, 1], [0, 3 - column])]
        return [MPI.DOUBLE.Create_subarray([4, 4], *shape).Commit() for shape in shapes]

    grid = comm.Create_cart([2, 1], [False, False])
    field = np.full((4, 4), 1.0 + comm.rank)
    expected = field.copy()
    expected[3 - 3 * comm.rank], expected[1, 0] = 2 - comm.rank, 99
    if comm.rank == 1:
        comm.Barrier()
    request = grid.Ineighbor_alltoallw([field.copy(), edges(1, 1)], [field, edges(0, 0)])
    field[1, 0] = 99
    if comm.rank == 0:
        comm.Barrier()
    request.Wait()
    assert field.tolist() == expected.tolist()


@pytest.mark.mpi
def test_a_neighbour_may_send_less_than_there_is_room_for(comm):
    pair = comm.Create_dist_graph_adjacent([1 - comm.rank], [1 - comm.rank])
    for place in (np.array, gpucomm.to_device):
        received = place(np.zeros(3))
        pair.Neighbor_alltoallv([place(np.ones(1)), [1]], [received, [3]])
        assert (received if place is np.array else received.to_numpy()).tolist() == [1, 0, 0]


@pytest.mark.mpi
@pytest.mark.parametrize("env", [{}, {"GPUCOMM_DRIVER": "none"}], ids=["driver", "none"])
def test_collectives_around_idup(comm, env):
    from mpi4py import MPI

    for turn in range(8):
        before, after = np.full(20_000, turn), np.full(4, turn)
        requests = [comm.Iallreduce(MPI.IN_PLACE, before)] if turn >= 4 and not env else []
        duplicate, making = comm.Idup()
        if comm.rank == turn % 2:
            time.sleep(0.01)
        MPI.Request.Waitall([*requests, making, comm.Iallreduce(MPI.IN_PLACE, after)])
        duplicate.Allreduce(MPI.IN_PLACE, after)
        duplicate.Free()
        assert after.tolist() == [4 * turn] * 4
        assert (before == (2 if requests else 1) * turn).all()


@pytest.mark.mpi(env={"GPUCOMM_DRIVER": "none"})
def test_with_no_driver_an_open_idup_reorders_nothing(comm):
    from mpi4py import MPI

    from gpucomm._mpi.workarounds import IDUP_POSTS_LATER

    parent, total = comm.Dup(), np.ones(4)
    time.sleep(0.1 * comm.rank)
    duplicate, making = parent.Idup()
    requests = [making, parent.Iallreduce(MPI.IN_PLACE, total)]
    time.sleep(0.02)
    if IDUP_POSTS_LATER:  # Open MPI, which also crashes if an open collective's parent is freed
        MPI.Request.Waitall(requests)
    else:
        requests.append(parent.Ibarrier())
    parent.Free()
    MPI.Request.Waitall(requests)
    duplicate.Free()
    assert total.tolist() == [2] * 4


@pytest.mark.mpi(env={"GPUCOMM_DRIVER": "none"})
def test_with_no_driver_a_sound_persistent_request_is_mpis_own(comm):
    from mpi4py import MPI

    from gpucomm._mpi import workarounds

    arguments = (np.zeros(2), np.zeros(1))
    try:
        unintercepted(comm).Scatter_init(*arguments).Free()
    except NotImplementedError:
        expected = False
    else:
        expected = workarounds.is_sound_when_persistent("Scatter")
    request = comm.Scatter_init(*arguments)
    assert (type(request) is MPI.Prequest) == expected
    request.Free()


@pytest.mark.mpi
def test_persistent_requests_start_in_any_order(comm):
    from mpi4py import MPI

    arrays = [gpucomm.to_device(np.full(3, value)) for value in (1, 10)]
    requests = [comm.Allreduce_init(MPI.IN_PLACE, array) for array in arrays]
    bits = np.full(2, 7 * comm.rank, "u2")
    half = getattr(MPI, "BFLOAT16_T", MPI.UINT16_T)  # from mpi4py 4.1
    requests.append(comm.Bcast_init([bits, half], root=1))
    gpucomm.Prequest.Startall(requests[:: 1 - 2 * comm.rank])
    gpucomm.Request.Waitall(requests)
    assert [array.to_numpy().tolist() for array in arrays] == [[2] * 3, [20] * 3]
    assert bits.tolist() == [7, 7]


@pytest.mark.mpi
def test_persistent_requests_on_host_buffers_move_new_data_each_time(comm):
    """MPICH 4's own do not."""
    part, whole = np.zeros(1), np.zeros(2)
    gather, allgather = comm.Gather_init(part, whole), comm.Allgather_init(part, whole)
    scatter = comm.Scatter_init(whole, part)
    for turn in (10, 20, 30):
        for request in (gather, allgather, scatter):
            expected = [turn, turn + 1]
            part[:], whole[:] = (-1, expected) if request is scatter else (expected[comm.rank], -1)
            request.Start()
            request.Wait()
            assert part == expected[comm.rank]
            assert whole.tolist() == ([-1, -1] if request is gather and comm.rank else expected)
    for request in (gather, allgather, scatter):
        request.Free()


@pytest.mark.mpi
def test_a_repeated_neighbours_blocks_do_not_depend_on_the_memory(comm):
    peer = 1 - comm.rank
    ring = comm.Create_cart([2], [True])
    pair = comm.Create_dist_graph_adjacent([peer] * 2, [peer] * 2)
    for graph, order in ((ring, [1, 0]), (pair, [0, 1])):
        for place in (np.array, gpucomm.to_device if comm.rank else np.array):
            received = np.zeros(2, int)
            request = graph.Neighbor_alltoall_init(place(np.arange(2) + 10 * comm.rank), received)
            request.Start()
            request.Wait()
            request.Free()
            assert (received - 10 * peer).tolist() == order
        graph.Free()


@pytest.mark.mpi
def test_reduce_in_place_at_a_later_root(comm):
    """MPICH 4.0's own crashes above 2 KiB."""
    from mpi4py import MPI

    for size in (1000, 20_000):
        for place in (np.array, gpucomm.to_device):
            array = place(np.ones(size))
            comm.Reduce(*((MPI.IN_PLACE, array) if comm.rank else (array, None)), root=1)
            assert ((array if place is np.array else array.to_numpy()) == 1 + comm.rank).all()


@pytest.mark.mpi
def test_allgatherv_on_one_rank_heeds_the_displacement(comm):
    """MPICH 4.0's own does not."""
    alone, received = comm.Split(comm.rank), np.zeros(3)
    alone.Allgatherv(np.ones(2), [received, ([2], [1])])
    alone.Free()
    assert received.tolist() == [0, 1, 1]


@pytest.mark.mpi(env={"GPUCOMM_SCRATCH_LIMIT": "4M"})
def test_many_in_flight_share_their_scratch(comm):
    from mpi4py import MPI

    arrays = [gpucomm.to_device(np.full(MIB // 4, index, "f4")) for index in range(12)]
    for turn in (1, 2):
        gpucomm.reset_stats()
        requests = [comm.Iallreduce(MPI.IN_PLACE, array) for array in arrays]
        scratch = gpucomm.stats()["scratch"]
        gpucomm.Request.Waitall(requests[::-1])
        assert scratch["bytes"] <= 4 * MIB
        for index, array in enumerate(arrays):
            assert (array.to_numpy() == index * 2**turn).all()
    assert scratch["growths"] == 0


@pytest.mark.emulator
@pytest.mark.mpi(ranks=4, env=TWO_NODES)
def test_a_late_rank_hears_of_a_failure_in_a_small_collective(comm):
    """Its data comes from a rank on its own node, and may be there before the root's control
    message."""
    for is_blocking in (True, False):
        array = gpucomm.to_device(np.ones(2)) if comm.rank == 0 else np.zeros(2)
        comm.Barrier()
        if comm.rank == 0:
            cuda.inject_fault("cuMemcpyDtoHAsync_v2", ILLEGAL_ADDRESS)
        time.sleep(0.3 * (comm.rank == 3))
        with pytest.raises(gpucomm.GpucommError, match="cuMemcpyDtoHAsync"):
            comm.Bcast(array) if is_blocking else comm.Ibcast(array).Wait()
        cuda.clear_faults()
    array = np.full(2, comm.rank + 1)
    comm.Bcast(array)
    assert array.tolist() == [1, 1]


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_rank_whose_driver_cannot_describe_its_buffer_takes_part(comm):
    from mpi4py import MPI

    for size in (1, 20_000):
        array = gpucomm.to_device(np.ones(size))
        if comm.rank == 0:
            cuda.inject_fault("cuPointerGetAttributes", ILLEGAL_ADDRESS)
        with pytest.raises(gpucomm.TransferError if comm.rank else gpucomm.DriverError):
            comm.Allreduce(MPI.IN_PLACE, array)
        cuda.clear_faults()
        comm.Allreduce(MPI.IN_PLACE, array)
        assert (array.to_numpy() == 2).all()


@pytest.mark.emulator
@pytest.mark.mpi(fresh=True)
def test_without_room_for_scratch_the_host_reduces(comm):
    from mpi4py import MPI

    array = gpucomm.to_device(np.arange(MIB))
    cuda.inject_fault("cuMemAlloc_v2", OUT_OF_MEMORY)
    comm.Allreduce(MPI.IN_PLACE, array)
    cuda.clear_faults()
    assert (array.to_numpy() == 2 * np.arange(MIB)).all()
    assert any("no scratch memory" in reason for reason in gpucomm.stats()["fallbacks"])
