"""What each form of view and datatype means, and what is refused."""

import gc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import gpucomm
from tests.layouts.memory import WITH_AND_WITHOUT_KERNELS, Arena
from tests.support import cuda
from tests.support.messages import INLINE, KIB, Buffer, routes_used

pytestmark = pytest.mark.mpi(ranks=1)
EITHER_WAY = pytest.mark.parametrize("env", WITH_AND_WITHOUT_KERNELS)


def bytes_sent(comm, spec):
    from mpi4py import MPI

    target, status = np.zeros(1024 * KIB, np.uint8), MPI.Status()
    comm.Sendrecv(spec, 0, 0, target, 0, 0, status)
    return target[: status.count].tobytes()


@EITHER_WAY
def test_views_that_only_a_send_takes_and_other_odd_ones(comm, env):
    from mpi4py import MPI

    for kind in ("device", "host"):
        arena = Arena(128 * KIB, kind)
        grid, columns = arena.model((6, 8), "i4"), arena.model((6, 8), "i4", "F")
        line = arena.model(101, "u1")
        deep = arena.model((2,) * 12 + (1,) * 19 + (3,), "u1")
        for model, order in [
            (np.broadcast_to(grid[0], (5, 8)), "C"),
            (np.broadcast_to(grid[:, :1], (6, 3)), "C"),
            (np.broadcast_to(columns[::2, :, None], (3, 8, 2)), "F"),
            (np.lib.stride_tricks.sliding_window_view(grid[0], 3), "C"),
            (grid.T[::2], "F"),
            (grid.diagonal(), "C"),
            (line[::-1], "C"),
            (line[:100].reshape(10, 10)[::-1, ::-1], "C"),
            (deep[(slice(None, None, -1), slice(None)) * 6 + (..., slice(None, None, 2))], "C"),
        ]:
            assert bytes_sent(comm, arena.like(model)) == model.tobytes(order), (
                kind,
                model.strides,
            )

        face = grid[:, 2:5]
        view, packed = arena.like(face), face.tobytes()
        assert bytes_sent(comm, [view, MPI.BYTE]) == packed
        assert bytes_sent(comm, [view, 7]) == packed[:28]
        assert bytes_sent(comm, [view, (5, 0), MPI.DOUBLE]) == packed[:40]
        assert bytes_sent(comm, [view, 17, "B"]) == packed[:17]
        assert bytes_sent(comm, [view, 0]) == b""

        interleaved = as_strided(grid, (2, 3), (12, 8))
        values = np.arange(6, dtype="i4").reshape(2, 3)
        comm.Sendrecv(values, 0, 0, arena.like(interleaved), 0, 0)
        interleaved[...] = values
        arena.check()


def test_bad_forms_name_the_cure_and_send_nothing(comm):
    from mpi4py import MPI

    column = MPI.INT.Create_vector(6, 1, 8).Commit()
    for kind in ("device", "host"):
        arena = Arena(4096, kind)
        grid = arena.model((6, 8), "i4")
        view = arena.like(grid[:, 2:5])
        for error, cause, spec in [
            (gpucomm.BufferAccessError, "derived datatype.*whole array", [view, 1, column]),
            (gpucomm.BufferAccessError, "with gaps.*whole array", [view, 1, MPI.DOUBLE_INT]),
            (gpucomm.BufferAccessError, "displacement.*slice the view", [view, (1, 1)]),
            (gpucomm.BufferValueError, "count 19 is past", [view, 19]),
            (gpucomm.BufferValueError, "not a multiple", [view, MPI.C_DOUBLE_COMPLEX]),
        ]:
            for call in (comm.Isend, comm.Irecv, comm.Send_init, comm.Recv_init):
                with pytest.raises(error, match=cause):
                    call(spec, 0)
        for shape, strides in [((4, 8), (0, 4)), ((4, 3), (4, 4)), ((3, 4), (24, 8)), (5, (2,))]:
            overlapping = arena.like(as_strided(grid, np.atleast_1d(shape), strides))
            with pytest.raises(gpucomm.BufferAccessError, match=r"overlaps itself.*contiguous"):
                comm.Sendrecv(grid, 0, 0, overlapping, 0, 0)
        arena.check()

    arena = Arena(4096)
    with pytest.raises(gpucomm.BufferValueError, match="past its allocation"):
        comm.Isend(arena.like(as_strided(arena.expected, (2,), (1 << 30,))), 0)
    for stride in (1 << 30, -8):
        far = MPI.INT.Create_hvector(2, 1, stride).Commit()
        with pytest.raises(gpucomm.BufferValueError, match="past the buffer's allocation"):
            comm.Isend([arena.like(arena.expected), 1, far], 0)
    assert not comm.Iprobe()


