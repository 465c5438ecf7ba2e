"""Below THREAD_MULTIPLE, where no thread of gpucomm's may call MPI."""

import ctypes
import os
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gpucomm
from gpucomm._cli.launch import run_ranks
from tests.messages.test_tracing import build_library
from tests.support.messages import EACH_ROUTE, MIB, Buffer, eventually, route_of, routes_used

FUNNELED = {"MPI4PY_RC_THREAD_LEVEL": "funneled"}


def blocking_calls(comm, has_files=True):
    """Each waits for the other rank. They are made in order."""
    from mpi4py import MPI

    peer, host, large, made = 1 - comm.rank, np.zeros(2), np.zeros(MIB, "u1"), {}
    ring, path = (
        comm.Create_cart([2], [True]),
        comm.bcast(f"{tempfile.gettempdir()}/gpucomm-{os.getpid()}"),
    )
    comm.Barrier()

    def exchange():
        return [comm.Irecv(host[:1], peer, 5), comm.Isend(host[1:], peer, 5)]

    def persistent(wait):
        requests = [comm.Recv_init(host[:1], peer, 6), comm.Allreduce_init(None, np.zeros(1))]
        yield
        MPI.Prequest.Startall(requests)
        comm.Send(host[1:], peer, 6)
        wait(requests)
        yield

    def poll(test):
        requests = exchange()
        while not test(requests):
            pass
        MPI.Request.Waitall(requests)

    def detach():
        comm.Bsend(large, 1, 7)
        MPI.Detach_buffer()

    def wait_any(wait):
        requests = exchange()
        while any(requests):
            wait(requests)

    yield from (comm.Barrier, comm.barrier, lambda: comm.allgather(1), lambda: comm.allreduce(1))
    yield lambda: comm.Allreduce(MPI.IN_PLACE, host)
    yield lambda: comm.Allgatherv(MPI.IN_PLACE, host)
    yield lambda: comm.Reduce_scatter(host, np.zeros(1))
    yield lambda: comm.Allreduce(MPI.IN_PLACE, Buffer(MIB, seed=0).array, MPI.BOR)
    yield lambda: ring.Neighbor_allgather(np.zeros(1), host)
    yield lambda: comm.Allreduce_init(MPI.IN_PLACE, host).Free()
    yield lambda: comm.Dup().Free()
    yield lambda: comm.Split().Disconnect()
    yield lambda: comm.Idup()[1].Wait()
    yield lambda: comm.sendrecv(1, peer, 4, None, peer, 4)
    yield lambda: (comm.Ssend, comm.Recv)[comm.rank](host, peer, 4)
    if MPI.Get_version() >= (4, 1):
        yield lambda: MPI.Attach_buffer(np.empty(2 * MIB, "u1"))
        yield lambda: detach() if comm.rank == 0 else (comm.Recv(large, 0, 7), MPI.Detach_buffer())
    yield lambda: wait_any(MPI.Request.Waitany)
    yield lambda: wait_any(MPI.Request.Waitsome)
    yield lambda: poll(MPI.Request.Testall)
    yield lambda: poll(lambda requests: requests[0].Get_status())
    steps = persistent(lambda requests: MPI.Request.Waitall(requests, []))
    yield from [steps.__next__] * 2
    mode = MPI.MODE_CREATE | MPI.MODE_RDWR | MPI.MODE_DELETE_ON_CLOSE
    if not has_files:
        return
    yield lambda: made.update(file=MPI.File.Open(comm, path, mode))
    yield lambda: made["file"].Set_view(0)
    yield lambda: made["file"].Write_at_all(0, host)
    yield lambda: made["file"].Close()
    yield lambda: made.update(window=MPI.Win.Allocate(8, comm=comm))
    yield lambda: made["window"].Fence()
    yield lambda: made["window"].Free()


@pytest.mark.mpi(env=FUNNELED | {"GPUCOMM_ROUTES": "inline,staged"})
@pytest.mark.parametrize("open_end", ["send", "receive"])
def test_a_transfer_moves_on_while_its_rank_is_in_any_blocking_call(comm, open_end):
    for number, call in enumerate(blocking_calls(comm)):
        is_sender = (comm.rank == 0) == (open_end == "send")
        buffer = Buffer(MIB, seed=number) if is_sender else Buffer(MIB)
        if comm.rank == 0:
            request = (comm.Isend if is_sender else comm.Irecv)(buffer.array, 1, 9)
            call()
            request.Wait()
        else:
            (comm.Send if is_sender else comm.Recv)(buffer.array, 0, 9)
            call()
        buffer.check_seed(number)


