"""NVTX ranges, MPI profilers, and reports of stuck waits."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import cuda
from tests.support.job import run_on_two_ranks
from tests.support.messages import MIB, Buffer, eventually, held, warm_up

TRANSFERS = [(8, "host"), (8000, "host"), (1000, "device"), (MIB, "device")]


def build_library(name, folder):
    compiler = shutil.which("cc") or shutil.which("gcc") or pytest.skip("needs a C compiler")
    library, source = folder / f"{name}.so", Path(__file__).with_name(f"{name}.c")
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", library], check=True)
    return str(library)


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    return build_library("nvtx_recorder", tmp_path_factory.mktemp("nvtx"))


def recorded():
    path = Path(f"{os.environ['RECORD_TO']}.{os.getpid()}")
    return [line.split("|") for line in path.read_text().splitlines()]


def open_ranges():
    ended = {number for call, _, number, _ in recorded() if call == "end"}
    return [text for _, _, number, text in recorded() if number not in ended]


def transfer_under_a_profiler(comm):
    from mpi4py import MPI

    peer, expected = 1 - comm.rank, []
    for tag, (size, kind) in enumerate(TRANSFERS):
        sent, received = Buffer(size, kind, seed=1), Buffer(size, kind)
        sending = f"send to rank {peer}, tag {tag}, {size} bytes"
        receiving = f"receive from any rank, {size} bytes"
        request = comm.Irecv(received.array)
        assert open_ranges() == [receiving]
        MPI.COMM_WORLD.Barrier()
        comm.Send(sent.array, peer, tag)
        # Nobody need wait: the progress thread can end a range.
        eventually(lambda: open_ranges() == [])
        request.Wait()
        received.check_seed(1)

        request = comm.Isend(Buffer(size, kind, seed=2).array, peer, tag)
        comm.Probe(peer, tag)
        comm.Recv(received.array)
        MPI.Request.Waitall([request])
        received.check_seed(2)
        expected += [receiving, sending, sending, f"probe of rank {peer}, tag {tag}", receiving]
        MPI.COMM_WORLD.Barrier()

    calls = recorded()
    assert [text for call, _, _, text in calls if call == "start"] == expected
    assert len(calls) == 2 * len(expected)
    assert open_ranges() == []
    assert {domain for _, domain, _, _ in calls} == {"gpucomm"}


@pytest.mark.mpi(launches_itself=True)
def test_every_transfer_is_a_range(recorder, tmp_path):
    profiler = {"NVTX_INJECTION64_PATH": recorder, "RECORD_TO": str(tmp_path / "calls")}
    run_on_two_ranks(transfer_under_a_profiler, {"GPUCOMM_NVTX": "1", **profiler})


def warnings_at_import(**environment):
    inherited = {name: value for name, value in os.environ.items() if "NVTX" not in name}
    command = [sys.executable, "-c", "import gpucomm._progress.trace"]
    result = subprocess.run(command, env=inherited | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_the_profiler_is_left_alone_unless_the_setting_asks(recorder, tmp_path):
    assert not warnings_at_import(NVTX_INJECTION64_PATH=recorder, RECORD_TO=str(tmp_path / "calls"))
    assert list(tmp_path.iterdir()) == []


def test_a_missing_profiler_is_explained(recorder, tmp_path):
    for path, cause in [
        ("", "NVTX_INJECTION64_PATH is not set"),
        (str(tmp_path / "absent.so"), "absent.so"),
        ("libc.so.6", "InitializeInjectionNvtx2"),
        (recorder, "refused to start"),
    ]:
        warning = warnings_at_import(GPUCOMM_NVTX="1", NVTX_INJECTION64_PATH=path)
        assert cause in warning
        assert "Install NVIDIA Nsight Systems" in warning


def reports(log):
    """Rank 0's so far, without their times."""
    lines = re.findall(
        r"warning: rank 0 of \S+, on \S+: (.*): has waited [0-9.]+ s(.*)", Path(log).read_text()
    )
    return ["".join(line) for line in lines]


def run_under_an_mpi_profiler(library, is_cuda_aware):
    from mpi4py import MPI

    profiler, mpi = ctypes.CDLL(library), ctypes.CDLL(MPI.__file__)

    def point(name, function):
        ctypes.c_void_p.in_dll(profiler, name).value = ctypes.cast(function, ctypes.c_void_p).value

    def count(name):
        return ctypes.c_long.in_dll(profiler, name).value

    point("next_isend", mpi.PMPI_Isend)
    point("next_test", mpi.PMPI_Test)
    import gpucomm

    comm = gpucomm.wrap(MPI.COMM_WORLD)
    warm_up(comm, MIB)
    assert count("isends") > 0

    # A CUDA-aware MPI asks the runtime about buffers, which makes a context where there is none.
    request = comm.Irecv(Buffer(MIB).array, 1 - comm.rank)
    point("get_context", cuda.library().cuCtxGetCurrent)
    eventually(lambda: count("tests_in_context") + count("tests_without_context") > 10)
    assert (count("tests_without_context") == 0) == is_cuda_aware
    request.Cancel()
    request.Wait()


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize("is_cuda_aware", [False, True])
@pytest.mark.needs("a progress thread")
def test_a_preloaded_profiler_sees_gpucomms_calls(tmp_path, is_cuda_aware):
    library = build_library("mpi_recorder", tmp_path)
    environment = {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}"}
    environment |= {"SAYS_CUDA_AWARE": "1"} if is_cuda_aware else {}
    arguments = {"library": library, "is_cuda_aware": is_cuda_aware}
    run_on_two_ranks(run_under_an_mpi_profiler, environment, **arguments)


