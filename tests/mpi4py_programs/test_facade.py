"""`from gpucomm import MPI`. A test that takes `comm` without using it does so to share a job."""

import abc
import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import gpucomm
from tests.mpi4py_programs.checks import KINDS, mpi_error, pass_round
from tests.mpi4py_programs.conftest import ROOT
from tests.support.messages import MIB, SMALL_AND_LARGE, Buffer

CLASSES = """
    Comm Intracomm Intercomm Topocomm Cartcomm Graphcomm Distgraphcomm Request Prequest Message
""".split()  # noqa: SIM905


@pytest.mark.mpi
def test_the_module_and_its_constants_are_mpi4pys(comm):
    from mpi4py import MPI as plain

    from gpucomm import MPI

    assert MPI is plain
    for name in ("COMM_WORLD", "COMM_SELF"):
        comm = getattr(MPI, name)
        assert type(comm) is MPI.Intracomm
        assert repr(comm).startswith("<mpi4py.MPI.Intracomm object")
        assert comm is pickle.loads(pickle.dumps(comm)) is copy.deepcopy(comm)
        assert comm is MPI.COMM_WORLD.bcast(comm)
        comm.free()
        with mpi_error(MPI.ERR_COMM):
            comm.Free()
        pass_round(comm)
    for view in (MPI.Intracomm(MPI.COMM_WORLD), gpucomm.wrap(plain.COMM_WORLD)):
        again = pickle.loads(pickle.dumps(view))
        assert type(again) is type(view)
        pass_round(again)
    with pytest.raises(ValueError, match="cannot serialize"):
        pickle.dumps(MPI.COMM_WORLD.Dup())
    for kind in (MPI.Cartcomm, gpucomm.Cartcomm, gpucomm.Request):
        assert pickle.loads(pickle.dumps(kind)) is kind
    for method in (MPI.Comm.Send, MPI.Request.Wait, MPI.File.Read, MPI.Detach_buffer, MPI.Init):
        assert pickle.loads(pickle.dumps(method)) is method


@pytest.mark.mpi
def test_an_object_on_a_wrapped_handle_is_an_instance_of_gpucomms_class(comm):
    from gpucomm import MPI

    def objects(world):
        alone = world.Split(world.rank)
        return [
            world.Dup(),
            world.Create(world.Get_group()),
            world.Create_cart([2]),
            world.Create_graph([1, 2], [1, 0]),
            world.Create_dist_graph_adjacent([], []),
            alone.Create_intercomm(0, world, 1 - world.rank),
        ]

    never_wrapped = comm.plain().Dup()
    for ours, theirs in zip(objects(MPI.COMM_WORLD), objects(never_wrapped), strict=True):
        assert type(ours) is type(theirs)
        for name in CLASSES:
            expected = isinstance(theirs, getattr(MPI, name))
            for value in (ours, gpucomm.wrap(ours)):
                assert isinstance(value, getattr(MPI, name)) == expected, (value, name)
                assert isinstance(value, getattr(gpucomm, name)) == expected, (value, name)
        assert not isinstance(theirs, gpucomm.Comm)

    for name in CLASSES:
        subclass = type("Mine", (getattr(gpucomm, name),), {})
        assert isinstance(subclass(), subclass)
        assert isinstance(subclass(), getattr(MPI, name))
        for value in (getattr(gpucomm, name)(), getattr(MPI, name)(), MPI.COMM_WORLD):
            assert not isinstance(value, subclass)


@pytest.mark.mpi
def test_subclasses_copies_and_unbound_methods(comm):

    from gpucomm import MPI

    class Counting(MPI.Intracomm, abc.ABC):
        calls = 0

        def Sendrecv(self, *arguments):
            self.calls += 1
            (MPI.Comm if self.calls % 2 else MPI.Intracomm).Sendrecv(self, *arguments)

    world, peer = MPI.COMM_WORLD, 1 - MPI.COMM_WORLD.rank
    for comm in (Counting(world), Counting(world).Dup(), Counting(world).nosync()):
        pass_round(comm)
        assert isinstance(comm, Counting) and comm.calls == 2
    for comm in (
        MPI.Comm(world),
        MPI.Comm(world).Dup(),
        gpucomm.Intracomm(world),
        MPI.Comm.fromhandle(world.handle),
        MPI.Intracomm.f2py(world.py2f()),
        MPI.Comm.Dup(world),
    ):
        pass_round(comm)

    # As a C library would hand one over.
    foreign = world.plain().Dup()
    ours = gpucomm.Intracomm(foreign)
    views = [Counting(foreign), ours, MPI.Comm.f2py(foreign.py2f())]
    for comm in (ours, ours.Dup(), ours.Split()):
        pass_round(comm, "host")
        assert comm.sendrecv(comm.rank, peer) == peer
        pass_round(comm, is_wrapped=False)
    gpucomm.wrap(foreign)
    for comm in views:
        pass_round(comm)
    assert views[0].calls == 2

    for comm, kinds in ((world, KINDS), (world.plain().Dup(), ["host"])):
        for kind in kinds:
            sent, received = Buffer(MIB, kind, seed=1), Buffer(MIB, kind)
            request = MPI.Intracomm.Send_init(comm, sent.array, peer)
            MPI.Prequest.Start(request)
            MPI.Message.Recv(MPI.Comm.Mprobe(comm, peer), received.array)
            MPI.Request.Wait(request)
            MPI.Request.Free(request)
            assert not request
            received.check_seed(1)
            comm.Barrier()


