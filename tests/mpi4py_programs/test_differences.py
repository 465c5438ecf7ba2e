"""Differences that docs/from-mpi4py.md lists: none loses a message or hangs."""

import pytest

from tests.mpi4py_programs.checks import mpi_error
from tests.support.messages import MIB, RTS_SIZE, Buffer, unintercepted


@pytest.mark.mpi
def test_what_a_probe_keeps_and_a_start_after_free(comm):
    from mpi4py import MPI

    peer = 1 - comm.rank
    requests = [
        comm.Isend(Buffer(8, "host", seed=0).array, peer, 0),
        comm.Issend(Buffer(RTS_SIZE, "host", seed=1).array, peer, 1),
    ]
    comm.Probe(peer, 1)
    MPI.Request.Waitall(requests)
    assert not unintercepted(comm).Iprobe()
    message, first, second = comm.Mprobe(peer, 1), Buffer(8), Buffer(RTS_SIZE)
    assert message.handle == MPI.MESSAGE_NULL.handle
    message.Recv(second.array)
    comm.Recv(first.array)
    first.check_seed(0)
    second.check_seed(1)
    comm.Barrier()

    made = comm.Dup()
    request = made.Send_init(Buffer(MIB).array, peer)
    made.Free()
    with mpi_error(MPI.ERR_COMM):
        request.Start()
    request.Free()


@pytest.mark.mpi(launches_itself=True)
def test_mpi_that_gpucomm_did_not_start(jobs):
    jobs.check(
        """
        import mpi4py, gpucomm, pytest
        mpi4py.rc.initialize = False
        from mpi4py.MPI import Init_thread  # before gpucomm replaces it
        from gpucomm import MPI
        from tests.mpi4py_programs.checks import pass_round

        def check_host_only(comm):
            pass_round(comm, "host")
            pass_round(comm, is_wrapped=False)

        session = None
        # On Intel MPI a session counts as Init. MPICH 4.3 crashes in Finalize after one.
        vendor, version = MPI.get_vendor()
        is_unfit = vendor == "Intel MPI" or (vendor, version[:2]) == ("MPICH", (4, 3))
        if MPI.Get_version() >= (4, 0) and not is_unfit:
            session = MPI.Session.Init(MPI.Info.Create({"thread_level": "MPI_THREAD_MULTIPLE"}))
            group = MPI.Group.Create_from_session_pset(session, "mpi://WORLD")
            comm = MPI.Intracomm.Create_from_group(group)
            check_host_only(comm)
            comm.Free()
            group.Free()

        Init_thread()
        check_host_only(MPI.COMM_WORLD)
        gpucomm.wrap(MPI.COMM_WORLD)
        pass_round(MPI.COMM_WORLD)
        pass_round(MPI.COMM_WORLD.Split())
        if session:
            session.Finalize()
        MPI.Finalize()
        """,
        runner="mpi4py",
    )
