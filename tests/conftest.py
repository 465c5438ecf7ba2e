"""One suite for the emulator and for real GPUs: GPUCOMM_DRIVER picks, and the emulator is the
default. `GPUCOMM_DRIVER=libcuda.so.1` runs it on hardware.

A test marked `mpi(ranks=2, env={...}, timeout=60)` runs on every rank of a job of its own. Its
arguments are its parameters, `comm` (the wrapped COMM_WORLD), and `env`, which as a parameter
adds to the marker's. A failure on any rank aborts the job.

Starting CUDA can take seconds per process, so with REUSE_RANKS=1 tests with the same ranks and
environment share a job. Those marked `emulator` or `mpi(fresh=True)`, or without `comm`, do not.
"""

import inspect
import os
import zlib

import pytest

from tests.support.environment import EMULATOR_JOB, LOOPBACK, has

os.environ.update(LOOPBACK)
os.environ.setdefault("GPUCOMM_DRIVER", "emulated")
os.environ.setdefault("GPUCOMM_EMULATOR_DELAY_US", "200")
# Most jobs have one GPU, and are to take the ways that ranks with a GPU each would.
os.environ.setdefault("GPUCOMM_SHARED_GPU_LIMIT", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if os.environ["GPUCOMM_DRIVER"] == "emulated":
    os.environ.update(EMULATOR_JOB | os.environ)

from tests.support.job import Job, JobError

EMULATED = os.environ["GPUCOMM_DRIVER"] == "emulated"
REUSE_RANKS = bool(os.environ.get("REUSE_RANKS"))
RUNNING_JOB = pytest.StashKey[Job]()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="include the tests marked slow")


def pytest_report_header():
    return f"driver: {os.environ['GPUCOMM_DRIVER']}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulator") and not EMULATED:
        pytest.skip("needs the emulator")
    if item.get_closest_marker("gpu") and EMULATED:
        pytest.skip("needs a real GPU")
    for marker in item.iter_markers("needs"):
        if not has(*marker.args):
            pytest.skip(f"needs a transport with {marker.args[0]}")


@pytest.fixture
def comm():
    """A placeholder: each rank gets the real one."""


def job_marker(item):
    marker = item.get_closest_marker("mpi")
    return None if marker is None or marker.kwargs.get("launches_itself") else marker


def job_shape(item):
    options = job_marker(item).kwargs
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return options.get("ranks", 2), {**options.get("env", {}), **parameters.get("env", {})}


def shared_job_name(item):
    """The same for tests that can share a job; empty for any other."""
    if item is None or job_marker(item) is None or not REUSE_RANKS:
        return ""
    if job_marker(item).kwargs.get("fresh") or item.get_closest_marker("emulator"):
        return ""
    if "comm" not in item.fixturenames:
        return ""
    ranks, environment = job_shape(item)
    return f"job{zlib.crc32(repr((ranks, sorted(environment.items()))).encode()):08x}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    items.sort(key=shared_job_name, reverse=True)
    if config.pluginmanager.hasplugin("xdist") or config.pluginmanager.hasplugin("xdist.plugin"):
        for item in filter(shared_job_name, items):
            item.add_marker(pytest.mark.xdist_group(shared_job_name(item)))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = job_marker(pyfuncitem)
    if marker is None:
        return None
    stash = pyfuncitem.config.stash
    wanted = inspect.signature(pyfuncitem.function).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in wanted}
    job = stash.get(RUNNING_JOB, None) or Job(*job_shape(pyfuncitem))
    stash[RUNNING_JOB] = None
    try:
        call = (pyfuncitem.module.__name__, pyfuncitem.originalname, arguments)
        reason_to_skip = job.run(call, marker.kwargs.get("timeout", 60))
        if shared_job_name(pyfuncitem):
            stash[RUNNING_JOB] = job
        else:
            job.finish()
    except JobError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    if reason_to_skip:
        pytest.skip(reason_to_skip)
    return True


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    job = item.config.stash.get(RUNNING_JOB, None)
    if job is not None and shared_job_name(nextitem) != shared_job_name(item):
        item.config.stash[RUNNING_JOB] = None
        job.finish()


def pytest_terminal_summary(terminalreporter):
    """Here and not in tests/fuzz, whose conftest.py only xdist's workers load."""
    counts = {
        report.nodeid.partition("[")[0]: dict(report.user_properties)["inputs"]
        for report in terminalreporter.getreports("passed")
        if report.nodeid.startswith("tests/fuzz/") and "inputs" in dict(report.user_properties)
    }
    if counts:
        seed = os.environ.get("FUZZ_SEED", "0")
        terminalreporter.section(f"{sum(counts.values())} inputs fuzzed, with FUZZ_SEED={seed}")
        for name, count in counts.items():
            terminalreporter.line(f"{count:>9} {name}")