@pytest.mark.mpi(env=FUNNELED)
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_every_route_is_taken(comm, env):
    sent, received = Buffer(MIB, seed=comm.rank), Buffer(MIB)
    comm.Sendrecv(sent.array, 1 - comm.rank, 0, received.array)
    received.check_seed(1 - comm.rank)
    assert set(routes_used()) == {route_of(env)}


@pytest.mark.mpi(ranks=3, env=FUNNELED | {"GPUCOMM_ROUTES": "inline,staged"})
@pytest.mark.parametrize("env", [{}, {"MPI4PY_RC_FAST_REDUCE": "0"}], ids=["tree", "gather"])
def test_a_collective_on_objects_leaves_nothing_to_do(comm, env):
    from gpucomm._mpi import originals

    array = gpucomm.to_device(np.ones(100_000, "i4"))
    for name, total in {"allreduce": 3, "scan": comm.rank + 1, "reduce": 3, "bcast": 1}.items():
        result = getattr(comm, name)(array)
        originals.Comm.Barrier(comm)  # as from C
        assert (result.to_numpy() == total).all() if result is not None else comm.rank > 0


@pytest.mark.mpi(env=FUNNELED)
@pytest.mark.needs("safe truncation")
def test_waitall_gives_each_requests_error(comm):
    from mpi4py import MPI

    peer, room, statuses = 1 - comm.rank, np.zeros(8), []
    requests = [comm.Irecv(room[:1], peer, 1), MPI.Grequest.Start()]
    requests[1].Complete()
    comm.Send(np.ones(2), peer, 1)
    with pytest.raises(MPI.Exception) as caught:
        MPI.Request.Waitall(requests, statuses)
    assert caught.value.Get_error_class() == MPI.ERR_IN_STATUS
    assert [MPI.Get_error_class(it.error) for it in statuses] == [MPI.ERR_TRUNCATE, MPI.SUCCESS]


def use_everything(comm):
    from mpi4py import MPI

    peer, stream = 1 - comm.rank, gpucomm.cuda.Stream(non_blocking=True)
    grid = gpucomm.to_device(np.ones((512, 1024), "f4"))
    comm.Allreduce(MPI.IN_PLACE, grid)
    assert comm.sendrecv({"grid": grid}, peer)["grid"].shape == grid.shape
    queued = comm.Dup_on_stream(stream)
    queued.Allreduce(MPI.IN_PLACE, grid[:, ::2])
    stream.synchronize()
    queued.Free()
    assert grid[0, :2].to_numpy().tolist() == [4, 2]

    received, host = gpucomm.empty((512, 1024), "f4"), np.ones((50, 7, 3))
    requests = [comm.Irecv(received, peer), comm.Isend(grid, peer)]
    time.sleep(0.6)  # in which a progress thread would tick, and do its housekeeping
    MPI.Request.Waitall(requests)
    garbage = [comm.Send_init([host, 1, MPI.DOUBLE.Create_vector(2, 1, 2).Commit()], peer)]
    garbage += [comm.Recv_init([grid, 1, MPI.FLOAT.Create_vector(2, 1, 2).Commit()], peer)]
    others = threading.Thread(target=lambda: (garbage.clear(), gpucomm.trim(), gpucomm.stats()))
    others.start()
    others.join()


def load_checker(library):
    from mpi4py import MPI

    checker, mpi = ctypes.CDLL(library), ctypes.CDLL(MPI.__file__)
    source = Path(__file__).with_name("thread_checker.c").read_text()
    for name in [*re.findall(r"X\(([A-Z]\w+)\)", source), "Finalize"]:
        function = ctypes.cast(getattr(mpi, f"PMPI_{name}"), ctypes.c_void_p)
        ctypes.c_void_p.in_dll(checker, f"next_{name}").value = function.value
    return checker


def run_under_the_checker(folder, function, statement):
    """The exit status. The ranks have not started MPI."""
    library = build_library("thread_checker", folder)
    call = f"it.{function.__name__}(it.load_checker({library!r}), {statement!r})"
    environment = {
        "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}",
        "MPI4PY_RC_INITIALIZE": "0",
        "MPI4PY_RC_FINALIZE": "1",
        "PYTHONPATH": f"{Path(__file__).parents[2]}:{os.environ.get('PYTHONPATH', '')}",
    }
    arguments = ["-m", "mpi4py", "-c", f"import {__name__} as it; {call}"]
    return run_ranks(2, arguments, environment=environment, timeout=60)


