"""Which library import opens, and what it does with one that lacks entries."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from gpucomm._driver import table
from tests.contract.process import ROOT

REPORT = """
import json, gpucomm
from gpucomm._driver import table
try:
    gpucomm.empty(1, "u1")
    failure = None
except gpucomm.GpucommError as error:
    failure = f"{type(error).__name__}: {error}"
print(json.dumps({"library": table.library(), "capabilities": table.capabilities(),
                  "available": gpucomm.cuda.available(), "failure": failure}))
"""
ENTRIES = re.findall(
    r'X\(\w+, (cu\w+), (?:GC_REQUIRED|"(\w+)")', (ROOT / "include/gpucomm/driver.h").read_text()
)
CAPABILITIES = {capability for _, capability in ENTRIES if capability}
STUB_LIBRARY = 34


def python(code, **settings):
    environment = {name: text for name, text in os.environ.items() if "GPUCOMM" not in name}
    return subprocess.run(
        [sys.executable, "-c", code],
        env={**environment, **{name: str(value) for name, value in settings.items()}},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=60,
    )


def load(**settings):
    result = python(REPORT, **settings)
    assert result.returncode == 0, result.stderr
    return {**json.loads(result.stdout), "log": result.stderr}


@pytest.fixture
def build_stub(tmp_path):
    """Like the toolkit's stub, a library whose every call fails."""
    compiler = shutil.which("cc") or shutil.which("gcc") or pytest.skip("needs a C compiler")

    def build(*lacking):
        symbols = [symbol for symbol, _ in ENTRIES if symbol not in lacking]
        source = "".join(f"int {symbol}(void) {{ return {STUB_LIBRARY}; }}\n" for symbol in symbols)
        path = tmp_path / "libcuda.so.1"
        command = [compiler, "-shared", "-fPIC", "-xc", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        return path

    return build


def search_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))


def test_without_a_driver_import_is_silent_and_the_emulator_is_not_picked():
    if python("import ctypes; ctypes.CDLL('libcuda.so.1')").returncode == 0:
        pytest.skip("this machine has a driver")
    loaded = load()
    assert (loaded["library"], loaded["available"], loaded["log"]) == (None, False, "")
    assert re.match("DriverUnavailableError.*libcuda.so.1.*=emulated", loaded["failure"])
    assert "host only, because cannot open libcuda.so.1" in load(GPUCOMM_LOG="debug")["log"]


def test_the_default_is_the_system_library(build_stub):
    loaded = load(LD_LIBRARY_PATH=search_path(build_stub().parent))
    assert (loaded["library"], loaded["available"]) == ("libcuda.so.1", False)
    assert re.match(rf"DriverUnavailableError.*cuInit.*\({STUB_LIBRARY}\)", loaded["failure"])


def test_none_opens_nothing(build_stub):
    folder = search_path(build_stub().parent)
    loaded = load(GPUCOMM_DRIVER="none", GPUCOMM_LOG="debug", LD_LIBRARY_PATH=folder)
    assert (loaded["library"], loaded["available"], loaded["capabilities"]) == (None, False, {})
    assert "GPUCOMM_DRIVER is none" in loaded["failure"]
    assert "host only, because GPUCOMM_DRIVER is none" in loaded["log"]


@pytest.mark.parametrize("choice", ["emulated", table.EMULATOR_LIBRARY], ids=["name", "path"])
def test_the_emulator_has_every_capability(choice):
    loaded = load(GPUCOMM_DRIVER=choice, GPUCOMM_LOG="debug", CUDA_VISIBLE_DEVICES=0)
    assert (loaded["library"], loaded["failure"]) == (table.EMULATOR_LIBRARY, None)
    assert loaded["capabilities"] == dict.fromkeys(CAPABILITIES, True)
    assert f"opened {table.EMULATOR_LIBRARY}" in loaded["log"]
    assert all(f"capability {capability} is on" in loaded["log"] for capability in CAPABILITIES)


def test_a_path_that_cannot_be_opened_is_an_error(tmp_path):
    result = python("import gpucomm", GPUCOMM_DRIVER=tmp_path / "absent.so")
    assert re.search("DriverUnavailableError: GPUCOMM_DRIVER=.*absent.so", result.stderr)


def test_a_chosen_library_that_lacks_required_entries_is_refused(build_stub):
    result = python("import gpucomm", GPUCOMM_DRIVER=build_stub("cuEventQuery", "cuMemAlloc_v2"))
    assert re.search("DriverUnavailableError.*lacks cuEventQuery, cuMemAlloc_v2", result.stderr)


def test_a_system_library_that_lacks_one_leaves_host_only_and_warns(build_stub):
    loaded = load(LD_LIBRARY_PATH=search_path(build_stub("cuMemAlloc_v2").parent))
    assert loaded["library"] is None
    assert re.search("warning.*lacks cuMemAlloc_v2", loaded["log"])
    assert "cuMemAlloc_v2" in loaded["failure"]


def test_lacking_an_optional_entry_turns_only_its_capability_off(build_stub):
    loaded = load(GPUCOMM_DRIVER=build_stub("cuIpcCloseMemHandle"), GPUCOMM_LOG="debug")
    assert loaded["capabilities"] == {name: name != "ipc_memory" for name in CAPABILITIES}
    assert "capability ipc_memory is off, for lack of cuIpcCloseMemHandle" in loaded["log"]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("GPUCOMM_ROUTE", "GPUCOMM_ROUTES"),
        ("gpucomm_routes", "GPUCOMM_ROUTES"),
        ("GPUCOMM_LOG_LEVEL", "GPUCOMM_LOG"),
        ("GPUCOMM_EMULATOR_DEVICE", "GPUCOMM_EMULATOR_DEVICES"),
    ],
)
def test_a_name_that_is_no_setting_gets_one_warning(name, nearest):
    loaded = load(GPUCOMM_DRIVER="Emulated", GPUCOMM_EMULATOR_SEED=1, **{name: "1"})
    assert re.fullmatch(f".*warning: {name} is not a setting.* {nearest}\n", loaded["log"])
    assert loaded["library"] == table.EMULATOR_LIBRARY


def test_import_starts_neither_cuda_nor_mpi():
    code = """
import sys, gpucomm
from tests.support import cuda
MPI = sys.modules.get("mpi4py.MPI")
print(cuda.counters()["cuInit"], MPI is not None and MPI.Is_initialized())
"""
    result = python(code, GPUCOMM_DRIVER="emulated")
    assert result.stdout.split() == ["0", "False"], result.stderr
