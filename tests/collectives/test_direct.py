"""Direct collectives: their bits, their fallbacks, and when a peer's kernel may touch a buffer."""

import os
import time

import numpy as np
import pytest

import gpucomm
from tests.collectives import jobs
from tests.kernels import reducing
from tests.support import cuda
from tests.support.environment import TWO_NODES
from tests.support.messages import KIB, MIB, Buffer, filled, held, pattern, unintercepted, warm_up

NOT_SUPPORTED, UNKNOWN, ALREADY_MAPPED = 801, 999, 208
SHARED_GPU = {"GPUCOMM_SHARED_GPU_LIMIT": "512KiB"}
LENGTH = 3 * 20_001
LIMITS = {"GPUCOMM_SEGMENT_SIZE": "32KiB", "GPUCOMM_BOUNCE_SIZE": "1M"}

pytestmark = pytest.mark.needs("one node")


def direct_calls():
    count = gpucomm.stats()["collectives"]["direct"]
    gpucomm.reset_stats()
    return count


def reasons():
    return " ".join(gpucomm.stats()["fallbacks"])


def lasting_arrays(device=0):
    """A buffer at a freed one's address cannot be mapped at once, and would go by messages."""
    kept = []

    def place(values):
        kept.append(gpucomm.to_device(values, device=device))
        return kept[-1]

    return place


def own_gpu(comm):
    cuda.use_device(device := comm.rank % cuda.device_count())
    return lasting_arrays(device)


