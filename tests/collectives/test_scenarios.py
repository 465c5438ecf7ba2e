"""What real programs do with collectives, at their real sizes and with the default settings."""

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import KIB, MIB, Buffer, filled, held, pattern, unintercepted


@pytest.mark.mpi
def test_iallreduce_of_one_element_and_of_64_mib(comm):
    from mpi4py import MPI

    for length in (1, 16 * MIB):
        values = np.arange(1, length + 1, dtype=np.int32)
        array = gpucomm.to_device(values * (comm.rank + 1))
        assert comm.Iallreduce(MPI.IN_PLACE, array).wait() is None
        assert np.array_equal(array.to_numpy(), 3 * values)


@pytest.mark.compact
@pytest.mark.mpi(ranks=3)
def test_a_slow_fill_then_two_iallreduces_and_a_plain_barrier(comm):
    """Rank 0's stream is held until after the barrier, and rank 2 has host buffers."""
    from mpi4py import MPI

    stream, kind = cuda.Stream(), "host" if comm.rank == 2 else "device"
    for sizes in ((8, MIB), (MIB, 8), (8, 8)):
        slow = Buffer(sizes[0], kind, stream=stream)
        quick, results = Buffer(sizes[1], kind), [Buffer(size, kind) for size in sizes]
        slow.write(filled(sizes[0], 1))
        quick.write(filled(sizes[1], 10))

        def start(buffers=(slow, quick), results=results):
            pairs = zip(buffers, results, strict=True)
            return [comm.Iallreduce(sent.array, received.array) for sent, received in pairs]

        MPI.Request.Waitall(start())  # a first use may wait for the whole device
        if comm.rank == 0:
            with held(stream):
                stream.fill(slow.address, 5, slow.size)
                requests = start()
                MPI.COMM_WORLD.Barrier()
                assert not requests[0].Test()
        else:
            requests = start()
            MPI.COMM_WORLD.Barrier()
        # Rank 1 must do its share from inside a plain call.
        if comm.rank != 1:
            MPI.Request.Waitall(requests)
        MPI.COMM_WORLD.Barrier()
        MPI.Request.Waitall(requests)
        results[0].check(filled(sizes[0], 7))
        results[1].check(filled(sizes[1], 30))


@pytest.mark.mpi
def test_streams_are_respected(comm):
    from mpi4py import MPI

    own, other = cuda.Stream(), cuda.Stream()
    for size in (8, 300 * KIB):
        sent, received = Buffer(size, seed=comm.rank, stream=own), Buffer(size, stream=own)
        expected = pattern(size, 0) ^ pattern(size, 1)
        comm.Allreduce(sent.array, received.array, MPI.BXOR)

        # An unrelated stream is not waited for, nor is the array's own on a nosync view.
        with held(other):
            comm.Allreduce(sent.array, received.array, MPI.BXOR)
        received.write(filled(size, 0))
        with held(own):
            comm.nosync().Allreduce(sent.array, received.array, MPI.BXOR)
            received.check(expected)

        # The result comes after what is queued on the receive buffer, and before what follows.
        for comm_view, stream in ((comm, own), (comm.on_stream(other.handle), other)):
            stream.delay(0.03)
            stream.fill(received.address, 0, size)
            comm_view.Allreduce(sent.array, received.array, MPI.BXOR)
            stream.fill(received.address, 9, 1)
            stream.synchronize()
            received.check(np.concatenate([[9], expected[1:]]))

        with other.capturing(), pytest.raises(gpucomm.UnsupportedError, match="capture"):
            comm.on_stream(other.handle).Bcast(sent.array)
        comm.Bcast(sent.array, root=1)
        sent.check_seed(1)


@pytest.mark.mpi
def test_a_request_keeps_its_arguments(comm):
    """A temporary array, a datatype and the communicator are all let go while it is pending."""
    from mpi4py import MPI

    for size in (8, 300 * KIB):
        copy, datatype = comm.Dup(), MPI.BYTE.Create_vector(size, 1, 2).Create_resized(0, 2 * size)
        received = gpucomm.to_device(filled(4 * size, 7))
        request = copy.Iallgather(
            gpucomm.to_device(pattern(size, comm.rank)), [received, 1, datatype.Commit()]
        )
        datatype.Free()
        copy.Free()
        request.Wait()
        content = received.to_numpy()
        assert np.array_equal(content[::2], np.concatenate([pattern(size, 0), pattern(size, 1)]))
        assert (content[1::2] == 7).all()


def transposed(comm, side):
    """Each rank's cube, less a rim of 16, goes from slabs along the last axis to the first."""
    from mpi4py import MPI

    thickness = (side - 32) // comm.size

    def slabs(axis):
        shape = [thickness if each == axis else side - 32 for each in range(3)]
        for rank in range(comm.size):
            start = [16 + rank * thickness * (each == axis) for each in range(3)]
            yield MPI.UINT8_T.Create_subarray([side] * 3, shape, start).Commit()

    sent_types, received_types = list(slabs(2)), list(slabs(0))
    values, expected = pattern(side**3, comm.rank), filled(side**3, 3)
    sent, received = gpucomm.to_device(values), gpucomm.to_device(expected)
    unintercepted(comm).Alltoallw([values, sent_types], [expected, received_types])
    comm.Alltoallw([sent, sent_types], [received, received_types])
    assert np.array_equal(received.to_numpy(), expected)
    return lambda: comm.Alltoallw([sent, sent_types], [received, received_types])


@pytest.mark.compact
@pytest.mark.mpi
def test_alltoallw_over_subarrays_of_a_cube(comm):
    calls = []
    for side in (96, 256):
        again = transposed(comm, side)
        if cuda.EMULATED:
            cuda.reset_counters()
            again()
            counters = cuda.counters()
            assert counters["bytes_d2h"] == counters["bytes_h2d"] == 0
            calls.append(counters["cuLaunchKernel"] + counters["copies_d2d"])
    # The larger has twelve times as many runs.
    assert not calls or calls[1] <= calls[0] <= 12


@pytest.mark.mpi
def test_a_read_only_array_can_only_be_sent(comm):
    sent, received = Buffer(8, seed=comm.rank), Buffer(16)
    frozen = export("jax", sent.address, 8, np.uint8)
    with pytest.raises(gpucomm.BufferAccessError, match="read-only"):
        comm.Allreduce(sent.array, frozen)
    comm.Allgather(frozen, received.array)
    received.check(np.concatenate([pattern(8, 0), pattern(8, 1)]))
    comm.Bcast(frozen if comm.rank == 0 else sent.array)
    sent.check_seed(0)


@pytest.mark.emulator
@pytest.mark.mpi
def test_the_two_buffers_may_be_on_different_devices(comm):
    for length in (2, 100 * KIB):
        values = np.arange(2 * length, dtype=np.int32)
        sent = gpucomm.to_device(values * (comm.rank + 1), device=comm.rank)
        received = gpucomm.to_device(np.zeros_like(values), device=1 - comm.rank)
        comm.Allreduce(sent, received[::-1])
        assert np.array_equal(received.to_numpy(), 3 * values[::-1])
        comm.Iallgather(sent[::2], received).Wait()
        assert np.array_equal(received.to_numpy(), np.concatenate([values[::2], 2 * values[::2]]))
