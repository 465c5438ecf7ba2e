"""`gpucomm.bundle`: a message or a collective on it does what it would on the joined arrays."""

import gc
import itertools
import weakref

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import KIB, Buffer, filled, held


class Bundled:
    """Random arrays with `length` elements in all, in allocations with guards between them."""

    def __init__(self, random, place, length):
        cuts = np.sort(random.integers(0, length + 1, random.integers(0, 7)))
        self.wholes, self.selections = [], []
        for size in np.diff([0, *cuts, length]).tolist():
            step = int(random.choice([1, 1, 1, 2, -1]))
            room = size * abs(step)
            self.wholes.append(place(np.full(room + 2, -1, "i4")))
            self.selections.append(slice(1, room + 1, step) if step > 0 else slice(room, 0, step))
        self.place = place

    def holding(self, values):
        start = 0
        for index, selection in enumerate(self.selections):
            whole = np.full(self.wholes[index].shape, -1, "i4")
            size = len(whole[selection])
            whole[selection], start = values[start : start + size], start + size
            self.wholes[index] = self.place(whole)
        return gpucomm.bundle(
            whole[selection] for whole, selection in zip(self.wholes, self.selections, strict=True)
        )

    def values(self):
        parts = []
        for whole, selection in zip(self.wholes, self.selections, strict=True):
            copy = whole.copy() if self.place is np.array else whole.to_numpy()
            parts.append(copy[selection].copy())
            copy[selection] = -1
            assert (copy == -1).all(), "a gap was written"
        return np.concatenate(parts)


def calls(comm, length):
    from mpi4py import MPI

    peer, half = 1 - comm.rank, length // 2

    def persistent(sent, received):
        requests = [comm.Recv_init(received, peer), comm.Send_init(sent, peer)]
        gpucomm.Prequest.Startall(requests)
        gpucomm.Request.Waitall(requests)
        for request in requests:
            request.Free()

    def in_place(_, received):
        request = comm.Allreduce_init(MPI.IN_PLACE, received)
        request.Start()
        request.Wait()
        request.Free()

    return [
        lambda sent, received: comm.Sendrecv(sent, peer, 0, received),
        lambda sent, received: comm.Sendrecv([sent, half, MPI.INT], peer, 0, received),
        lambda _, received: comm.Sendrecv_replace(received, peer),
        persistent,
        in_place,
        lambda _, received: comm.Bcast(received, root=1),
        lambda sent, received: comm.Iallreduce(sent, received, MPI.MAX).Wait(),
        lambda sent, received: comm.Scan(sent, received),
        lambda sent, received: comm.Alltoall(sent, received),
        lambda sent, received: comm.Allgatherv(
            [sent, half], [received, [half] * 2, [half, 0], "i"]
        ),
    ]


@pytest.mark.compact
@pytest.mark.mpi(env={"GPUCOMM_SEGMENT_SIZE": "16KiB"})
def test_it_is_its_arrays_joined(comm):
    random = np.random.default_rng(comm.rank)
    for length in (2, 600, 2000, 50_000) * 2:
        for number, call in enumerate(calls(comm, length)):
            place = [gpucomm.to_device, gpucomm.to_device, np.array][random.integers(3)]
            sent, received = (Bundled(random, place, length) for _ in range(2))
            values, expected = random.integers(0, 1000, (2, length), "i4")
            call(sent.holding(values), received.holding(expected))
            call(values, expected)
            assert np.array_equal(received.values(), expected), (length, number)
            assert np.array_equal(sent.values(), values)


@pytest.mark.mpi
def test_it_comes_after_every_arrays_stream_and_holds_none_of_them_up(comm):
    from mpi4py import MPI

    streams = [cuda.Stream() for _ in range(3)]
    for size in (8, 100 * KIB):
        buffers = [
            Buffer(size, stream=stream, framework=framework)
            for stream, framework in zip(streams, ("cai", "cupy", "dlpack"), strict=True)
        ]
        bundle = gpucomm.bundle(buffer.array for buffer in buffers)
        comm.Allreduce(MPI.IN_PLACE, bundle)
        for slow, stream in zip(buffers, streams, strict=True):
            for buffer in buffers:
                buffer.write(filled(size, 1))
            with held(stream):
                stream.fill(slow.address, 5, size)
                request = comm.Iallreduce(MPI.IN_PLACE, bundle)
                for other in set(streams) - {stream}:
                    other.synchronize()
                assert not request.Test()
            request.Wait()
            for buffer in buffers:
                buffer.check(filled(size, 10 if buffer is slow else 2))
    with streams[1].capturing(), pytest.raises(gpucomm.UnsupportedError, match="capture"):
        comm.Bcast(gpucomm.bundle(buffer.array for buffer in buffers[:2]))