def test_regular_types_are_not_expanded_and_are_decoded_once():
    from mpi4py import MPI

    from gpucomm._message.message import explain

    array, million = gpucomm.empty(8_000_002, "u1"), 1_000_000
    vector = MPI.SHORT.Create_vector(million, 1, 2)
    struct = MPI.Datatype.Create_struct
    cyclic = ([2 * million], [MPI.DISTRIBUTE_CYCLIC], [1], [2])
    for datatype, dims in [
        (vector, [(million, 4)]),
        (vector.Dup().Create_resized(0, 2), [(million, 4)]),
        (MPI.SHORT.Create_subarray([1000, 1000, 2], [1000, 1000, 1], [0, 0, 1]), [(million, 4)]),
        (MPI.SHORT.Create_darray(2, 1, *cyclic), [(million, 4)]),
        (struct([1, 0], [6, 0], [vector, MPI.INT]), [(million, 4)]),
        (struct([1, 1], [0, 2], [vector, vector]), [(2, 2), (million, 4)]),
        (vector.Create_hindexed([1, 1], [2, 0]), [(2, -2), (million, 4)]),
    ]:
        layout = explain([array, 1, datatype])["scattered"]
        assert (list(layout.dims), len(layout.blocks)) == (dims, 1)
        assert explain([array, 1, datatype])["scattered"] is layout
    assert explain(array[::2])["scattered"] is explain(array[1::2])["scattered"]

    start = explain(array)["address"]
    for datatype, count, offset in [
        (MPI.INT.Create_contiguous(5), 3, 0),
        (MPI.INT.Create_vector(4, 2, 2), 3, 0),
        (MPI.INT.Create_subarray([4, 6], [2, 6], [1, 0]), 1, 24),
        (struct([1, 1], [8, 16], [MPI.DOUBLE, MPI.CHAR]), 1, 8),
    ]:
        read = explain([array, count, datatype])
        assert (read["scattered"], read["address"]) == (None, start + offset)


@pytest.mark.needs("sound datatypes")
def test_counts_beyond_an_int():
    from mpi4py import MPI

    from gpucomm._kernels.layout import Layout
    from gpucomm._message.flattening import layout_of
    from gpucomm._message.views import view_datatype

    huge = 2**32 + 5
    for dims, run in [([(huge, 3)], 2), ([(2, 2 * huge)], huge)]:
        layout = Layout(dims, [(0, run)])
        datatype = view_datatype(layout, layout.size)
        assert (datatype.size, datatype.true_ub) == (layout.size, layout.high)
    if MPI.Get_version() >= (4, 0):
        assert layout_of(MPI.BYTE.Create_vector(huge, 2, 3)).dims == ((huge, 3),)
        blocks = layout_of(MPI.BYTE.Create_indexed([huge, 1], [1, 2 * huge])).blocks
        assert blocks.tolist() == [[1, huge], [2 * huge, 1]]


@EITHER_WAY
def test_a_transpose_through_an_interleaved_type(comm, env):
    from mpi4py import MPI

    for rows in (6, 300):
        source, target = Arena(rows * 400, seed=1), Arena(rows * 400, seed=2)
        matrix = source.model((rows, 50), "i8")
        column = MPI.INT64_T.Create_vector(50, 1, rows).Create_resized(0, 8).Commit()
        status = MPI.Status()
        spec = [target.like(target.expected), rows, column]
        comm.Sendrecv(source.like(matrix), 0, 0, spec, 0, 0, status)
        assert (status.Get_count(column), status.Get_elements(column)) == (rows, rows * 50)
        target.model((50, rows), "i8")[...] = matrix.T
        target.check()


