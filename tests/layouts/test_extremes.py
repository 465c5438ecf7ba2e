"""Datatypes with empty parts, or too large to exist, and more views than the caches hold."""

import numpy as np
import pytest

import gpucomm

pytestmark = pytest.mark.mpi(ranks=1)


def sent_as(comm, spec, length):
    received = np.zeros(length, "i4")
    comm.Sendrecv(spec, 0, 0, received, 0, 0)
    return received.tolist()


def skips_empty_members(comm, array):
    from mpi4py import MPI

    nothing = MPI.INT.Create_contiguous(0)
    for base, spec in ((0, array), (array.address, MPI.BOTTOM)):
        places = [base + 4 * index for index in (5, 0, 2)]
        mixed = MPI.Datatype.Create_struct([2, 3, 1], places, [MPI.INT, nothing, MPI.INT]).Commit()
        assert sent_as(comm, [spec, 1, mixed], 3) == [5, 6, 2]
        mixed.Free()
    nothing.Free()


def refuses_what_cannot_exist(comm, array):
    from mpi4py import MPI

    far_apart = MPI.INT.Create_resized(0, 2**61)
    uneven = MPI.BYTE.Create_indexed([1, 2], [0, 2])
    many = uneven.Create_hvector(2**27, 1, 0)
    irregular = MPI.Datatype.Create_struct([1, 1], [0, 0], [many, MPI.BYTE])
    below_zero = MPI.BYTE.Create_hindexed([1, 1], [array.address, -4096])
    for spec, error, cause in [
        ([array, 16, far_apart], gpucomm.BufferValueError, "16 items .* too large to exist"),
        ([array, 1, irregular], gpucomm.UnsupportedError, f"{2**28} irregular runs"),
        ([MPI.BOTTOM, 1, below_zero], gpucomm.BufferValueError, "outside the address space"),
    ]:
        spec[2].Commit()
        with pytest.raises(error, match=cause):
            comm.Isend(spec, 0)
    for datatype in (far_apart, uneven, many, irregular, below_zero):
        datatype.Free()
    assert not comm.Iprobe()


def outlasts_the_caches(comm, array):
    """A receive stays open while what was worked out for its view and its type is forgotten."""
    from mpi4py import MPI

    host, room = np.arange(8400, dtype="i4"), gpucomm.to_device(np.zeros(8, "i4"))
    receiving = comm.Irecv(room[::2], 0, 1)
    types = [MPI.INT.Create_vector(2, 1, step).Commit() for step in range(2, 4200)]
    for step, datatype in enumerate(types, 2):
        assert sent_as(comm, host[: 2 * step : step], 2) == [0, step]
        assert sent_as(comm, [host, 1, datatype], 2) == [0, step]
    comm.Send(array[1::2], 0, 1)
    receiving.Wait()
    assert room.to_numpy().tolist() == [1, 0, 3, 0, 5, 0, 7, 0]
    for datatype in types:
        datatype.Free()


def test_extreme_datatypes_and_views(comm):
    array = gpucomm.to_device(np.arange(8, dtype="i4"))
    for check in (skips_empty_members, refuses_what_cannot_exist, outlasts_the_caches):
        check(comm, array)
        assert sent_as(comm, array[::-2], 4) == [7, 5, 3, 1]