@pytest.mark.mpi(ranks=1)
def test_a_request_keeps_the_arrays_alive(comm):
    arrays = [np.arange(3), np.arange(5000)]
    alive, received = weakref.ref(arrays[1]), np.zeros(5003, int)
    request = comm.Issend(gpucomm.bundle(arrays), 0)
    del arrays
    gc.collect()
    assert alive() is not None
    comm.Recv(received)
    request.Wait()
    assert received.tolist() == [*range(3), *range(5000)]


@pytest.mark.emulator
@pytest.mark.mpi(ranks=1)
def test_what_cannot_be_one_buffer_is_refused(comm):
    from mpi4py import MPI

    floats = gpucomm.to_device(np.zeros(4, "f4"))
    for arrays, error, text in (
        ([floats, gpucomm.empty(4, "f8")], TypeError, "0 is float32 and number 1 is float64"),
        ([floats, gpucomm.empty(4, "f4", device=1)], ValueError, "device 0 and number 1 is on dev"),
        ([floats, np.zeros(4, "f4")], ValueError, "number 1 is in host memory"),
        ([floats, None], TypeError, "number 1 of the bundle: .* 'NoneType' is not an array"),
        ([gpucomm.bundle([floats])], TypeError, "only the buffer of a message"),
        (floats, TypeError, "not one array"),
        ([], ValueError, "got none"),
        (itertools.repeat(floats), ValueError, "1 to 65536 arrays, and got more"),
    ):
        with pytest.raises(error, match=text) as caught:
            gpucomm.bundle(arrays)
        assert isinstance(caught.value, gpucomm.GpucommError)

    twice, frozen = gpucomm.bundle([floats, floats[1:]]), np.broadcast_to(np.zeros(1), 1)
    many = gpucomm.bundle([floats, gpucomm.empty(1 << 22, "f4")[::2]])
    for call, text in (
        (lambda: comm.Irecv(twice), "arrays overlap"),
        (lambda: comm.Irecv(gpucomm.bundle([np.zeros(1), frozen])), "number 1 .*read-only"),
        (lambda: comm.Isend([twice, 1, 1, MPI.FLOAT], 0), "cannot apply to a bundle"),
        (lambda: comm.Isend(many, 0), "2097153 separate runs"),
        (lambda: gpucomm.share(twice), "only the buffer of a message"),
    ):
        with pytest.raises(gpucomm.GpucommError, match=text):
            call()


@pytest.mark.parametrize("env", [{}, {"GPUCOMM_DRIVER": "none"}], ids=["driver", "none"])
@pytest.mark.mpi
def test_host_arrays_that_lie_end_to_end_or_are_in_both_buffers(comm, env):
    from mpi4py import MPI

    whole = np.ones(6)
    adjacent = gpucomm.bundle([whole[:2], whole[2:]])
    request = comm.Allreduce_init(MPI.IN_PLACE, adjacent)
    request.Start()
    request.Wait()
    request.Free()
    assert whole.tolist() == [2] * 6
    with pytest.raises(gpucomm.BufferAccessError, match="cannot apply to a bundle"):
        comm.Isend([adjacent, 1, 1, MPI.DOUBLE], 0)

    rows = np.arange(8 * 50_000.0).reshape(8, -1) * (1 + comm.rank)
    expected = rows[[0, 7]] * (2 - comm.rank) / (1 + comm.rank)
    sent, received = gpucomm.bundle([rows[0], rows[7]]), gpucomm.bundle([rows[7], rows[3]])
    comm.Sendrecv(sent, 1 - comm.rank, 0, received)
    assert np.array_equal(rows[[7, 3]], expected)
    if env:
        with pytest.raises(gpucomm.UnsupportedError, match="take no bundle"):
            comm.Alltoallv(sent, received)
