"""A copy of the built package gains a route by one new file and one row, and nothing is rebuilt."""

import json
import shutil
from pathlib import Path

import pytest

import gpucomm
from gpucomm._cli.launch import run_ranks
from tests.support.extensions import CHECKOUT, compile_in_place

pytestmark = [pytest.mark.emulator, pytest.mark.mpi(launches_itself=True)]

NEXT_ROW = '    Row("ipc", '
ROW = '    Row("toy", "large", Reach.NODE, Trait.COPIES_BETWEEN_GPUS),\n'

PROGRAM = """
import sys
import gpucomm
from mpi4py import MPI
from tests.support import cuda
from tests.support.messages import Buffer, routes_used, swap

comm = gpucomm.wrap(MPI.COMM_WORLD)
cuda.use_device(comm.rank)
for size, route in zip((300_000, 300_001), sys.argv[1:]):
    received = Buffer(size)
    swap(comm, Buffer(size, seed=comm.rank), received)
    received.check_seed(1 - comm.rank)
    assert ("toy: not that size" in gpucomm.stats()["fallbacks"]) == (route != sys.argv[1])
    assert routes_used() == {route: 2}
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("toy")
    package = shutil.copytree(Path(gpucomm.__file__).parent, root / "gpucomm")
    shutil.copytree(CHECKOUT / "gpucomm", package, dirs_exist_ok=True, ignore=all_but_declarations)
    table = package / "_base/route_table.py"
    table.write_text(table.read_text().replace(NEXT_ROW, ROW + NEXT_ROW))
    source = shutil.copy(Path(__file__).with_name("toy.pyx"), package / "_routes")
    compile_in_place(Path(source), root)
    return root


def all_but_declarations(folder, names):
    """An installed package has none."""
    return [name for name in names if "." in name and not name.endswith(".pxd")]


@pytest.fixture
def run(root, monkeypatch):
    monkeypatch.chdir(root)
    monkeypatch.setenv("PYTHONPATH", f"{root}:{CHECKOUT}", prepend=":")
    return lambda *arguments, **env: run_ranks(2, list(arguments), environment=env, timeout=120)


def test_it_carries_messages_and_its_refusals_fall_back(run):
    assert run("-c", PROGRAM, "toy", "ipc") == 0


def test_the_setting_names_it_or_leaves_it_out(run):
    assert run("-c", PROGRAM, "toy", "staged", GPUCOMM_ROUTES="toy,staged") == 0
    assert run("-c", PROGRAM, "ipc", "ipc", GPUCOMM_ROUTES="ipc") == 0


def test_the_doctor_tries_it(run, tmp_path):
    path = tmp_path / "doctor.json"
    run("-m", "gpucomm", "doctor", f"--json={path}", GPUCOMM_CHUNK_SIZE="64K")
    links = [
        link for link in json.loads(path.read_text())["links"] if link["source"] != link["dest"]
    ]
    assert [link["attempts"]["toy"]["outcome"] for link in links] == ["works", "works"]
