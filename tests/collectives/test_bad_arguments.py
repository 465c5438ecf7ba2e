"""Arguments that every rank refuses, after which the communicator still works."""

import contextlib

import numpy as np
import pytest

import gpucomm
from gpucomm import BufferTypeError, BufferValueError, UnsupportedError
from tests.support.exporters import export

pytestmark = pytest.mark.mpi


@contextlib.contextmanager
def mpi_error(name):
    from mpi4py import MPI

    with pytest.raises(MPI.Exception) as caught:
        yield
    assert caught.value.Get_error_class() == getattr(MPI, name)


def still_works(comm):
    total = gpucomm.to_device(np.zeros(4, "i4"))
    comm.Allreduce(gpucomm.to_device(np.arange(4, dtype="i4")), total)
    assert total.to_numpy().tolist() == [0, 2, 4, 6]


def refuses_bad_blocks(comm):
    from mpi4py import MPI

    array, room = (gpucomm.to_device(np.zeros(8, "i4")) for _ in range(2))
    ints, huge = [MPI.INT] * 2, 2**62
    for method, spec, error, cause in [
        ("Alltoallv", [array, [4, 5], [0, 4], MPI.INT], BufferValueError, "5 items at byte 16"),
        ("Alltoallv", [array, [1, 1], [0, -1], MPI.INT], BufferValueError, "at byte -4 are past"),
        ("Alltoallv", [array[::2], [2, 3], [0, 2], MPI.INT], BufferValueError, "holds 16 bytes"),
        ("Alltoallv", [array, [1, huge], [0, 1], MPI.INT], BufferValueError, "count .* too large"),
        ("Alltoallv", [array, [1, 1], [0, huge], MPI.INT], BufferValueError, "displacement .* too"),
        ("Alltoall", [array, huge, MPI.BYTE], BufferValueError, "count .* too large"),
        ("Alltoall", [None, 4, MPI.INT], BufferValueError, "is None, but the count is 4"),
        ("Alltoallw", [array], BufferValueError, "2 to 4 items, not 1"),
        ("Alltoallw", [MPI.BOTTOM, ints], BufferValueError, "BOTTOM needs counts"),
        ("Alltoallw", [array, [1, 1], [0, 4], ints[:1]], BufferValueError, "2 datatypes, got 1"),
        ("Alltoallw", [array, [1, 1], [0, 4], ["i", "i"]], BufferTypeError, "datatype, not 'i'"),
    ]:
        with pytest.raises(error, match=cause):
            getattr(comm, method)(spec, [room, ints] if method == "Alltoallw" else room)
    with mpi_error("ERR_TYPE"):
        comm.Alltoall([array, 4, MPI.DATATYPE_NULL], room)
    for counts in ([-1, 9], [huge, huge]):
        with mpi_error("ERR_COUNT"):
            comm.Reduce_scatter(array, room, counts)


def refuses_what_has_no_arithmetic(comm):
    from mpi4py import MPI

    halves = [gpucomm.to_device(np.ones(4, "f2")) for _ in range(2)]
    for op in (MPI.BAND, MPI.MAXLOC):
        with mpi_error("ERR_OP"):
            comm.Allreduce(*halves, op)
    if hasattr(MPI, "FLOAT16_T"):  # from mpi4py 4.1
        comm.Allreduce(*[[array, MPI.FLOAT16_T] for array in halves])
        assert halves[1].to_numpy().tolist() == [2] * 4

    def as_float8(managed):
        managed.tensor.code = 10

    memory = gpucomm.empty(8, "u1")
    small_floats = [export("dlpack", memory.address + offset, 4, "u1") for offset in (0, 4)]
    for array in small_floats:
        array.edit_tensor = as_float8
    with pytest.raises(BufferTypeError, match=r"cannot reduce .* MPI has no arithmetic"):
        comm.Allreduce(*small_floats)


def reports_truncation(comm):
    sent, room = (gpucomm.to_device(np.full(8, fill, "i4")) for fill in (7, 0))
    counts = [3 if rank == comm.rank else 2 for rank in range(2)]
    with mpi_error("ERR_TRUNCATE"):
        comm.Alltoallv([sent, (counts, [0, 4])], [room, ([2, 2], [0, 4])])
    assert not room.to_numpy()[[2, 3, 6, 7]].any()


def test_bad_blocks_and_operations(comm):
    for check in (refuses_bad_blocks, refuses_what_has_no_arithmetic, reports_truncation):
        check(comm)
        still_works(comm)


@pytest.mark.emulator
def test_blocks_on_two_gpus(comm):
    from mpi4py import MPI

    arrays = [gpucomm.empty(4, "i4", device=device) for device in (0, 1)]
    types = [MPI.INT.Create_hindexed([4], [array.address]).Commit() for array in arrays]
    room = [gpucomm.empty(8, "i4"), [4, 4], [0, 16], [MPI.INT] * 2]
    with pytest.raises(UnsupportedError, match="blocks on several GPUs"):
        comm.Alltoallw([MPI.BOTTOM, [1, 1], [0, 0], types], room)
    for datatype in types:
        datatype.Free()
    still_works(comm)
