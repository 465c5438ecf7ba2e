"""`gpucomm run`."""

import json
import py_compile
import subprocess
import sys
import zipapp

import pytest

from tests.cli.command import assert_one_line_error, gpucomm
from tests.mpi4py_programs.conftest import ROOT

pytestmark = pytest.mark.mpi(launches_itself=True)

REPORT = """
    import json, os, sys
    assert not {"mpi4py.MPI", "numpy"} & set(sys.modules), "they read settings as they load"
    main = sys.modules["__main__"]
    path = [os.path.abspath(entry) for entry in sys.path]
    facts = [sys.argv, path, __name__, os.path.abspath(main.__file__), __package__ or None]
    print(json.dumps([*facts, sys.excepthook is sys.__excepthook__]))
"""


@pytest.mark.parametrize("program", ["sub/script.py", "link.py", "sub", "-m sub.script", "-m sub"])
def test_the_program_starts_as_under_python(jobs, program, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    (jobs.folder / "link.py").symlink_to(jobs.write("sub/script.py", REPORT))
    jobs.write("sub/__main__.py", REPORT)
    words = [*program.split(), "--", "-h", "two words", "-m", "run", "--version", program]
    result = gpucomm("run", *words)
    assert result.returncode == 0, result.stderr
    expected = subprocess.check_output([sys.executable, *words])
    assert json.loads(result.stdout) == json.loads(expected)


CHECKPOINTS = """
    import atexit, pickle, sys, threading

    class State:
        pass

    def save(when):
        copy = pickle.loads(pickle.dumps(State()))
        print(when, type(copy) is State, sys.argv, sys.path[0], __spec__ and __spec__.name)

    atexit.register(save, "at exit")
    threading.Thread(target=lambda: (threading.main_thread().join(), save("in a thread"))).start()
"""


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "1 / 0"])
@pytest.mark.parametrize("program", ["sub/script.py", "sub", "sub.pyz", "-m sub.script", "-m sub"])
def test_the_program_stays_main_after_its_last_line(jobs, program, ending, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    for name in ("sub/script.py", "sub/__main__.py"):
        jobs.write(name, f"{CHECKPOINTS}    {ending}")
    zipapp.create_archive("sub")
    result = gpucomm("run", *program.split())
    expected = subprocess.run([sys.executable, *program.split()], capture_output=True, text=True)
    assert "in a thread True" in expected.stdout and "at exit True" in expected.stdout
    assert (result.returncode, result.stdout) == (expected.returncode, expected.stdout)


def test_a_compiled_script_runs(jobs, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    py_compile.compile(jobs.write("script.py", "print(__name__)"), "compiled.pyc")
    assert gpucomm("run", "compiled.pyc").stdout == "__main__\n"


def test_a_missing_program_is_one_line():
    assert_one_line_error(gpucomm("run"), "PROGRAM")
    assert_one_line_error(gpucomm("run", "no_such_script.py"), "no_such_script.py")
    result = gpucomm("run", "-m", "no_such_module")
    assert (result.returncode, result.stderr) == (
        1,
        "ImportError: No module named no_such_module\n",
    )


@pytest.mark.parametrize(
    "first",
    [
        "import mpi4py.MPI",
        "from mpi4py.MPI import COMM_WORLD",
        "from gpucomm import MPI",
        "from gpucomm import wrap",
    ],
)
def test_every_form_of_import_gives_wrapped_communicators(jobs, first):
    jobs.check(
        f"""
        {first}
        import pickle, sys
        real = sys.modules["mpi4py.MPI"]
        if real.COMM_WORLD.rank == 0:  # so no later form may be collective
            from mpi4py import MPI
        real.COMM_WORLD.Barrier()

        import mpi4py.MPI as aliased
        from mpi4py import MPI
        from mpi4py.MPI import COMM_SELF, COMM_WORLD
        import gpucomm.MPI
        from tests.mpi4py_programs.checks import pass_round

        assert MPI is aliased is gpucomm.MPI and MPI.__file__ == real.__file__
        assert COMM_WORLD is MPI.COMM_WORLD is pickle.loads(pickle.dumps(COMM_WORLD))
        assert pickle.loads(pickle.dumps(real.Comm.fromhandle(COMM_SELF.handle))) == COMM_SELF
        for value in (MPI.COMM_NULL, MPI.INT, MPI.SUM, MPI.IN_PLACE):
            assert pickle.loads(pickle.dumps(value)) is value
        for comm in (COMM_WORLD, COMM_SELF, gpucomm.wrap(COMM_WORLD), COMM_WORLD.Split()):
            pass_round(comm)
        """
    )


def test_the_programs_own_rc_is_honoured(jobs):
    jobs.check(
        """
        import mpi4py
        mpi4py.rc.initialize = False
        mpi4py.rc.finalize = True
        from mpi4py.MPI import COMM_WORLD, Init, Is_initialized
        from tests.mpi4py_programs.checks import pass_round

        assert not Is_initialized()
        Init()
        pass_round(COMM_WORLD)
        """
    )


@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [("sys.exit(7)", 7, ""), ("open('absent')", 1, "line 9"), ("raise KeyboardInterrupt", 130, "")],
)
def test_a_rank_that_fails_ends_the_job(jobs, ending, status, text):
    script = jobs.write(
        "failing.py",
        f"""\
        import sys
        from mpi4py import MPI
        from tests.support.messages import MIB, Buffer

        comm = MPI.COMM_WORLD
        request = comm.Isend(Buffer(MIB).array, 1 - comm.rank, tag=1)
        if comm.rank == 0:
            comm.Recv(Buffer(MIB).array, 1, tag=2)
        {ending}
        """,
    )
    outcome = jobs.launch("-m", "gpucomm", "run", script)
    assert outcome.status == status, outcome.errors
    assert text in outcome.errors
    assert "runpy" not in outcome.errors


def test_mpi4pys_own_utilities_work(jobs):
    jobs.check(
        """
        import numpy as np
        from mpi4py import MPI
        from mpi4py.futures import MPICommExecutor
        from mpi4py.util import dtlib, pkl5, sync
        from tests.mpi4py_programs.checks import pass_round

        comm = pkl5.Intracomm(MPI.COMM_WORLD)
        peer = 1 - comm.rank
        for size in (1, 3360, 1_000_000):
            mine, theirs = (np.full(size, rank, np.uint8) for rank in (comm.rank, peer))
            assert (comm.sendrecv(mine, peer, source=peer) == theirs).all()
            request = comm.isend({"a": mine}, peer)
            assert (comm.mprobe(peer).irecv().wait()["a"] == theirs).all()
            request.wait()
            assert (comm.allgather(mine)[peer] == theirs).all()
            assert (comm.bcast(mine, root=1) == 1).all()
        assert comm.mprobe(MPI.PROC_NULL).recv() is None
        pass_round(comm)
        pass_round(comm.Dup())

        dtype = np.dtype([("a", "i2"), ("b", "f8", 3)], align=True)
        datatype = dtlib.from_numpy_dtype(dtype).Commit()
        assert dtlib.to_numpy_dtype(datatype).itemsize == dtype.itemsize
        sent, received = np.ones(999, dtype), np.zeros(999, dtype)
        comm.Sendrecv([sent, datatype], peer, 0, [received, datatype], peer)
        assert (received == sent).all()

        with sync.Sequential(MPI.COMM_WORLD):
            pass
        with MPICommExecutor(MPI.COMM_WORLD) as executor:
            assert executor is None or list(executor.map(abs, [-1, -2])) == [1, 2]
        """
    )


@pytest.mark.needs("spawn")
def test_a_spawned_program_need_not_use_gpucomm(jobs):
    probe = jobs.launch("-c", "from mpi4py import MPI; MPI.Close_port(MPI.Open_port())", ranks=1)
    if "not supported with ucx netmod" in probe.errors:
        pytest.skip("this MPICH has no dynamic processes over UCX")
    child = jobs.write(
        "child.py",
        """
        from mpi4py import MPI
        parent = MPI.Comm.Get_parent()
        merged = parent.Merge(high=True)
        parent.Recv(ones := bytearray(800_000))
        merged.Bcast(ones, root=1)
        merged.send(merged.allreduce(1) * parent.recv(), 0)
        merged.Free()
        parent.Disconnect()
        """,
    )
    jobs.check(
        f"""
        import sys, gpucomm
        from mpi4py import MPI

        assert MPI.Comm.Get_parent() == MPI.COMM_NULL
        child = MPI.COMM_SELF.Spawn(sys.executable, [{child!r}])
        merged = child.Merge()
        child.Send(gpucomm.to_device([1] * 100_000), 0)
        merged.Bcast(ones := gpucomm.empty(100_000, "i8"), root=1)
        assert (ones.to_numpy() == 1).all()
        child.send(21, 0)
        assert merged.allreduce(1) == 2 and merged.recv() == 42
        merged.Free()
        child.Disconnect()
        """,
        ranks=1,
    )


def test_the_program_sees_what_it_patches(jobs):
    jobs.check(
        """
        from unittest import mock
        from mpi4py import MPI
        from tests.mpi4py_programs.checks import pass_round

        with mock.patch("mpi4py.MPI.COMM_WORLD") as patched:
            from mpi4py.MPI import COMM_WORLD
            assert MPI.COMM_WORLD is COMM_WORLD is patched
        pass_round(MPI.COMM_WORLD)
        """
    )


def test_a_program_under_mpi4py_futures_may_import_gpucomms_mpi(jobs):
    script = jobs.write(
        "tasks.py",
        """
        import gpucomm
        from gpucomm import MPI
        from mpi4py.futures import MPIPoolExecutor
        from tests.mpi4py_programs.checks import pass_round

        def task(number):
            pass_round(MPI.COMM_SELF)
            return gpucomm.to_device(number).to_numpy() * MPI.COMM_WORLD.size

        if __name__ == "__main__":
            with MPIPoolExecutor() as executor:
                print(sum(executor.map(task, range(5))))
        """,
    )
    outcome = jobs.launch("-m", "mpi4py.futures", script, ranks=3)
    assert (outcome.status, outcome.output) == (0, "30\n"), outcome.errors


def test_code_runs_as_under_python(jobs):
    code = "import sys; print(sys.argv, sys.path[0], __name__, __loader__, '__file__' in dir())"
    words = ["-c", code, "-c", "--", "two words"]
    assert gpucomm("run", *words).stdout == subprocess.check_output(
        [sys.executable, *words], text=True
    )
    failed = gpucomm("run", "-c", "1 / 0")
    assert failed.returncode == 1
    assert failed.stderr.count("File ") == 1 and "ZeroDivisionError" in failed.stderr


def test_an_installed_command_runs_with_device_buffers(jobs):
    jobs.write(
        "test_it.py",
        """
        from mpi4py import MPI
        from tests.mpi4py_programs.checks import pass_round

        def test_it():
            pass_round(MPI.COMM_WORLD)
        """,
    )
    outcome = jobs.launch("-m", "gpucomm", "run", "pytest", "-qp", "no:cacheprovider", "test_it.py")
    assert (outcome.status, outcome.output.count("1 passed")) == (0, 2), outcome
    assert_one_line_error(gpucomm("run", "ls"), "is not a Python script")


@pytest.mark.emulator
@pytest.mark.needs("one node")
def test_bind_gpu_gives_each_rank_its_own_and_keeps_ipc(jobs):
    code = """if True:
        import gpucomm, os
        from mpi4py import MPI
        from tests.mpi4py_programs.checks import Buffer, routes_used

        comm, (gpu,) = MPI.COMM_WORLD, gpucomm.cuda.devices()
        assert len(set(comm.allgather(gpu.uuid))) == 2
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "20"[comm.rank]
        sent, received = Buffer(1 << 20, seed=comm.rank), Buffer(1 << 20)
        comm.Sendrecv(sent.array, 1 - comm.rank, 0, received.array)
        received.check_seed(1 - comm.rank)
        assert set(routes_used()) == {"ipc"}
    """
    machine = {"GPUCOMM_EMULATOR_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "2,0"}
    outcome = jobs.launch("-m", "gpucomm", "run", "--bind-gpu", "-c", code, **machine)
    assert outcome.status == 0, outcome.errors


@pytest.mark.emulator
def test_bind_gpu_goes_by_the_launchers_variable():
    words = ["run", "--bind-gpu", "-c", "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"]
    for gpu, variables in [
        (0, {}),
        (2, {"SLURM_LOCALID": "5"}),
        (1, {"SLURM_LOCALID": "0", "MPI_LOCALRANKID": "1"}),
    ]:
        assert gpucomm(*words, GPUCOMM_EMULATOR_DEVICES="3", **variables).stdout == f"{gpu}\n"
    assert_one_line_error(gpucomm(*words, GPUCOMM_DRIVER="none"), "finds no GPU: no CUDA driver")
