"""Loading the kernels, and doing without them. Most tests need a process that has not loaded."""

import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpucomm
from gpucomm._base.errors import DriverError
from gpucomm._driver import table
from gpucomm._kernels import module
from gpucomm._kernels.layout import Layout
from tests.contract.process import ROOT, Process
from tests.kernels import moving
from tests.kernels.compiled import entries
from tests.kernels.moving import Bench, check_layout, fallbacks
from tests.support import cuda

IRREGULAR = [(40, 8), (0, 16), (24, 8)]
BACKWARDS = [(20, -64)], IRREGULAR


def may_block():
    with cuda.Allocation(1) as memory:
        return entries.may_block(memory.address)


def in_new_context(function, *arguments):
    """Kernels are loaded for each context, so a new one starts afresh."""
    context = cuda.create_context()
    gpucomm.reset_stats()
    try:
        with cuda.pushed(context):
            return function(*arguments)
    finally:
        if cuda.EMULATED:
            cuda.clear_faults()
        cuda.call("cuCtxDestroy_v2", context)


def switch_jit_off():
    # Only now: on a GPU, the tests' own latch kernel needs the compiler.
    cuda.Stream()
    os.environ["CUDA_DISABLE_PTX_JIT"] = "1"


@pytest.fixture(scope="module")
def without_jit():
    with Process() as process:
        process.run(switch_jit_off)
        yield process
        assert process.run(may_block)
        assert list(process.run(fallbacks)) == ["no kernels: CUDA_DISABLE_PTX_JIT is 1"]


@pytest.mark.parametrize("seed", range(2))
def test_random_layouts_without_kernels(without_jit, seed):
    without_jit.run(moving.check_random_layouts, 100 + seed, 60)


def test_ranges_without_kernels(without_jit):
    without_jit.run(moving.check_random_ranges, 100, 120)
    without_jit.run(moving.check_every_range)
    without_jit.run(moving.check_a_range_beyond_32_bits)


@pytest.mark.parametrize(
    "check", [moving.check_far_apart, moving.check_separate_allocations], ids=["far", "separate"]
)
def test_distant_runs_without_kernels(without_jit, check):
    without_jit.run(check)


@pytest.mark.parametrize("stride", [-1040, 0, 1000])
def test_rows_that_take_several_trips_through_the_host(without_jit, stride):
    without_jit.run(check_layout, [(4200, stride)], [(0, 1024)], None, 5 << 20)


@pytest.mark.emulator
def test_without_kernels_the_copies_run_along_the_longest_dimension(without_jit):
    without_jit.run(cuda.reset_counters)
    without_jit.run(check_layout, [(500, 4096), (3, 64)], [(0, 8)])
    counters = without_jit.run(cuda.counters)
    assert (counters["cuMemcpy2DAsync"], counters["cuMemcpyDtoDAsync"]) == (2 * 3, 0)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("symbol", "code", "name"),
    [
        ("cuLinkCreate", 221, "JIT_COMPILER_NOT_FOUND"),
        ("cuLinkAddData", 222, "UNSUPPORTED_PTX_VERSION"),
        ("cuLinkComplete", 218, "INVALID_PTX"),
        ("cuModuleLoadData", 801, "NOT_SUPPORTED"),
        ("cuModuleGetFunction", 500, "NOT_FOUND"),
    ],
)
def test_a_failed_load_is_tried_once_and_explained(symbol, code, name):
    def run():
        cuda.reset_counters()
        modules = cuda.counters()["modules"]
        cuda.inject_fault(symbol, code)
        check_layout(*BACKWARDS)
        assert may_block()
        assert fallbacks() == {f"no kernels: {symbol} failed with CUDA_ERROR_{name} ({code})": 2}
        counters = cuda.counters()
        assert (counters[symbol], counters["modules"]) == (1, modules)
        assert counters["cuLinkDestroy"] == (symbol != "cuLinkCreate")

    in_new_context(run)


@pytest.mark.emulator
def test_a_load_that_ran_out_of_memory_is_tried_again():
    def run():
        cuda.inject_fault("cuModuleLoadData", 2)
        check_layout(*BACKWARDS)
        assert any("OUT_OF_MEMORY" in reason for reason in fallbacks())
        cuda.clear_faults()
        deadline = time.monotonic() + 30
        while may_block():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        gpucomm.reset_stats()
        check_layout(*BACKWARDS)
        assert fallbacks() == {}

    in_new_context(run)


@pytest.mark.emulator
def test_without_kernels_a_refused_pitch_is_survived_and_other_faults_are_reported():
    def run():
        cuda.inject_fault("cuLinkCreate", 221)
        cuda.inject_fault("cuMemcpy2DAsync", 1)
        check_layout(*BACKWARDS)
        check_layout([(20, 64)], IRREGULAR)
        cuda.inject_fault("cuMemcpyDtoDAsync", 999, nth=5)
        with Bench() as bench:
            with pytest.raises(DriverError, match="cuMemcpyDtoDAsync"):
                bench.queue(Layout([(20, 64)], IRREGULAR))
            assert bench.stream.is_idle()

    in_new_context(run)


