"""Sendrecv_replace and Isendrecv_replace, and the scratch pool behind them."""

import itertools

import numpy as np
import pytest

import gpucomm
from tests.objects.arrays import await_snapshots, on_device
from tests.support import cuda
from tests.support.exporters import WRITABLE
from tests.support.messages import (
    EACH_ROUTE,
    KIB,
    MIB,
    SIZES,
    SMALL_AND_LARGE,
    Buffer,
    held,
    pattern,
)

pytestmark = pytest.mark.mpi


def swap_in_place(comm, spec, blocking=True, status=None):
    from mpi4py import MPI

    peer = 1 - comm.rank
    if blocking:
        comm.Sendrecv_replace(spec, peer, 4, peer, 4, status)
    else:
        MPI.Request.Wait(comm.Isendrecv_replace(spec, dest=peer, sendtag=4), status)


@pytest.mark.parametrize("env", EACH_ROUTE)
def test_every_size_and_kind(comm, env):
    from mpi4py import MPI

    peer, status = 1 - comm.rank, MPI.Status()
    pairs = [("device", "device"), ("host", "host"), ("pool", "managed"), ("vmm", "pinned")]
    for turn, (kinds, size) in enumerate(itertools.product(pairs, (0, *SIZES))):
        if "pinned" in kinds and "staged" not in env["GPUCOMM_ROUTES"]:
            continue
        buffer = Buffer(size, kinds[comm.rank], seed=comm.rank)
        swap_in_place(comm, buffer.array, turn % 2, status)
        buffer.check_seed(peer)
        assert (status.source, status.tag, status.count) == (peer, 4, size)
        buffer.free()


def test_forms_and_mistakes(comm):
    from mpi4py import MPI

    peer = 1 - comm.rank
    for rows, blocking in itertools.product((4, 20_000), (True, False)):
        mine, theirs = (np.arange(rows * 3.0).reshape(rows, 3) + r / 2 for r in (comm.rank, peer))
        expected = mine.copy()
        expected[:, 0] = theirs[:, 0]
        column = MPI.DOUBLE.Create_vector(rows, 1, 3).Commit()
        if blocking:
            swap_in_place(comm, [mine, 1, column])
            column.Free()
        else:
            request = comm.Isendrecv_replace([mine, 1, column], peer)
            column.Free()
            request.Wait()
        np.testing.assert_array_equal(mine, expected)

    for size in SMALL_AND_LARGE:
        part = Buffer(size, seed=comm.rank)
        swap_in_place(comm, [part.array, (10, 2), MPI.INT])
        expected = pattern(size, comm.rank).copy()
        expected[8:48] = pattern(size, peer)[8:48]
        part.check(expected)

        shifted = Buffer(size, seed=comm.rank)
        dest, source = (1, MPI.PROC_NULL) if comm.rank == 0 else (MPI.PROC_NULL, 0)
        comm.Sendrecv_replace(shifted.array, dest, source=source)
        comm.Sendrecv_replace(shifted.array, comm.rank, source=comm.rank)
        shifted.check_seed(0)
    comm.Sendrecv_replace(None, MPI.PROC_NULL, source=MPI.PROC_NULL)

    stream = cuda.Stream()
    buffer = Buffer(8, seed=comm.rank, stream=stream)
    with pytest.raises(BufferError, match="read-only"):
        comm.Sendrecv_replace(b"constant", peer)
    with pytest.raises(MPI.Exception):
        comm.Sendrecv_replace(buffer.array, 7)
    with stream.capturing(), pytest.raises(gpucomm.UnsupportedError, match="capture"):
        comm.Sendrecv_replace(buffer.array, peer)
    swap_in_place(comm, buffer.array)
    buffer.check_seed(peer)


def test_streams(comm):
    peer, stream, other = 1 - comm.rank, cuda.Stream(), cuda.Stream()

    def warmed_up(size, kind="device", **options):
        buffer = Buffer(size, kind, seed=comm.rank, **options)
        for _ in range(2):
            swap_in_place(comm, buffer.array)
        await_snapshots()
        return buffer

    def replace_after_a_slow_fill(view, buffer):
        with held(stream):
            stream.fill(buffer.address, 1 + comm.rank, buffer.size)
            request = view.Isendrecv_replace(buffer.array, peer)
            comm.Barrier()
            assert not request.Test()
        request.Wait()
        assert (buffer.read() == 1 + peer).all()

    for size in SMALL_AND_LARGE:
        for framework in (name for name in WRITABLE if name != "raw"):
            replace_after_a_slow_fill(comm, warmed_up(size, framework=framework, stream=stream))
        replace_after_a_slow_fill(comm.on_stream(stream.handle), warmed_up(size, stream=other))
        replace_after_a_slow_fill(comm.on_stream(other.handle), warmed_up(size, stream=stream))

        for kind in ("device", "pinned"):
            buffer = warmed_up(size, kind)
            stream.delay(0.02)
            stream.fill(buffer.address, 5 + comm.rank, size)
            swap_in_place(comm.on_stream(stream.handle), buffer.array)
            stream.synchronize()
            assert (buffer.read() == 5 + peer).all()

        buffer = warmed_up(size, stream=stream)
        swap_in_place(comm.nosync(), buffer.array)
        await_snapshots()
        with held(stream):
            swap_in_place(comm.nosync(), buffer.array)
            buffer.check_seed(comm.rank)


@pytest.mark.emulator
@pytest.mark.mpi(env={"GPUCOMM_SCRATCH_LIMIT": "4M"})
def test_the_pool_is_steady_and_bounded(comm):
    array = on_device(MIB)
    for turn in range(8):
        if turn == 2:
            cuda.reset_counters()
        swap_in_place(comm, array)
    counters = cuda.counters()
    for name in ("allocations", "frees", "device_syncs", "ipc_opens", "bytes_d2h", "bytes_h2d"):
        assert counters[name] == 0, name

    for size in range(1100 * KIB, 6 * MIB, 700 * KIB):
        swap_in_place(comm, gpucomm.empty(size, np.uint8))
        assert 0 < gpucomm.stats()["scratch"]["bytes"] <= 4 * MIB
    gpucomm.trim()
    assert gpucomm.stats()["scratch"]["bytes"] == 0


@pytest.mark.mpi(ranks=1)
def test_memory_with_a_copy_still_queued_is_not_lent_again(comm):
    from gpucomm._objects.snapshots import pack

    array, slow, quick = on_device(KIB), cuda.Stream(), cuda.Stream()

    def copy_in(stream):
        return pack(array.address, [(KIB, 1)], 1, stream.handle, array)

    first, second = copy_in(quick), copy_in(quick)
    quick.synchronize()
    del first, second
    with held(slow):
        abandoned = copy_in(slow).address
        assert copy_in(quick).address != abandoned
