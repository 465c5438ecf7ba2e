import json

import numpy as np
import pytest

import gpucomm as library
from gpucomm._cli import job
from gpucomm._cli.bench import driver_calls, host_work
from tests.cli.command import assert_one_line_error, gpucomm
from tests.support import cuda


@pytest.mark.needs("one node")
@pytest.mark.mpi(launches_itself=True)
def test_every_row_has_its_figure_its_target_and_a_verdict(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    options = ["--min-size=64k", "--max-size=128k", "--time=0.1", "--in-flight=100"]
    options += [f"--json={tmp_path}/host.json"]
    result = gpucomm("bench", "host", *options, python_path=tmp_path)
    assert result.returncode == 0, result.stderr
    figures = json.loads((tmp_path / "host.json").read_text())
    rows, targets = figures["rows"], figures["targets"]
    bounds = [1.05, 1.05, 1.0, 1.05, 0.25, 1.25, 1.25, 1.25, 1.1, 1.1, 3, 16, 16, 1, 1]
    assert [target["bound"] for target in targets] == bounds
    assert targets[4]["verdict"] == "not measured: PyTorch is not installed"
    assert [row["route"] for row in rows if "calls" in row] == ["inline", "ipc"]
    lines = result.stdout.partition("target\n")[2].splitlines()
    for row, target, line in zip(rows, targets, lines, strict=False):
        assert line.startswith(row["work"])
        assert line.endswith(target["verdict"])
        if "calls" in row:
            assert target["figure"] == pytest.approx(sum(row["calls"].values()))
            assert sum(n for symbol, n in row["calls"].items() if "Memcpy" in symbol) >= 1
        elif "growth" in row:
            assert target["figure"] == row["growth"]["gpucomm"] / row["growth"]["mpi4py"]
        elif row["seconds"]:
            ours, theirs = (row["seconds"][who]["median"] for who in ("gpucomm", "mpi4py"))
            assert target["figure"] == ours / theirs


def test_it_needs_a_driver_and_known_parts():
    assert_one_line_error(gpucomm("bench", "host", GPUCOMM_DRIVER="none"), "no CUDA driver")
    assert_one_line_error(gpucomm("bench", "host", "--only=send,fast"), "choice of send, objects")


@pytest.mark.emulator
@pytest.mark.mpi(ranks=2)
def test_the_count_of_driver_calls_is_the_emulators_own(comm):
    # A first transfer of a view, for the calls with a handle by value and with most arguments.
    data = np.arange(1 << 17, dtype=np.int32).reshape(128, 128, 8)
    array = library.to_device(data * (comm.rank == 0))
    cuda.reset_counters()
    driver_calls.start()
    (comm.Send if comm.rank == 0 else comm.Recv)(array[::2, ::2, 1:], 1 - comm.rank)
    calls, polls = driver_calls.stop()
    seen = cuda.counters()
    assert "cuLaunchKernel" in calls
    assert ("cuIpcOpenMemHandle_v2" in calls) == (comm.rank == 1)
    assert sum(calls.values()) + polls == seen["calls"]
    assert all(seen[symbol] == count for symbol, count in calls.items() if "Query" not in symbol)
    assert np.array_equal(array.to_numpy()[::2, ::2, 1:], data[::2, ::2, 1:])
    assert driver_calls.stop() == (calls, polls)


@pytest.mark.mpi(ranks=2)
def test_the_check_notices_work_that_was_not_done(comm):

    work = host_work.PingPong(job.RankGroup(comm, 0, {}), 64)
    work.check(comm)
    work.loop = lambda comm, repeats: None
    with pytest.raises(library.TransferError, match="from gpucomm at 64 B"):
        work.check(comm)