@pytest.mark.mpi
def test_startall_takes_every_kind_of_request(comm):

    from gpucomm import MPI

    world, peer = MPI.COMM_WORLD, 1 - MPI.COMM_WORLD.rank
    requests, targets = [], []
    for comm, kind in ((world, "device"), (world, "host"), (world.plain().Dup(), "host")):
        for size in SMALL_AND_LARGE:
            targets.append(Buffer(size, kind))
            requests.append(comm.Recv_init(targets[-1].array, peer))
            requests.append(comm.Send_init(Buffer(size, kind, seed=size).array, peer))
    for _ in range(2):
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        for target in targets:
            target.check_seed(target.size)
            target.write(np.zeros(target.size, np.uint8))


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize("start", ["Init()", "Init_thread(MPI.THREAD_FUNNELED)"])
def test_a_manual_start_leaves_comm_world_ready(jobs, start):
    jobs.check(
        f"""
        import mpi4py, gpucomm
        mpi4py.rc.initialize = False
        from gpucomm import MPI
        from tests.mpi4py_programs.checks import pass_round

        early, early_copy = MPI.COMM_WORLD, gpucomm.Intracomm(MPI.COMM_WORLD)
        assert not MPI.Is_initialized()
        MPI.{start}
        assert MPI.Query_thread() == MPI.THREAD_MULTIPLE
        assert early is MPI.COMM_WORLD and type(early) is MPI.Intracomm
        for comm in (early, early_copy, MPI.COMM_SELF, early.Dup()):
            pass_round(comm)
        MPI.Finalize()
        comm.free()
        """,
        runner="mpi4py",
    )


@pytest.mark.mpi(launches_itself=True)
def test_a_lower_thread_level_in_rc_is_kept(jobs):
    jobs.check(
        """
        import mpi4py
        mpi4py.rc.thread_level = "funneled"
        from gpucomm import MPI
        from tests.mpi4py_programs.checks import pass_round
        from tests.support.messages import MIB, Buffer

        assert MPI.Query_thread() == MPI.THREAD_FUNNELED
        for comm in (MPI.COMM_WORLD, MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Create_cart([2])):
            pass_round(comm, "host")
            pass_round(comm)
            request = comm.Irecv((received := Buffer(MIB)).array)
            comm.Isend(Buffer(MIB, seed=1).array, 1 - comm.rank).Wait()
            request.Wait()
            received.check_seed(1)
        """,
        runner="mpi4py",
    )


def test_types(tmp_path):
    pytest.importorskip("mypy")
    program = ROOT / "tests" / "mpi4py_programs" / "typed_program.py"
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}", str(program)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize("runner", ["mpi4py", "gpucomm"])
def test_the_module_is_an_attribute_of_the_package(jobs, runner):
    jobs.check(
        """
        import sys, gpucomm

        assert "mpi4py.MPI" not in sys.modules
        world = gpucomm.MPI.COMM_WORLD
        assert isinstance(world, gpucomm.Intracomm) and gpucomm.MPI is sys.modules["gpucomm.MPI"]
        world.send("text", 1 - world.rank)
        assert gpucomm.MPI.Message(world.mprobe()).recv() == "text"
        """,
        runner=runner,
    )


@pytest.mark.mpi(launches_itself=True)
def test_install_does_what_run_does(jobs):
    jobs.check(
        """
        import gpucomm, sys
        gpucomm.install()
        gpucomm.install()
        assert "mpi4py.MPI" not in sys.modules
        from mpi4py import MPI
        from tests.mpi4py_programs.checks import pass_round

        pass_round(MPI.COMM_WORLD.Dup())
        gpucomm.install()  # as when a notebook's cell runs again
        """,
        runner="mpi4py",
    )


@pytest.mark.mpi(launches_itself=True)
def test_install_names_an_import_that_came_too_early(jobs):
    jobs.check(
        """
        from mpi4py import MPI
        import gpucomm, pytest
        from tests.mpi4py_programs.checks import pass_round

        with pytest.raises(gpucomm.GpucommError, match="mpi4py.MPI was imported before"):
            gpucomm.install()
        from gpucomm import MPI as same
        pass_round(MPI.COMM_WORLD)
        """,
        runner="mpi4py",
    )


@pytest.mark.mpi
@pytest.mark.parametrize("env", [{}, {"GPUCOMM_DRIVER": "none"}], ids=["driver", "no driver"])
def test_the_info_key_names_cuda(comm, env):
    from mpi4py import MPI

    for each in (MPI.COMM_WORLD, comm.Split(), comm.plain(), comm.Dup(comm.Get_info())):
        each.Set_info(each.Get_info())
        kinds = each.Get_info().get("mpi_memory_alloc_kinds", "system").split(",")
        assert "system" in kinds and kinds.count("cuda") == (not env)
