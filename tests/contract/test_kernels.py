"""Linking, loading and launching PTX, and the 2D copies that stand in for kernels."""

import ctypes
import struct
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import pytest

from tests.contract.process import ROOT, Process
from tests.support import cuda

PTX = (ROOT / "gpucomm/_kernels/kernels.ptx").read_bytes()
INPUT_PTX, ERROR_LOG, ERROR_LOG_SIZE = 1, 5, 6
HOST, UNIFIED = 1, 4
INVALID_VALUE, INVALID_PTX, UNSUPPORTED_PTX_VERSION, NOT_FOUND = 1, 218, 222, 500


def link_and_load(text=PTX):
    """The first failure's code, the error log, and the module."""
    log = ctypes.create_string_buffer(4096)
    options = (c_int * 2)(ERROR_LOG, ERROR_LOG_SIZE)
    values = (c_void_p * 2)(ctypes.addressof(log), len(log))
    link, image, size, module = c_void_p(), c_void_p(), c_size_t(), c_void_p()
    code = (
        cuda.raw("cuLinkCreate_v2", 2, options, values, byref(link))
        or cuda.raw("cuLinkAddData_v2", link, INPUT_PTX, text, len(text) + 1, b"ptx", 0, 0, 0)
        or cuda.raw("cuLinkComplete", link, byref(image), byref(size))
        or cuda.raw("cuModuleLoadData", byref(module), image)
    )
    if link:
        cuda.call("cuLinkDestroy", link)
    return code, log.value.decode(), module.value


@pytest.fixture
def module(context):
    code, log, handle = link_and_load()
    assert code == 0, log
    yield handle
    cuda.call("cuModuleUnload", handle)


def test_a_launch_copies_its_parameters_and_does_not_wait(module, stream, allocate):
    """Not even the first, once the function has been looked up."""
    memory = allocate(128)
    memory.write(np.arange(128, dtype=np.uint8))
    kernel = cuda.get("cuModuleGetFunction", module, b"gc_move_few_axes")
    every_other_byte = struct.pack("5QI", memory.address, memory.address + 64, 0, 32, 2, 1)
    parameters = ctypes.create_string_buffer(every_other_byte, 4096)
    pointers = (c_void_p * 1)(ctypes.addressof(parameters))
    with stream.hold(5) as latch:
        cuda.call("cuLaunchKernel", kernel, 1, 1, 1, 8, 1, 1, 0, stream.handle, pointers, None)
        ctypes.memset(parameters, 0, len(parameters))
    stream.synchronize()
    assert not latch.timed_out
    assert memory.read(64).tolist() == [*range(0, 64, 2), *range(96, 128)]


def test_an_unknown_entry_is_not_found(module):
    assert cuda.raw("cuModuleGetFunction", byref(c_void_p()), module, b"gc_move") == NOT_FOUND


@pytest.mark.parametrize(
    ("old", "new"), [(b".version", b".garbled"), (b".version 7", b".version 99")]
)
def test_a_failed_link_fills_the_log_and_leaves_the_context_usable(old, new, observe):
    code, log, _ = link_and_load(PTX.replace(old, new))
    observe(f"link with {new.decode()}", f"{code}: {log}")
    assert code in (INVALID_PTX, UNSUPPORTED_PTX_VERSION) and log
    cuda.synchronize()


def test_whether_switching_jit_off_stops_a_link(observe):
    with Process(CUDA_DISABLE_PTX_JIT=1, CUDA_CACHE_DISABLE=1) as process:
        process.run(cuda.use_device)
        code, _, _ = process.run(link_and_load)
        process.run(cuda.synchronize)
    observe("link with CUDA_DISABLE_PTX_JIT=1", code)
    assert code != 0 or not cuda.EMULATED


def copy_2d(target, source, width, height, stream):
    """Each end is (memory type, address, pitch)."""
    ends = [
        struct.pack("QQiQQQQ", 0, 0, kind, address, address, 0, pitch)
        for kind, address, pitch in (source, target)
    ]
    shape = ctypes.create_string_buffer(b"".join(ends) + struct.pack("QQ", width, height))
    return cuda.raw("cuMemcpy2DAsync_v2", shape, stream.handle)


@pytest.mark.parametrize("from_host", [False, True])
def test_a_2d_copy_takes_any_pitch_and_writes_only_its_rows(stream, allocate, from_host):
    """The last row's pitch may reach past the allocation."""
    width, height, pitch = 3, 70000, 7
    rows = np.random.default_rng(0).integers(0, 256, (height, width), np.uint8)
    expected = np.zeros(1 + (height - 1) * pitch + width, np.uint8)
    packed, strided = allocate(rows.nbytes), allocate(len(expected))
    packed.write(rows)
    strided.write(expected)
    source = (HOST, rows.ctypes.data, width) if from_host else (UNIFIED, packed.address, width)
    assert copy_2d((UNIFIED, strided.address + 1, pitch), source, width, height, stream) == 0
    stream.synchronize()
    expected[1 + pitch * np.arange(height)[:, None] + np.arange(width)] = rows
    assert np.array_equal(strided.read(), expected)


def test_a_2d_copy_refuses_a_pitch_under_its_width(stream, allocate):
    address = allocate(4096).address
    ends = (UNIFIED, address + 2048, 8), (UNIFIED, address, 4)
    assert copy_2d(*ends, 8, 4, stream) == INVALID_VALUE
