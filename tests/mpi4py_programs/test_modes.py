"""The send modes, and Isendrecv."""

import time

import numpy as np
import pytest

from tests.mpi4py_programs.checks import KINDS, attached_buffer, mpi_error, summary
from tests.support import cuda
from tests.support.messages import (
    INLINE,
    MIB,
    RTS_SIZE,
    SMALL_AND_LARGE,
    Buffer,
    eventually,
    held,
    warm_up,
)

SIZES = (0, 8, RTS_SIZE, INLINE, INLINE + 1, MIB + 3)


@pytest.mark.mpi
def test_every_mode_delivers(comm):
    from mpi4py import MPI

    peer, status = 1 - comm.rank, MPI.Status()
    for name in ("Bsend", "Ssend", "Rsend", "Ibsend", "Issend", "Irsend"):
        for size in SIZES:
            sent, received = Buffer(size, seed=size), [Buffer(size, kind) for kind in KINDS]
            requests = [comm.Irecv(buffer.array, peer, 3) for buffer in received]
            comm.Barrier()
            with attached_buffer(2 * (size + MPI.BSEND_OVERHEAD) + 64):
                for request, buffer in zip(requests, received, strict=True):
                    if sending := getattr(comm, name)(buf=sent.array, dest=peer, tag=3):
                        sending.Wait()
                    request.Wait(status)
                    assert summary(status) == (peer, 3, size)
                    buffer.check_seed(size)


@pytest.mark.mpi
def test_a_synchronous_send_waits_for_its_receive(comm):
    peer = 1 - comm.rank
    sizes = (0, 8, INLINE, MIB)
    for kind in KINDS:
        requests = [comm.Issend(Buffer(size, kind, seed=1).array, peer) for size in sizes]
        comm.Probe(peer)
        time.sleep(0.05)
        assert not any(request.Test() for request in requests)
        comm.Barrier()
        for size, request in zip(sizes, requests, strict=True):
            received = Buffer(size)
            comm.Recv(received.array, peer)
            received.check_seed(1)
            request.Wait()
        comm.Barrier()


@pytest.mark.mpi
def test_a_buffered_send_needs_no_receive_but_needs_room(comm):
    from mpi4py import MPI

    peer = 1 - comm.rank
    with attached_buffer(3 * MIB):
        for size in SIZES:
            sent = Buffer(size, seed=1)
            comm.Bsend(sent.array, peer)
            comm.Ibsend(sent.array, peer).Wait()
            sent.write(np.zeros(size, np.uint8))
        comm.Barrier()
        for size in SIZES:
            for kind in KINDS:
                received = Buffer(size, kind)
                comm.Recv(received.array, peer)
                received.check_seed(1)
        # Last, because Open MPI delivers nothing more to that rank after this error.
        with pytest.raises(MPI.Exception) as plain:
            MPI.COMM_WORLD.Dup().Bsend(Buffer(4 * MIB, "host").array, peer)
        with mpi_error(plain.value.Get_error_class()):
            comm.Dup().Bsend(Buffer(4 * MIB).array, peer)


@pytest.mark.mpi
def test_no_mode_overtakes_a_send_that_waits_for_its_stream(comm):
    from mpi4py import MPI

    stream, peer = cuda.Stream(), 1 - comm.rank
    warm_up(comm, *SMALL_AND_LARGE)
    cases = [(name, kind) for name in ("Ibsend", "Issend", "Isend") for kind in KINDS]
    sent = [Buffer(100, kind, seed=seed) for seed, (_, kind) in enumerate(cases)]
    first = Buffer(100, seed=99, stream=stream)
    with attached_buffer(MIB):
        with held(stream):
            requests = [comm.Ibsend(first.array, peer)]
            for (name, _), buffer in zip(cases, sent, strict=True):
                requests.append(getattr(comm, name)(buffer.array, peer))
        for seed in (99, *range(len(cases))):
            received = Buffer(100)
            comm.Recv(received.array, peer)
            received.check_seed(seed)
        MPI.Request.Waitall(requests)


@pytest.mark.mpi
def test_isendrecv_has_the_receives_status(comm):
    from mpi4py import MPI

    peer = 1 - comm.rank
    for size in SIZES:
        for source_kind in KINDS:
            for target_kind in KINDS:
                sent, received = Buffer(size, source_kind, seed=1), Buffer(size + 5, target_kind)
                request = comm.Isendrecv(sent.array, peer, comm.rank, recvbuf=received.array)
                early, statuses = MPI.Status(), []
                eventually(lambda request=request, early=early: request.Get_status(early))
                MPI.Request.Waitall([request], statuses)
                assert summary(early) == summary(statuses[0]) == (peer, peer, size)
                received.check(sent.read())

    # The ends of a chain.
    sent, received, status = Buffer(MIB, seed=2), Buffer(MIB), MPI.Status()
    dest, source = [(1, MPI.PROC_NULL), (MPI.PROC_NULL, 0)][comm.rank]
    comm.Isendrecv(sent.array, dest, 4, received.array, source).Wait(status)
    assert summary(status) == [(MPI.PROC_NULL, MPI.ANY_TAG, 0), (0, 4, MIB)][comm.rank]
    received.check(sent.read() if comm.rank else [])