@pytest.mark.emulator
def test_a_driver_that_lacks_the_entries(tmp_path):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    hidden = ["-DcuLaunchKernel=absent_launch", "-DcuMemcpy2DAsync_v2=absent_copy"]
    sources = sorted((ROOT / "gpucomm/_emulator").glob("*.c"))
    library = tmp_path / "libcuda.so"
    options = ["-shared", "-fPIC", "-pthread", f"-I{ROOT / 'include'}", "-o", library]
    subprocess.run([compiler, *options, *hidden, *sources], check=True)
    with Process(GPUCOMM_DRIVER=library, GPUCOMM_EMULATOR_DELAY_US=0) as process:
        capabilities = process.run(table.capabilities)
        assert not capabilities["kernels"] and not capabilities["copies_2d"]
        process.run(unpack_on_the_legacy_stream)
        assert list(process.run(fallbacks)) == ["no kernels: the driver cannot link or launch them"]


def unpack_on_the_legacy_stream():
    layout, data = Layout([(20, 64)], IRREGULAR), np.arange(640).astype(np.uint8)
    with cuda.Allocation(layout.high) as strided, cuda.Allocation(640) as packed:
        packed.write(data)
        entries.move(layout, strided.address, packed.address, 640, 1, unpack=True)
        cuda.synchronize()
        assert np.array_equal(strided.read()[moving.byte_offsets([(20, 64)], IRREGULAR)], data)


def replace_ptx(old, new):
    """Edits the text that the next context will link."""
    module.PTX[:] = bytes(module.PTX).replace(old, new)


def test_a_failed_link_reports_the_drivers_log():
    with Process() as process:
        process.run(replace_ptx, b"\n\n.version 7", b"\n.version 97")
        process.run(check_layout, *BACKWARDS)
        (reason,) = process.run(fallbacks)
    assert re.search(r"cuLink\w+ failed with CUDA_ERROR_\w+ \(\d+\): .*ptxas", reason, re.DOTALL)


def try_to_pack():
    try:
        check_layout(*BACKWARDS)
    except DriverError as error:
        return str(error)


@pytest.mark.emulator
def test_the_emulator_refuses_ptx_that_does_not_match_the_source(capfd):
    with Process() as process:
        process.run(replace_ptx, b"[216]", b"[200]")
        assert "cuLaunchKernel" in process.run(try_to_pack)
        assert "216 bytes in the source, and 200 in the PTX" in capfd.readouterr().err
        process.run(replace_ptx, b".entry gc_move_many", b".entry gc_move_some")
        process.run(in_new_context, check_layout, *BACKWARDS)
        assert "CUDA_ERROR_NOT_FOUND" in str(process.run(fallbacks))


@pytest.mark.emulator
@pytest.mark.parametrize("unpack", [False, True])
def test_the_emulator_catches_a_kernel_that_overruns(unpack, capfd):
    def run():
        bench = Bench(1000)
        bench.queue(Layout([(11, 100)], [(0, 1)]), unpack=unpack)
        with pytest.raises(cuda.CudaError, match="ILLEGAL_ADDRESS"):
            bench.stream.synchronize()

    in_new_context(run)
    assert "outside every allocation" in capfd.readouterr().err


@pytest.mark.emulator
def test_threads_that_start_together_load_once():
    def run():
        benches = [Bench(4096) for _ in range(4)]
        cuda.reset_counters()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda bench: bench.check(*BACKWARDS), benches))
        assert cuda.counters()["cuModuleLoadData"] == 1
        assert fallbacks() == {}

    in_new_context(run)


def reset_between_uses():
    layout = Layout(*BACKWARDS)
    for _ in range(2):
        cuda.use_device()
        Bench(4096).check(*BACKWARDS, layout=layout)
        cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    del layout
    gpucomm.trim()
    return gpucomm.stats()["run_tables"], fallbacks()


def test_kernels_and_tables_are_loaded_again_after_a_device_reset():
    with Process() as process:
        assert process.run(reset_between_uses) == ({"bytes": 0, "uploads": 2}, {})


def test_first_use_leaves_another_threads_capture_intact():
    def run():
        bench, captured = Bench(4096), cuda.Stream()
        with captured.capturing(), ThreadPoolExecutor(1) as thread:
            thread.submit(bench.queue, Layout([(20, 64)], IRREGULAR)).result()
        bench.check(*BACKWARDS)
        assert fallbacks() == {}

    in_new_context(run)


def test_the_shipped_ptx_suits_old_drivers():
    assert b".version 7.8\n.target sm_50\n" in bytes(module.PTX)
