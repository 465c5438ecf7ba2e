"""Datatypes that are nested deeper than Python can recurse."""

import numpy as np
import pytest

import gpucomm

pytestmark = pytest.mark.mpi


def nested(depth):
    """A type of that depth, and the indices of the ints that it takes."""
    from mpi4py import MPI

    datatype, indices = MPI.INT, [0]
    for level in range(depth):
        inner = datatype
        if level % 20 == 0:
            indices = [*indices, indices[-1] + 2 + level % 3]
            datatype = MPI.Datatype.Create_struct([1, 1], [0, 4 * indices[-1]], [inner, MPI.INT])
        elif level % 2:
            datatype = inner.Create_contiguous(1)
        else:
            datatype = inner.Create_resized(0, inner.extent)
        if level:
            inner.Free()
    return datatype.Commit(), indices


@pytest.mark.parametrize("depth", [500, 1000])
def test_a_deep_datatype_travels(comm, depth):
    from mpi4py import MPI

    datatype, indices = nested(depth)
    peer, values = 1 - comm.rank, np.arange(1, indices[-1] + 2, dtype="i4")
    expected = np.zeros_like(values)
    expected[indices] = values[indices]
    for place, read in ((np.array, np.array), (gpucomm.to_device, gpucomm.DeviceArray.to_numpy)):
        sent, received = place(values * (comm.rank + 1)), place(0 * values)
        comm.Sendrecv([sent, 1, datatype], peer, 0, [received, 1, datatype], peer)
        assert (read(received) == expected * (peer + 1)).all()
        received = place(expected * comm.rank)
        comm.Bcast([received, 1, datatype], 1)
        assert (read(received) == expected).all()
        gathered = place(np.zeros((2, len(indices)), "i4"))
        comm.Allgather([sent, 1, datatype], gathered)
        assert (read(gathered) == np.outer([1, 2], values[indices])).all()
    datatype.Free()

    inner, indices = nested(depth - 1)
    absolute, packed = inner.Create_hindexed([1], [sent.address]).Commit(), 0 * values[indices]
    comm.Sendrecv([MPI.BOTTOM, 1, absolute], peer, 0, packed, peer)
    assert (packed == values[indices] * (peer + 1)).all()
    absolute.Free()
    inner.Free()


def test_a_datatype_beyond_the_stated_depth_is_refused(comm):
    datatype, indices = nested(1001)
    for array in (np.zeros(indices[-1] + 1, "i4"), gpucomm.empty(indices[-1] + 1, "i4")):
        with pytest.raises(gpucomm.UnsupportedError, match="nested more than 1000 deep"):
            comm.Isend([array, 1, datatype], comm.rank)
    datatype.Free()
    assert not comm.Iprobe(comm.rank)
