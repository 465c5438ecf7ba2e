"""Direct collectives on VMM memory."""

import numpy as np
import pytest

import gpucomm
from tests.collectives.jobs import A_GPU_EACH
from tests.support import cuda
from tests.support.messages import pattern
from tests.vmm.memory import PIECE, bytes_in, read, reasons

NOT_SUPPORTED = 801
ENVIRONMENT = A_GPU_EACH | {"GPUCOMM_BOUNCE_SIZE": "4M"}
# Each buffer lies across the boundary of two pieces.
SIZE, INPUT, OUTPUT = 600_000, PIECE - 250_001, 3 * PIECE - 100_003

pytestmark = pytest.mark.needs("one node")


def own_pieces(comm):
    cuda.use_device(comm.rank % cuda.device_count())
    return cuda.Pieces(4)


def calls(comm):
    """Each takes the two buffers, and says what every rank's input makes of its output."""
    from mpi4py import MPI

    rank, part = comm.rank, SIZE // comm.size

    def allreduce(sent, received, inputs):
        comm.Allreduce(sent, received)
        return OUTPUT, sum(inputs)

    def in_place(sent, received, inputs):
        comm.Iallreduce(MPI.IN_PLACE, sent).Wait()
        return INPUT, sum(inputs)

    def broadcast(sent, received, inputs):
        comm.Bcast(sent, 1)
        return INPUT, inputs[1]

    def alltoallv(sent, received, inputs):
        backwards = [(comm.size - 1 - each) * part for each in range(comm.size)]
        comm.Alltoallv([sent, [part] * comm.size, backwards, MPI.BYTE], received)
        return OUTPUT, np.concatenate([each[backwards[rank] :][:part] for each in inputs])

    return allreduce, in_place, broadcast, alltoallv


def check(comm, pieces, call, seed):
    inputs = [pattern(SIZE, 8 * seed + rank) // 4 for rank in range(comm.size)]
    cuda.write(pieces.address + INPUT, inputs[comm.rank])
    offset, expected = call(bytes_in(pieces, INPUT, SIZE), bytes_in(pieces, OUTPUT, SIZE), inputs)
    assert np.array_equal(read(pieces, offset, SIZE), expected)


@pytest.mark.emulator
@pytest.mark.mpi(ranks=3, env=ENVIRONMENT)
def test_a_warm_call_is_one_kernel_with_no_stand_in_and_no_import(comm):
    pieces = own_pieces(comm)
    for call in calls(comm):
        check(comm, pieces, call, 0)
        comm.Barrier()
        cuda.reset_counters()
        check(comm, pieces, call, 1)
        counted = cuda.counters()
        assert counted["cuLaunchKernel"] <= 1 and counted["copies_d2d"] == 0
        assert counted["cuMemImportFromShareableHandle"] == 0
        assert counted["cuMemExportToShareableHandle"] == 0
    assert (gpucomm.stats()["collectives"]["direct"], reasons()) == (8, "")


@pytest.mark.compact
@pytest.mark.mpi(ranks=3, env=ENVIRONMENT)
def test_replaced_pieces_are_read_and_written(comm):
    pieces = own_pieces(comm)
    for seed in range(5):
        for call in calls(comm):
            if seed and (seed + comm.rank) % 3:
                pieces.map(seed - 1)
            check(comm, pieces, call, seed)
    assert (gpucomm.stats()["collectives"]["direct"], reasons()) == (20, "")


@pytest.mark.mpi(env=ENVIRONMENT)
def test_a_persistent_collective_checks_its_pieces_at_every_start(comm):
    pieces = own_pieces(comm)
    request = comm.Allreduce_init(bytes_in(pieces, INPUT, SIZE), bytes_in(pieces, OUTPUT, SIZE))

    def start(sent, received, inputs):
        request.Start()
        request.Wait()
        return OUTPUT, sum(inputs)

    for seed in range(5):
        check(comm, pieces, start, seed)
        pieces.map(seed % 4)
    assert gpucomm.stats()["collectives"]["direct"] == 5


@pytest.mark.emulator
@pytest.mark.mpi(ranks=3, env=ENVIRONMENT)
@pytest.mark.parametrize(
    ("symbol", "direct"),
    [("cuMemImportFromShareableHandle", 7), ("cuMemExportToShareableHandle", 8)],
)
def test_after_one_ranks_refusal_stand_ins_keep_it_direct(comm, symbol, direct):
    """Messages redo only the call in which the others hear that it cannot import."""
    pieces = own_pieces(comm)
    if comm.rank == 1:
        cuda.inject_fault(symbol, NOT_SUPPORTED)
    for seed, call in enumerate(calls(comm) * 2):
        check(comm, pieces, call, seed)
    assert gpucomm.stats()["collectives"]["direct"] >= direct
    assert comm.rank != 1 or f"{symbol} failed with CUDA_ERROR_NOT_SUPPORTED" in reasons()
    assert ("by a stand-in" in reasons()) == ((comm.rank == 1) == ("Export" in symbol))


@pytest.mark.mpi(env=ENVIRONMENT)
def test_blocks_with_an_unmapped_piece_between_them(comm):
    from mpi4py import MPI

    pieces, size = own_pieces(comm), 200_000
    pieces.unmap(1)
    for block in range(2):
        bytes_in(pieces, 2 * block * PIECE, size, 2 * comm.rank + block)
    sent = [bytes_in(pieces, 0, 3 * PIECE), [size] * 2, [0, 2 * PIECE], MPI.BYTE]
    comm.Alltoallv(sent, bytes_in(pieces, 3 * PIECE, 2 * size))
    expected = np.concatenate([pattern(size, 2 * rank + comm.rank) for rank in range(2)])
    assert np.array_equal(read(pieces, 3 * PIECE, 2 * size), expected)
