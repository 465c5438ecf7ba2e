"""What `wrap` refuses, and jobs in which ranks lack a driver."""

import pytest

import gpucomm
from tests.mpi4py_programs.checks import mpi_error, pass_round

# Settings are read when gpucomm is imported, which here follows the start of MPI.
ON_RANK_1 = """
        import os
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            os.environ[{!r}] = {!r}
        import gpucomm, pytest
        from tests.mpi4py_programs.checks import pass_round
"""


@pytest.mark.mpi(ranks=1)
def test_wrong_objects():
    from mpi4py import MPI

    for wrong in (None, MPI.COMM_WORLD.handle, MPI.GROUP_EMPTY, MPI.Comm):
        with pytest.raises(TypeError, match=f"communicator, not {type(wrong).__name__}"):
            gpucomm.wrap(wrong)
    with mpi_error(MPI.ERR_COMM):
        gpucomm.wrap(MPI.COMM_NULL)
    pass_round(gpucomm.wrap(MPI.Comm(MPI.COMM_WORLD)))


@pytest.mark.mpi(launches_itself=True)
def test_mpi_must_be_running(jobs):
    jobs.check(
        """
        import mpi4py, gpucomm, pytest
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        from tests.mpi4py_programs.checks import pass_round

        def check_refused(text):
            with pytest.raises(gpucomm.GpucommError, match=text):
                gpucomm.wrap(MPI.COMM_WORLD)

        check_refused("call MPI.Init_thread")
        MPI.Init()
        pass_round(gpucomm.wrap(MPI.COMM_WORLD))
        assert MPI.COMM_WORLD.allreduce(1) == 2
        MPI.Finalize()
        check_refused("finalised")
        """,
        runner="mpi4py",
    )


@pytest.mark.mpi(launches_itself=True)
def test_inline_limits_must_agree(jobs):
    jobs.check(
        ON_RANK_1.format("GPUCOMM_INLINE_LIMIT", "16K")
        + """
        with pytest.raises(gpucomm.GpucommError, match="INLINE_LIMIT.* 16384 on rank 1"):
            gpucomm.wrap(MPI.COMM_WORLD)
        assert MPI.COMM_WORLD.allreduce(1) == 2
        pass_round(gpucomm.wrap(MPI.COMM_SELF))
        """,
        runner="mpi4py",
    )


@pytest.mark.mpi(launches_itself=True)
def test_a_job_with_no_driver_needs_no_threads(jobs):
    jobs.check(
        """
        import mpi4py
        mpi4py.rc.threads = False
        import gpucomm
        from mpi4py import MPI
        from tests.mpi4py_programs.checks import pass_round
        from tests.support.messages import RTS_SIZE, Buffer

        world = gpucomm.wrap(MPI.COMM_WORLD)
        late, request = world.Idup()
        MPI.Request.Waitall([request])
        for comm in (late, world.Dup(), world.Split(), world.Create_cart([2])):
            pass_round(comm, "host")
            peer, status = 1 - comm.rank, MPI.Status()
            sent, received = Buffer(RTS_SIZE, "host", seed=1), Buffer(RTS_SIZE, "host")
            requests = [comm.Send_init(sent.array, peer), comm.Recv_init(received.array, peer)]
            requests[0].Start()
            assert comm.Probe(status=status) and status.count == RTS_SIZE
            MPI.Prequest.Startall(requests[1:])
            MPI.Request.Waitall(requests)
            received.check_seed(1)
            MPI.Request.Waitall([comm.Isendrecv(sent.array, peer, 0, received.array)])
            assert comm.sendrecv(comm.rank, peer) == peer
            for each in (*requests, comm):
                each.Free()
        assert gpucomm.stats()["communicators"] == {"open": 1, "closing": 0}
        """,
        runner="mpi4py",
        GPUCOMM_DRIVER="none",
    )


@pytest.mark.mpi(launches_itself=True)
def test_a_rank_with_no_driver_talks_to_one_with_devices(jobs):
    jobs.check(
        ON_RANK_1.format("GPUCOMM_DRIVER", "none")
        + """
        from tests.support.messages import SIZES, Buffer, swap

        world = gpucomm.wrap(MPI.COMM_WORLD)
        assert gpucomm.cuda.available() == (world.rank == 0)
        kind = ("device", "host")[world.rank]
        for comm in (world, world.Dup()):
            for size in SIZES:
                received = Buffer(size, kind)
                swap(comm, Buffer(size, kind, seed=comm.rank), received)
                received.check_seed(1 - comm.rank)
        pass_round(world.Split(world.rank), kind)
        """,
        runner="mpi4py",
    )
