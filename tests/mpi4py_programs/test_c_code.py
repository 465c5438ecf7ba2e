"""C code on a wrapped handle. mpi4py's original methods stand for it: they only call MPI."""

import time

import numpy as np
import pytest

import gpucomm
from tests.mpi4py_programs.checks import pass_round
from tests.support.messages import MIB, SIZES, Buffer, swap, unintercepted


@pytest.mark.compact
@pytest.mark.mpi(ranks=3)
def test_a_plain_view_matches_collectives_and_constructors_from_c(comm):
    from mpi4py import MPI

    for in_c in range(comm.size):
        mine = unintercepted(comm) if comm.rank == in_c else MPI.COMM_WORLD.plain()
        for size in (1, MIB):
            values = np.full(size, comm.rank + 1.0)
            mine.Bcast(values, root=2)
            mine.Allreduce(MPI.IN_PLACE, values)
            mine.Iallreduce(MPI.IN_PLACE, values).Wait()
            assert (values == 27).all()
        assert mine.allgather(comm.rank) == [0, 1, 2] and mine.allreduce(1) == 3
        duplicate, request = mine.Idup()
        request.Wait()
        for made in (duplicate, mine.Dup(), mine.Split(), mine.Create_cart([3])):
            assert not isinstance(made, gpucomm.Comm)
            unintercepted(made).Barrier() if comm.rank == in_c else made.Barrier()
            pass_round(gpucomm.wrap(made))
            made.Free()
        pass_round(comm)
    buffer = Buffer(MIB, "host", seed=1) if comm.rank == 0 else Buffer(MIB)
    (unintercepted(comm) if comm.rank == 0 else comm.plain()).Bcast(buffer.array)
    buffer.check_seed(1)


@pytest.mark.mpi
def test_host_messages_to_and_from_c_match(comm):
    mine = unintercepted(comm) if comm.rank else comm.plain()
    for size in SIZES:
        received = Buffer(size, "host")
        swap(mine, Buffer(size, "host", seed=comm.rank), received)
        received.check_seed(1 - comm.rank)


RECEIVES = {
    "blocking": "in_c.Recv(room, 0)",
    "nonblocking": "in_c.Irecv(room, 0).Wait()",
    "posted before the wrap": "early.Wait()",
    "beside receives of gpucomm's": (
        "kept = comm.Irecv(room[:8], 0, 9), comm.Recv_init(room[8:24:2], 0, 8); "
        "in_c.Recv(room[24:], 0)"
    ),
}


@pytest.mark.compact
@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize("receive", RECEIVES)
@pytest.mark.needs("a progress thread")
def test_a_receive_that_takes_an_announcement_ends_the_job(jobs, receive):
    """No setting shortens the wait: GPUCOMM_ANSWER_TIMEOUT is longer than the test."""
    script = jobs.write(
        "program.py",
        f"""
        import time, gpucomm, numpy as np
        from mpi4py import MPI
        from tests.support.messages import MIB, Buffer, unintercepted

        room = np.zeros(2 * MIB, "u1")
        if MPI.COMM_WORLD.rank == 1 and "early" in {RECEIVES[receive]!r}:
            early = MPI.COMM_WORLD.Irecv(room, 0)
        comm = gpucomm.wrap(MPI.COMM_WORLD)
        if comm.rank == 0:
            request = comm.Isend(Buffer(MIB).array, 1, 5)
        else:
            in_c = unintercepted(comm)
            {RECEIVES[receive]}
        time.sleep(50)
        """,
    )
    start = time.monotonic()
    outcome = jobs.launch(script, GPUCOMM_ANSWER_TIMEOUT="600")
    assert outcome.status != 0 and time.monotonic() - start < 50
    cause = "rank 1 received a device message of 1048576 bytes (from rank 0, with tag 5) outside"
    assert cause in outcome.errors and "comm.plain().Dup()" in outcome.errors