@EITHER_WAY
def test_absolute_addresses(comm, env):
    from mpi4py import MPI

    def over(arenas, offset, length):
        addresses = [arena.address + offset for arena in arenas]
        return [MPI.BOTTOM, 1, MPI.BYTE.Create_hindexed_block(length, addresses).Commit()]

    # Whole allocations may be neighbours, and then they look like one run.
    for size, offset, length in [(512, 0, 512), (4096, 8, 100), (64 * KIB, 0, 64 * KIB)]:
        for count in (1, 3):
            sources = [Arena(size, seed=seed) for seed in range(count)]
            targets = [Arena(size, seed=9) for _ in range(count)][::-1]
            comm.Sendrecv(over(sources, offset, length), 0, 0, over(targets, offset, length), 0, 0)
            for source, target in zip(sources, targets, strict=True):
                target.expected[offset : offset + length] = source.expected[
                    offset : offset + length
                ]
                target.check()

    arena, host = Arena(4096), Arena(4096, "host")
    for arenas in ([arena, host], [host, arena]):
        with pytest.raises(gpucomm.UnsupportedError, match="separate messages"):
            comm.Isend(over(arenas, 0, 8), 0)
    if cuda.device_count() > 1:
        cuda.use_device(1)
        remote = Arena(4096)
        cuda.use_device(0)
        with pytest.raises(gpucomm.UnsupportedError, match="several GPUs"):
            comm.Isend(over([arena, remote], 0, 8), 0)
    assert not comm.Iprobe()


@EITHER_WAY
def test_a_type_may_be_freed_while_a_request_needs_it(comm, env):
    from mpi4py import MPI

    for kind in ("device", "host"):
        for count in (100, 20_000):
            source, target = Arena(count * 24, kind, 1), Arena(count * 24, kind, 2)
            wide, narrow = (MPI.INT64_T.Create_vector(count, 1, n).Commit() for n in (3, 2))
            sent = [source.like(source.expected), 1, wide]
            received = [target.like(target.expected), 1, narrow]
            persistent = [comm.Recv_init(received, 0), comm.Send_init(sent, 0)]
            requests = [comm.Irecv(received, 0), comm.Isend(sent, 0)]
            wide.Free()
            narrow.Free()
            del sent, received
            gc.collect()
            heirs = [MPI.BYTE.Create_contiguous(n).Commit() for n in range(1, 5)]
            target.model(2 * count, "i8")[::2] = source.model(3 * count, "i8")[::3]
            MPI.Request.Waitall(requests)
            target.check()
            for _ in range(2):
                comm.Sendrecv(
                    np.zeros(count, "i8"),
                    0,
                    1,
                    target.like(target.model(2 * count, "i8")[::2]),
                    0,
                    1,
                )
                for request in persistent:
                    request.Start()
                for request in persistent:
                    request.Wait()
                target.check()
            for thing in (*persistent, *heirs):
                thing.Free()


@EITHER_WAY
def test_truncation_and_cancelling_write_no_more_than_they_should(comm, env):
    from mpi4py import MPI

    for size in (4000, 100 * KIB):
        source, target = Buffer(size + 8, seed=1), Arena(2 * size)
        view = target.expected[::2]
        request = comm.Irecv(target.like(view), 0)
        request.Cancel()
        request.Wait()
        target.check()
        with pytest.raises(MPI.Exception) as raised:
            comm.Sendrecv(source.array, 0, 0, target.like(view), 0, 0)
        assert raised.value.Get_error_class() == MPI.ERR_TRUNCATE
        if size > INLINE:  # when MPI truncates, it does not say what it has delivered
            view[:] = source.read()[:size]
        target.check()
        comm.Sendrecv(b"", 0, 0, target.like(view), 0, 0)
        target.check()
    assert routes_used()["inline"] > 0


@pytest.mark.mpi(ranks=1, fresh=True)
def test_the_run_tables_of_freed_datatypes_are_released(comm):
    from mpi4py import MPI

    def send_with(datatype):
        expected = arena.expected[[0, 3, 4, 9]].tobytes()
        assert bytes_sent(comm, [array, 1, datatype]) == expected
        return gpucomm.stats()["run_tables"]

    arena = Arena(KIB)
    array = arena.like(arena.model(KIB, "u1"))
    # All made first, so that none has the handle of a freed one.
    kept, *others = (MPI.BYTE.Create_indexed([1, 2, 1], [0, 3, 9]).Commit() for _ in range(20))
    one_table = send_with(kept)["bytes"]
    for datatype in others:
        assert send_with(datatype)["bytes"] <= 4 * one_table
        datatype.Free()
    assert send_with(kept)["uploads"] == 20
    kept.Free()
    cuda.synchronize()
    gpucomm.trim()
    assert gpucomm.stats()["run_tables"]["bytes"] == 0