def count_other_threads_calls(checker, start):
    from mpi4py import MPI

    exec(start)
    use_everything(gpucomm.wrap(MPI.COMM_WORLD))
    level = MPI.Query_thread()
    MPI.Finalize()
    assert ctypes.c_long.in_dll(checker, "on_main_thread").value > 0
    others = ctypes.c_long.in_dll(checker, "on_other_threads").value
    assert (others > 0) == (level == MPI.THREAD_MULTIPLE) == ("MULTIPLE" in start), others


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize("level", [None, "FUNNELED", "SERIALIZED", "MULTIPLE"])
def test_only_the_programs_thread_calls_mpi(tmp_path, level):
    start = f"MPI.Init_thread(MPI.THREAD_{level})" if level else "MPI.Init()"
    assert run_under_the_checker(tmp_path, count_other_threads_calls, start) == 0


def finalize_slowly(checker):
    from mpi4py import MPI

    calls, seen = ctypes.c_long.in_dll(checker, "on_other_threads"), []

    def outlast_the_pause(*_):
        seen.append(calls.value)
        time.sleep(2.5)
        seen.append(calls.value)

    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=outlast_the_pause), 0)
    MPI.Finalize()
    assert seen[0] == seen[1]


def end_with_the_progress_thread_at_work(checker, ending):
    from mpi4py import MPI

    MPI.Init_thread(MPI.THREAD_MULTIPLE)
    comm = gpucomm.wrap(MPI.COMM_WORLD)
    checker.request = comm.Irecv(Buffer(MIB).array, 1 - comm.rank)
    eventually(lambda: ctypes.c_long.in_dll(checker, "on_other_threads").value > 10)
    exec(ending)


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize("ending", ["MPI.Finalize()", "pass", "finalize_slowly(checker)"])
def test_no_other_thread_calls_mpi_once_finalize_begins(tmp_path, ending):
    assert run_under_the_checker(tmp_path, end_with_the_progress_thread_at_work, ending) == 0


def watch_the_thread_beside_a_file(checker, path):
    from mpi4py import MPI

    MPI.Init_thread(MPI.THREAD_MULTIPLE)
    comm = gpucomm.wrap(MPI.COMM_WORLD)
    checker.request = comm.Irecv(Buffer(MIB).array, 1 - comm.rank)
    file = MPI.File.Open(comm, path, MPI.MODE_RDWR | MPI.MODE_CREATE)
    calls = ctypes.c_long.in_dll(checker, "on_other_threads")

    def check_paused_until(end, *arguments):
        before = calls.value
        time.sleep(0.05)
        assert calls.value == before or MPI.get_vendor()[0] != "Open MPI"
        end(*arguments)
        eventually(lambda: calls.value > before + 10, 10)

    for array in (Buffer(64, "host").array, Buffer(64).array):
        request = file.Iwrite_at_all(64 * comm.rank, array)
        check_paused_until(request.Wait)
        check_paused_until(MPI.Request.Waitall, [file.Iread_at_all(0, array)])
        file.Read_at_all_begin(0, array)
        check_paused_until(file.Read_at_all_end, array)
        with pytest.raises(TypeError) as checker.kept:
            file.Write_at("nowhere", array)
    file.Close()


@pytest.mark.mpi(launches_itself=True)
def test_open_mpis_files_see_no_progress_thread(tmp_path):
    path = str(tmp_path / "file")
    assert run_under_the_checker(tmp_path, watch_the_thread_beside_a_file, path) == 0


@pytest.mark.mpi(launches_itself=True)
def test_ranks_may_have_different_levels():
    code = """if True:
        import mpi4py, os
        rank = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
        mpi4py.rc.thread_level = ["single", "multiple"][int(rank)]
        from gpucomm import MPI
        from tests.messages.test_thread_levels import blocking_calls
        for call in blocking_calls(MPI.COMM_WORLD, has_files=False):  # MPICH itself would hang
            call()
    """
    path = {"PYTHONPATH": f"{Path(__file__).parents[2]}:{os.environ.get('PYTHONPATH', '')}"}
    assert run_ranks(2, ["-m", "mpi4py", "-c", code], environment=path, timeout=60) == 0
