"""A job with no driver has no private communicator, so its collectives go ways of their own."""

import numpy as np
import pytest


def object_collectives(ring):
    rank, peers = ring.rank, [(ring.rank - 1) % 3, (ring.rank + 1) % 3]
    assert ring.bcast([rank], 1) == [1]
    assert ring.gather(rank, 2) == ([0, 1, 2] if rank == 2 else None)
    assert ring.scatter("abc" if rank == 1 else None, 1) == "abc"[rank]
    assert ring.allgather(rank) == [0, 1, 2]
    assert ring.alltoall([(rank, to) for to in range(3)]) == [(by, rank) for by in range(3)]
    assert ring.reduce(rank + 1, max, 1) == (3 if rank == 1 else None)
    assert ring.allreduce([rank]) == [0, 1, 2]
    assert ring.scan([rank]) == list(range(rank + 1))
    assert ring.exscan([rank]) == (list(range(rank)) or None)
    assert ring.neighbor_allgather(rank) == peers
    assert ring.neighbor_alltoall([(rank, to) for to in peers]) == [(by, rank) for by in peers]


def in_every_form(ring, name, sent, room, expected):
    def persistent(*buffers):
        request = getattr(ring, f"{name}_init")(*buffers)
        request.Start()
        request.Wait()
        request.Free()

    def nonblocking(*buffers):
        getattr(ring, f"I{name.lower()}")(*buffers).Wait()

    for form in (getattr(ring, name), nonblocking, persistent):
        room[0][...] = -1
        try:
            form(sent, room if len(room) > 1 else room[0])
        except NotImplementedError:
            assert form is persistent and not has_persistent_collectives(ring)
        else:
            assert room[0].tolist() == expected, (name, form)


def has_persistent_collectives(ring):
    from mpi4py import MPI

    try:
        MPI.Intracomm(ring).Barrier_init().Free()
    except NotImplementedError:
        return False
    return True


def buffer_collectives(ring):
    from mpi4py import MPI

    rank, left, right = ring.rank, (ring.rank - 1) % 3, (ring.rank + 1) % 3
    own, room = np.arange(3, dtype="i4") + 10 * rank, np.empty(3, "i4")
    ones, ints = [1] * 3, [MPI.INT] * 3
    column = [20 + rank, 10 + rank, rank]
    crossed = [10 * right, -1, 10 * left + 1]
    for name, sent, layout, expected in [
        ("Allgatherv", own[:1], [ones, [2, 1, 0], MPI.INT], [20, 10, 0]),
        ("Alltoallv", own, [ones, [2, 1, 0], MPI.INT], column),
        ("Alltoallw", [own, ones, [0, 4, 8], ints], [ones, [8, 4, 0], ints], column),
        ("Neighbor_allgather", own[:1], [1, MPI.INT], [10 * left, 10 * right, -1]),
        ("Neighbor_allgatherv", own[:1], [[1, 1], [2, 0], MPI.INT], [10 * right, -1, 10 * left]),
        ("Neighbor_alltoall", own[:2], [1, MPI.INT], [10 * left + 1, 10 * right, -1]),
        ("Neighbor_alltoallv", own[:2], [[1, 1], [2, 0], MPI.INT], crossed),
        (
            "Neighbor_alltoallw",
            [own, [1, 1], [0, 4], ints[:2]],
            [[1, 1], [8, 0], ints[:2]],
            crossed,
        ),
    ]:
        in_every_form(ring, name, sent, [room, *layout], expected)

    ring.Gatherv(own[:1], [room, ones, [2, 1, 0], MPI.INT], 1)
    assert rank != 1 or room.tolist() == [20, 10, 0]
    ring.Scatterv([own, ones, [2, 1, 0], MPI.INT], room[:1], 1)
    assert room[0] == 12 - rank


def buffers_that_need_a_copy(ring):
    """MPI itself takes neither strided views nor 16-bit floats."""
    rank = ring.rank
    for dtype, step in (("i4", 2), ("f2", 1), ("f2", 2)):
        own, room = np.full(3 * step, rank + 1, dtype)[::step], np.zeros(3 * step, dtype)[::step]
        in_every_form(ring, "Allgather", own[:1], [room], [1, 2, 3])
        in_every_form(ring, "Alltoall", own, [room], [1, 2, 3])
        in_every_form(ring, "Allreduce", own, [room], [6, 6, 6])
        ring.Sendrecv_replace(own, (rank + 1) % 3, source=(rank - 1) % 3)
        assert own.tolist() == [(rank - 1) % 3 + 1] * 3


def matched_receives(ring):
    """Both through the wrapped probe, and on a message that a plain probe has matched."""
    from mpi4py import MPI

    import gpucomm

    left, right = (ring.rank - 1) % 3, (ring.rank + 1) % 3
    own = np.full(2, ring.rank)
    for prober in (ring, MPI.Intracomm(ring)):

        def matched(tag, prober=prober):
            message = (prober.mprobe if tag < 2 else prober.Mprobe)(left, tag)
            return message if prober is ring else gpucomm.Message(message)

        sends = [ring.isend([ring.rank, tag], right, tag) for tag in (0, 1)]
        sends += [ring.Isend(own, right, tag) for tag in (2, 3)]
        assert matched(1).irecv().wait() == [left, 1]
        assert matched(0).recv() == [left, 0]
        rooms = np.full((2, 2), -1)
        matched(3).Irecv(rooms[0]).Wait()
        matched(2).Recv(rooms[1])
        assert (rooms == left).all()
        MPI.Request.Waitall(sends)


@pytest.mark.mpi(ranks=3, env={"GPUCOMM_DRIVER": "none"})
def test_collectives_and_matched_receives(comm):
    ring = comm.Create_cart([3], [True])
    object_collectives(ring)
    buffer_collectives(ring)
    buffers_that_need_a_copy(ring)
    matched_receives(ring)
    ring.Free()
