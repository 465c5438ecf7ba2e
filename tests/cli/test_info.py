import json
import os
import re
import subprocess
import sys

import pytest

from gpucomm import cuda
from gpucomm._base import settings
from tests.cli.command import assert_one_line_error, gpucomm


@pytest.mark.mpi(launches_itself=True)
def test_info_names_the_devices_the_mpi_and_every_setting(tmp_path):
    result = gpucomm("info", "--json", tmp_path / "info.json", GPUCOMM_PINNED_LIMIT="3M")
    assert result.returncode == 0, result.stderr
    facts = json.loads((tmp_path / "info.json").read_text())
    assert len(facts["driver"]["devices"]) == len(cuda.devices())
    assert facts["driver"]["emulated"] == (os.environ["GPUCOMM_DRIVER"] == "emulated")
    assert ("emulator, not a GPU" in result.stdout) == facts["driver"]["emulated"]
    assert facts["driver"]["devices"][0]["name"] in result.stdout
    assert f"MPI: {facts['mpi']['name']}\n" in result.stdout
    assert facts["mpi"]["problem"] is None
    assert facts["mpi"]["capabilities"]
    assert all(setting.name in result.stdout for setting in settings.TABLE)
    assert ["*", "GPUCOMM_PINNED_LIMIT", "3M"] in map(str.split, result.stdout.splitlines())


def test_info_works_with_no_driver_and_no_mpi(tmp_path):
    result = gpucomm("info", GPUCOMM_DRIVER="none", MPI4PY_LIBMPI=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    assert "Driver: none" in result.stdout
    assert "GPUCOMM_DRIVER=emulated" in result.stdout
    assert "MPI: none" in result.stdout
    assert "pip install mpich" in result.stdout


@pytest.mark.parametrize(
    ("name", "value"), [("GPUCOMM_PINNED_LIMIT", "lots"), ("GPUCOMM_DRIVER", "/no/such/lib.so")]
)
def test_a_failure_at_import_is_one_line(name, value):
    assert_one_line_error(gpucomm("info", **{name: value}), name)


def test_info_lists_a_name_that_is_no_setting(tmp_path):
    result = gpucomm("info", "--json", tmp_path / "info.json", gpucomm_route="ipc")
    assert re.search(r"^\? gpucomm_route .* GPUCOMM_ROUTES$", result.stdout, re.M)
    facts = json.loads((tmp_path / "info.json").read_text())
    assert facts["unknown_settings"] == {"gpucomm_route": "GPUCOMM_ROUTES"}


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("GPUCOMM_ROUTES", "ipc\r\nstaged", r"ipc\r\nstaged"),
        ("GPUCOMM_\x1b[2J\udcff", "1", r"GPUCOMM_\x1b[2J\udcff"),
        ("GPUCOMM_DRIVER", "/no/\x1b[2J.so", r"/no/\x1b[2J.so"),
    ],
    ids=["value", "name", "driver"],
)
def test_control_characters_are_escaped(name, value, shown):
    result = gpucomm("info", **{name: value})
    printed = result.stdout + result.stderr
    assert shown in printed and printed.replace("\n", "").isprintable(), printed


def test_other_programs_keep_their_tracebacks(tmp_path):
    (tmp_path / "program.py").write_text("import gpucomm")
    result = subprocess.run(
        [sys.executable, "-m", "program", "gpucomm"],
        env=os.environ | {"GPUCOMM_LOG": "loud", "PYTHONPATH": f"{tmp_path}:{os.getcwd()}"},
        capture_output=True,
        text=True,
    )
    assert "Traceback" in result.stderr
    assert "SettingError" in result.stderr


@pytest.mark.parametrize("arguments", [(), ("bench",), ("nonsense",)])
def test_a_missing_command_lists_the_choices(arguments):
    assert_one_line_error(gpucomm(*arguments), "p2p" if "bench" in arguments else "demo")


@pytest.mark.emulator
def test_info_shows_peers_frameworks_and_allocators(tmp_path):
    for name in ("cupy_cuda12x-13.4.1", "torch-2.5.0"):
        (folder := tmp_path / f"{name}.dist-info").mkdir()
        package, version = name.replace("_", "-").rsplit("-", 1)
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    text = gpucomm(
        "info",
        python_path=tmp_path,
        GPUCOMM_EMULATOR_DEVICES="3",
        PYTORCH_ALLOC_CONF="backend:cudaMallocAsync",
    ).stdout
    assert re.findall("reaches (.*)", text) == ["1, 2", "0, 2", "0, 1"]
    assert "cupy-cuda12x 13.4.1: a pool on cudaMalloc, which takes ipc" in text
    assert "torch 2.5.0: cudaMallocAsync, which takes bounce" in text
