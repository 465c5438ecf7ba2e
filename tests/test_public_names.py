"""The names that tracebacks, pickles and `stats` show."""

import json
import pickle
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import gpucomm
from gpucomm._mpi.loading import NoMpiError

ROOT = Path(__file__).parents[1]


def check_shown_as(error, name):
    assert traceback.format_exception_only(error)[0].startswith(f"gpucomm.{name}: ")
    assert isinstance(error, getattr(gpucomm, name))
    error.remark = "kept"
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.remark) == (type(error), str(error), "kept")


@pytest.mark.parametrize("name", [name for name in gpucomm.__all__ if name.endswith("Error")])
def test_an_error_shows_its_public_name(name):
    arguments = ("cuInit", 3, "NAME") if name == "DriverError" else ("why",)
    check_shown_as(getattr(gpucomm, name)(*arguments), name)


@pytest.mark.mpi(ranks=1)
def test_a_private_error_shows_the_name_of_its_public_base(comm):
    with pytest.raises(KeyError) as caught:
        comm.Send([gpucomm.empty(1, "u1"), "no such code"], 0)
    check_shown_as(caught.value, "BufferTypeError")
    check_shown_as(NoMpiError("why"), "GpucommError")


def test_a_programs_own_subclass_keeps_its_name():
    class OwnError(gpucomm.TransferError):
        pass

    assert (OwnError.__module__, OwnError.__name__) == (__name__, "OwnError")


@pytest.mark.mpi(ranks=1, fresh=True)
def test_pickles_of_the_first_release_load(comm):
    from gpucomm import MPI

    with (ROOT / "tests/support/first_release.pickle").open("rb") as file:
        handle, event, world, driver, transfer, typecode, no_mpi = pickle.load(file)
    assert type(handle) is gpucomm.SharedHandle and len(bytes(handle)) == 60
    assert type(event) is gpucomm.cuda.Event
    assert world is MPI.COMM_WORLD
    assert type(driver) is gpucomm.DriverError and (driver.call, driver.code) == ("cuInit", 3)
    assert type(transfer) is gpucomm.TransferError and str(transfer) == "lost"
    assert isinstance(typecode, gpucomm.BufferTypeError) and isinstance(typecode, KeyError)
    assert isinstance(no_mpi, gpucomm.GpucommError) and isinstance(no_mpi, ImportError)


STATS_AT_IMPORT = """
import json, sys, gpucomm
from tests.support import cuda
print(json.dumps(gpucomm.stats()))
assert "mpi4py.MPI" not in sys.modules and not (cuda.EMULATED and cuda.counters()["cuInit"])
from gpucomm import MPI
print(json.dumps(gpucomm.stats()))
"""


def test_stats_has_every_key_straight_after_import():
    output = subprocess.check_output([sys.executable, "-c", STATS_AT_IMPORT], cwd=ROOT, timeout=60)
    at_import, later = map(json.loads, output.splitlines())
    section = (ROOT / "docs/messages.md").read_text().partition("## Statistics")[2].split("##")[0]
    assert set(at_import) == set(later) == set(re.findall(r"^\| `(\w+)` \|", section, re.M))
    for name in set(later) - {"fallbacks"}:
        assert set(at_import[name]) == set(later[name]), name
