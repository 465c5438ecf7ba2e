"""What ci/gpu does when things go wrong. CI rehearses a run that goes well."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

FAULTY_STAGE = """
import os, subprocess, sys

def test_observes(record_property):
    record_property("handle width", 64)

def test_fails():
    assert "stale" == "fresh"

def test_leaves_a_process_behind():
    stubborn = "import signal, time; signal.signal(15, signal.SIG_IGN); print(); time.sleep(120)"
    child = subprocess.Popen(
        [sys.executable, "-c", stubborn], start_new_session=True, stdout=subprocess.PIPE
    )
    child.stdout.readline()
    with open(os.environ["PID_FILE"], "w") as file:
        file.write(str(child.pid))

def test_crashes():
    os._exit(3)
"""


@pytest.fixture
def run_ci_gpu(tmp_path):
    """Runs ci/gpu in a checkout whose files are given, and whose build copies this one's."""

    def run(files, *options):
        for folder in ("ci", "tests/support"):
            shutil.copytree(CHECKOUT / folder, tmp_path / folder)
        build = f"import shutil; shutil.copytree({str(CHECKOUT / 'gpucomm')!r}, 'gpucomm')"
        for name, text in ({"setup.py": build} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        result = subprocess.run(
            [sys.executable, tmp_path / "ci" / "gpu", tmp_path / "out", *options],
            env=os.environ | {"PID_FILE": str(tmp_path / "pid")},
            capture_output=True,
            text=True,
        )
        assert sorted(os.listdir(tmp_path / "out")) == ["log.txt", "report.md", "results.json"]
        stages = json.loads((tmp_path / "out" / "results.json").read_text())["stages"]
        return result, {stage["name"]: stage for stage in stages}

    return run


@pytest.mark.mpi(launches_itself=True)
def test_a_failed_stage_is_reported_and_the_next_one_runs(run_ci_gpu, tmp_path):
    files = {
        "tests/objects/test_a.py": FAULTY_STAGE,
        "tests/mpi4py_programs/test_b.py": "def test(): 1",
    }
    result, stages = run_ci_gpu(
        files, "--stages=contract,objects,programs", "--part=features", "--jobs=1"
    )
    assert result.returncode == 1
    assert list(stages) == ["build", "mpi", "info", "objects", "programs"]
    statuses = [stages[name]["status"] for name in ("build", "mpi", "objects", "programs")]
    assert statuses == ["passed", "passed", "failed", "passed"]
    assert "test_a.py::test_fails  AssertionError: assert 'stale' == 'fresh'" in result.stdout
    assert "test_a.py::test_crashes" in result.stdout
    assert "handle width = 64" in (tmp_path / "out" / "report.md").read_text()
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()


def test_a_hung_build_is_ended_and_nothing_runs_on_it(run_ci_gpu):
    result, stages = run_ci_gpu({"setup.py": "import time; time.sleep(120)"}, "--total-limit=2")
    assert result.returncode == 1
    assert (stages["build"]["status"], stages["build"]["note"]) == ("failed", "ran out of time")
    assert {stage["status"] for name, stage in stages.items() if name != "build"} == {"not run"}