def send_reports_to(log):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 2)


def wait_for_a_late_peer(comm, log):
    from mpi4py import MPI

    small, large = Buffer(8, "host"), Buffer(MIB)
    calls = {
        "receive from rank 1, tag 1, 8 bytes for a peer": (
            lambda: comm.Recv(small.array, 1, 1),
            lambda: comm.Send(small.array, 0, 1),
        ),
        "send to rank 1, tag 2, 8 bytes for a peer": (
            lambda: comm.Ssend(small.array, 1, 2),
            lambda: comm.Recv(small.array, 0, 2),
        ),
        "probe of any rank, tag 3 for a peer": (
            lambda: comm.recv(tag=3),
            lambda: comm.send("late", 0, 3),
        ),
        f"send to rank 1, tag 4, {MIB} bytes for a peer": (
            lambda: MPI.Request.Waitall([comm.Isend(large.array, 1, 4)]),
            lambda: comm.Recv(large.array, 0, 4),
        ),
    }
    if comm.rank == 0:
        send_reports_to(log)
    for report, (stuck_call, answer) in calls.items():
        if comm.rank == 0:
            stuck_call()
            assert reports(log).count(report) == 1
        else:
            eventually(lambda report=report: report in reports(log))
            time.sleep(0.12)  # long enough for it to be repeated
            answer()


@pytest.mark.mpi(launches_itself=True)
def test_a_stuck_wait_says_once_what_it_waits_for(tmp_path):
    log = tmp_path / "log"
    log.touch()
    run_on_two_ranks(wait_for_a_late_peer, {"GPUCOMM_REPORT_WAITS": "0.05"}, log=str(log))


def wait_for_a_held_stream(comm, log):
    from mpi4py import MPI

    stream, sizes = cuda.Stream(), (1000, MIB)
    warm_up(comm, *sizes)
    buffers = [Buffer(size, stream=stream) for size in sizes]
    if comm.rank == 1:
        for buffer in buffers:
            comm.Recv(buffer.array, 0)
        return
    send_reports_to(log)
    with held(stream):
        requests = [comm.Isend(buffer.array, 1, 5) for buffer in buffers]
        eventually(lambda: len(reports(log)) == 2)
    MPI.Request.Waitall(requests)
    assert sorted(reports(log)) == [
        "send to rank 1, tag 5, 1000 bytes for work in a stream",
        f"send to rank 1, tag 5, {MIB} bytes for its turn, behind an earlier call",
    ]


@pytest.mark.mpi(launches_itself=True)
def test_a_report_tells_a_stream_from_a_turn(tmp_path):
    log = tmp_path / "log"
    log.touch()
    run_on_two_ranks(wait_for_a_held_stream, {"GPUCOMM_REPORT_WAITS": "0.05"}, log=str(log))


def wait_in_collectives(comm, log):
    from mpi4py import MPI

    if comm.rank == 0:
        send_reports_to(log)
    for call, size, kind in (
        (comm.Allreduce, 8, "host"),
        (comm.Allreduce, 16, "device"),
        (comm.Allreduce, MIB, "device"),
        (comm.Iallreduce, 2 * MIB, "device"),
    ):
        report = f"Allreduce, {size} bytes for a peer"
        if comm.rank == 1:
            eventually(lambda report=report: report in reports(log))
        request = call(MPI.IN_PLACE, Buffer(size, kind).array, MPI.BOR)
        if request is not None:
            request.Wait()
        assert report in reports(log)


@pytest.mark.mpi(launches_itself=True)
def test_a_stuck_collective_is_reported(tmp_path):
    log = tmp_path / "log"
    log.touch()
    run_on_two_ranks(wait_in_collectives, {"GPUCOMM_REPORT_WAITS": "0.05"}, log=str(log))


def wait_in_mpis_own_calls(comm, log):
    from mpi4py import MPI

    import gpucomm

    def reported(line):
        return re.search(f"rank 0 of {line}: has waited", Path(log).read_text()) is not None

    if comm.rank == 0:
        send_reports_to(log)
    fresh, named, array = comm.plain().Dup(), comm.Dup(), Buffer(8).array
    fresh.Set_name("fresh")
    named.Set_name("solver %s")
    unnamed, host = comm.Split(), re.escape(os.uname().nodename)
    for call, line in (
        (lambda: gpucomm.wrap(fresh), f"fresh, on {host}: wrap"),
        (named.Dup, f"solver %s, on {host}: Dup"),
        (lambda: named.Idup()[1].Wait(), f"solver %s, on {host}: Idup"),
        (lambda: comm.Allreduce_init(None, array, MPI.BOR), "MPI_COMM_WORLD, .*: Allreduce_init"),
        (unnamed.Barrier, f"communicator [0-9a-f]{{4}}, on {host}: Barrier"),
        (lambda: comm.allgather(1), "MPI_COMM_WORLD, .*: allgather"),
    ):
        if comm.rank == 1:
            eventually(lambda line=line: reported(line))
        call()
        assert reported(line)


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.needs("a progress thread")
def test_a_stuck_constructor_is_reported_with_its_rank_host_and_communicator(tmp_path):
    log = tmp_path / "log"
    log.touch()
    run_on_two_ranks(wait_in_mpis_own_calls, {"GPUCOMM_REPORT_WAITS": "0.05"}, log=str(log))