def in_place_calls(comm, place):
    """Those that would go wrong if a share were done twice, and some that only move bytes."""
    from mpi4py import MPI

    rank, size = comm.rank, comm.size
    inputs = [np.arange(size * LENGTH // 3, dtype="i4") * (each + 1) for each in range(size)]
    total, own = sum(inputs), slice(rank * LENGTH // 3, (rank + 1) * LENGTH // 3)

    def allreduce(comm):
        comm.Allreduce(MPI.IN_PLACE, array := place(inputs[rank]))
        return array, total

    def strided(comm):
        comm.Iallreduce(MPI.IN_PLACE, (array := place(inputs[rank]))[::-1]).Wait()
        return array, total

    def reduce(comm):
        array = place(inputs[rank])
        comm.Reduce(*((MPI.IN_PLACE, array) if rank == 1 else (array, None)), root=1)
        return array, total if rank == 1 else inputs[rank]

    def reduce_scatter(comm):
        comm.Reduce_scatter_block(array := place(inputs[rank]), array[own])
        return array[own], total[own]

    def broadcast(comm):
        comm.Bcast(array := place(inputs[rank]), root=size - 1)
        return array, inputs[-1]

    def alltoall(comm):
        comm.Alltoall(place(inputs[rank]), array := place(total))
        return array, np.concatenate([each[own] for each in inputs])

    def neighbours(comm):
        ring = comm.Create_cart([size], [True])
        ring.Neighbor_allgather(place(inputs[rank]), array := place(np.tile(total, 2)))
        ring.Free()
        return array, np.concatenate([inputs[rank - 1], inputs[(rank + 1) % size]])

    return [allreduce, strided, reduce, reduce_scatter, broadcast, alltoall, neighbours]


def check(call, comm):
    array, expected = call(comm)
    assert np.array_equal(array.to_numpy(), expected), call.__name__


@pytest.mark.parametrize("env", [{}, TWO_NODES], ids=["one node", "two nodes"])
@pytest.mark.mpi(ranks=5, env=LIMITS)
def test_the_bits_are_those_of_the_schedule(comm, env):
    """One rank's host buffer sends all of them that way. On a node, they are in rank order."""
    if env and not jobs.has_two_nodes(comm):
        return
    place = own_gpu(comm)
    for element in ("float16", "float32", "complex128"):
        random = np.random.default_rng(0)
        operands = [reducing.random_operand(random, element, LENGTH) for _ in range(comm.size)]
        results = []
        for is_direct, cut in ((True, 0), (True, comm.rank), (False, 0)):
            padded = np.concatenate([operands[0][:cut], operands[comm.rank]])
            sent = (place if is_direct or comm.rank > 1 else np.array)(padded)[cut:]
            comm.Allreduce(sent, received := place(operands[0]))
            assert bool(direct_calls()) == is_direct
            results.append(received.to_numpy().tobytes())
        assert results[0] == results[1] == results[2]
        assert env or results[0] == reducing.expected("sum", element, operands).tobytes()


@pytest.mark.emulator
@pytest.mark.parametrize("env", [{}, TWO_NODES], ids=["one node", "two nodes"])
@pytest.mark.mpi(ranks=4, env=LIMITS | jobs.A_GPU_EACH)
def test_a_refused_open_on_some_ranks_gives_the_same_result(comm, env):
    if env and not jobs.has_two_nodes(comm):
        return
    calls = in_place_calls(comm, own_gpu(comm))
    check(calls[0], comm)  # the paths are checked, so the next opens are of buffers
    for culprits, code in (([1], NOT_SUPPORTED), ([0, 3], ALREADY_MAPPED)):
        for call in calls:
            copy = comm.Dup()
            gpucomm.trim()
            gpucomm.reset_stats()
            if comm.rank in culprits:
                cuda.inject_fault("cuIpcOpenMemHandle", code)
            check(call, copy)
            said = unintercepted(comm).allgather(reasons())
            if not env:
                assert "direct collective: cuIpcOpenMemHandle failed" in said[culprits[0]]
                assert "declined" in said[2], call.__name__
            check(call, copy)
            cuda.clear_faults()
            copy.Free()


@pytest.mark.emulator
@pytest.mark.parametrize("only", ["loads", "stores", "copies"])
@pytest.mark.mpi(ranks=3, env=LIMITS | jobs.A_GPU_EACH)
def test_a_path_that_corrupts_what_kernels_move_is_caught(comm, only):
    calls = in_place_calls(comm, own_gpu(comm))
    if comm.rank == 1:
        cuda.corrupt_peer_copies(only)
    for call in calls:
        copy = comm.Dup()
        gpucomm.reset_stats()
        check(call, copy)
        assert ("a kernel on rank 1's GPU read or wrote" in reasons()) == (comm.rank == 1)
        copy.Free()
    # Messages are the driver's copies, which have a verdict of their own.
    comm.Sendrecv_replace(Buffer(MIB).array, (comm.rank + 1) % 3)
    is_staged = gpucomm.stats()["routes"]["staged"]["bytes"] > 0
    assert is_staged == (only == "copies" and comm.rank < 2)


@pytest.mark.mpi(fresh=True)
def test_the_check_can_be_forced_on_one_gpu(comm):
    from gpucomm._routes import peer_check

    allreduce, *_ = in_place_calls(comm, lasting_arrays())
    for checks in (0, 1, 0):
        check(allreduce, comm)
        assert gpucomm.stats()["peer_checks"]["checks"] == checks and not reasons()
        assert direct_calls() == 1
        peer_check.check_own_gpu_too()


@pytest.mark.mpi(ranks=3, env=LIMITS, fresh=True)
def test_one_rank_without_a_ptx_compiler(comm):
    if comm.rank == 1:
        os.environ["CUDA_DISABLE_PTX_JIT"] = "1"
    for call in in_place_calls(comm, lasting_arrays()):
        check(call, comm)
        assert ("no kernels" if comm.rank == 1 else "rank 1 has host buffers, or") in reasons()
        assert bool(direct_calls()) == (call.__name__ == "neighbours" and comm.rank != 1)


@pytest.mark.emulator
@pytest.mark.mpi(ranks=3)
def test_a_failed_launch_raises_on_every_rank(comm):
    for call in in_place_calls(comm, lasting_arrays()):
        check(call, comm)
        if comm.rank == 1:
            cuda.inject_fault("cuLaunchKernel", UNKNOWN, 2 if call.__name__ == "strided" else 1)
        error = gpucomm.DriverError if comm.rank == 1 else gpucomm.TransferError
        with pytest.raises(error, match=r"^(rank 1 failed in \w+: )?cuLaunchKernel"):
            call(comm)
        cuda.clear_faults()
        check(call, comm)


@pytest.mark.parametrize("env", [{}, SHARED_GPU], ids=["by kernels", "on the host"])
@pytest.mark.mpi(ranks=3)
def test_sizes_that_differ_raise_on_every_rank(comm, env):
    from mpi4py import MPI

    odd = comm.rank == 2
    array, other = (gpucomm.to_device(np.ones(12)) for _ in range(2))
    counts = [3, 5, 4] if odd else [4, 4, 4]
    for request in (
        comm.Allreduce_init(MPI.IN_PLACE, array[: 12 - odd]),
        comm.Bcast_init(array, root=odd),
        comm.Reduce_scatter_init(array, other[:4], counts),
        comm.Gatherv_init(array[: 4 - odd], [other, [4, 4, 4]]),
        comm.Scatterv_init([array, [4, 4, 4]], other[: 0 if odd else 4]),
        comm.Alltoallv_init([array, [4, 4, 4]], [other, counts]),
    ):
        request.Start()
        with pytest.raises(gpucomm.TransferError, match=r"counts must match|roots or counts"):
            request.Wait()
        request.Free()
    comm.Allgatherv(array[:4], [other, [4, 4, 4]])
    assert (other.to_numpy() == 1).all()


@pytest.mark.mpi
def test_a_short_message_from_a_neighbour_leaves_the_rest_of_a_stand_in_behind(comm):
    pair = comm.Create_dist_graph_adjacent([1 - comm.rank] * 2, [1 - comm.rank] * 2)
    on_device, step = lasting_arrays(), 2 - comm.rank
    for place in (np.array, on_device):
        received = on_device(np.zeros(6 * step))
        sent = (place if comm.rank else on_device)(np.ones(3))
        pair.Neighbor_alltoallv([sent, [1, 2]], [received[::step], [3, 3]])
        assert received.to_numpy()[::step].tolist() == [1, 0, 0, 1, 1, 0]


def starts(comm, sent, received):
    """Each reads and writes both buffers' every byte on some rank. With what ones would give."""
    ring = comm.Create_cart([2], [True])
    return [
        (lambda: comm.Iallreduce(sent.array, received.array), 2),
        (lambda: comm.Ialltoall(sent.array, received.array), 1),
        (lambda: ring.Ineighbor_alltoall(sent.array, received.array), 1),
    ]


@pytest.mark.mpi
@pytest.mark.needs("a progress thread")
def test_no_kernel_touches_a_buffer_before_its_stream_is_ready(comm):
    own, other = cuda.Stream(), cuda.Stream()
    sent, received = Buffer(MIB, stream=own), Buffer(MIB, stream=other)
    for start, result in starts(comm, sent, received):
        start().Wait()
        for stream in (own, other):
            sent.write(filled(MIB, 9 if stream is own and comm.rank == 0 else 1))
            received.write(filled(MIB, 7))
            if comm.rank == 0:
                with held(stream):
                    stream.fill(
                        *((sent.address, 1) if stream is own else (received.address, 0)), MIB
                    )
                    request = start()
                    unintercepted(comm).Barrier()
                    received.check(filled(MIB, 7))
            else:
                request = start()
                time.sleep(0.05)
                assert not request.Test()
                unintercepted(comm).Barrier()
            request.Wait()
            stream.synchronize()
            received.check(filled(MIB, result))


@pytest.mark.mpi(ranks=3, env={"GPUCOMM_EMULATOR_DELAY_US": "3000"})
def test_no_kernel_touches_a_buffer_after_its_call_has_returned(comm):
    """The root of a Bcast and the others in a Gather launch nothing, and so would be first out."""
    from mpi4py import MPI

    size = 300 * KIB
    own, whole = Buffer(size, "managed"), Buffer(3 * size)
    part, everyone = Buffer(size), [pattern(size, rank) for rank in range(3)]
    for call, result, expected in (
        (lambda: comm.Bcast(part.array), part, everyone[0]),
        (lambda: comm.Gather(part.array, whole.array), whole, np.concatenate(everyone)),
        (
            lambda: comm.Allreduce(part.array, own.array, MPI.BXOR),
            own,
            np.bitwise_xor.reduce(everyone),
        ),
    ):
        for _ in range(8):
            part.write(everyone[comm.rank])
            call()
            found = result.read()
            part.write(filled(size, 0))
            unintercepted(comm).Barrier()
            part.check(filled(size, 0))
            assert np.array_equal(found, expected) or (result is whole and comm.rank != 0)


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_buffer_that_is_replaced_at_its_address_gives_the_new_bytes(comm):
    from mpi4py import MPI

    for turn in range(4):
        buffer = Buffer(MIB)
        buffer.write(filled(MIB, turn))
        comm.Allreduce(MPI.IN_PLACE, buffer.array)
        buffer.check(filled(MIB, 2 * turn))
        buffer.free()


@pytest.mark.emulator
@pytest.mark.mpi(env=SHARED_GPU)
def test_ranks_that_share_a_gpu_keep_middling_buffers_off_it(comm):
    """Their first transfer tells them that they do."""
    from mpi4py import MPI

    peer, random = 1 - comm.rank, np.random.default_rng(0)
    for device, size, is_on_host in (
        (0, 512 * KIB, True),
        (0, MIB, False),
        (comm.rank, 512 * KIB, False),
    ):
        operands = [reducing.random_operand(random, "float32", size // 4) for _ in range(2)]
        total = reducing.expected("sum", "float32", operands)
        swapped = np.concatenate([each.reshape(2, -1)[comm.rank] for each in operands])
        sent, received = (gpucomm.to_device(operands[comm.rank], device=device) for _ in range(2))
        for name, arguments, expected in (
            ("Allreduce", (sent, received, MPI.SUM), total),
            ("Alltoallv", (sent, received), swapped),
            ("Sendrecv", (sent, peer, 0, received), operands[peer]),
        ):
            copy = comm.Dup()
            for _ in range(2):
                comm.Barrier()
                cuda.reset_counters()
                gpucomm.reset_stats()
                getattr(copy, name)(*arguments)
                counters = cuda.counters()
                assert received.to_numpy().tobytes() == expected.tobytes()
            on_gpu = counters["cuLaunchKernel"] + counters["copies_d2d"]
            costs = counters["copies_d2h"], counters["copies_h2d"], on_gpu
            assert costs == ((1, 1, 0) if is_on_host else (0, 0, 1)), (name, device, size)
            assert counters["pageable_copies"] == 0 and not reasons()
            assert gpucomm.stats()["routes"]["staged"]["messages"] == 0
            copy.Free()


@pytest.mark.mpi(env=SHARED_GPU)
def test_on_a_shared_gpu_a_large_send_still_holds_back_nothing(comm):
    stream = cuda.Stream()
    buffer, token = Buffer(256 * KIB, seed=comm.rank, stream=stream), np.zeros(1)
    warm_up(comm, buffer.size, buffer.size)
    if comm.rank == 0:
        with held(stream):
            request = comm.Isend(buffer.array, 1, tag=1)
            comm.Ssend(token, 1, tag=2)
        request.Wait()
    else:
        comm.Recv(token, 0, tag=2)
        comm.Recv(buffer.array, 0, tag=1)
    buffer.check_seed(0)


@pytest.mark.mpi(ranks=4)
def test_a_rank_waits_only_for_its_own_neighbours(comm):
    """In a chain, the third rank calls only once the first has finished."""
    chain, place = comm.Create_cart([4], [False]), lasting_arrays()
    for turn in range(3):
        received = place(np.full(2, -1))
        if comm.rank == 2:
            comm.recv(source=0)
        chain.Neighbor_allgather(place(np.array([10 * turn + comm.rank])), received)
        if comm.rank == 0:
            comm.send(None, 2)
        peers = comm.rank - 1, comm.rank + 1
        assert received.to_numpy().tolist() == [10 * turn + n if 0 <= n < 4 else -1 for n in peers]
        assert direct_calls() == 1


@pytest.mark.mpi
def test_more_blocks_from_a_neighbour_than_a_launch_takes(comm):
    pair = comm.Create_dist_graph_adjacent([1 - comm.rank] * 70, [1 - comm.rank] * 70)
    sent, received = Buffer(70 * 33, seed=comm.rank), Buffer(70 * 33)
    pair.Neighbor_alltoall(sent.array, received.array)
    received.check_seed(1 - comm.rank)


@pytest.mark.mpi
def test_a_block_for_a_neighbour_that_has_no_room_raises_at_both_ends(comm):
    sources, destinations = ([0], []) if comm.rank else ([], [1])
    arc, empty = comm.Create_dist_graph_adjacent(sources, destinations), gpucomm.empty(0, "f8")
    with pytest.raises(gpucomm.TransferError, match="32 bytes where rank 1 passed 0"):
        arc.Neighbor_allgather(empty if comm.rank else gpucomm.empty(4, "f8"), empty)


@pytest.mark.parametrize("name", ["Sendrecv", "Allreduce"])
@pytest.mark.mpi(env=SHARED_GPU, fresh=True)
def test_on_a_shared_gpu_one_call_is_enough_of_a_warm_up(comm, name):
    """The second goes another way than the first."""
    sent, received, unrelated = Buffer(300 * KIB), Buffer(300 * KIB), cuda.Stream()
    middle = (1 - comm.rank, 0) if name == "Sendrecv" else ()
    getattr(comm, name)(sent.array, *middle, received.array)
    comm.Barrier()
    gpucomm.reset_stats()
    with held(unrelated):
        getattr(comm, name)(sent.array, *middle, received.array)
    assert gpucomm.stats()["routes"]["ipc"]["messages"] == direct_calls() == 0
