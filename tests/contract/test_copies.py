"""Copies, on every kind of memory."""

import itertools
import mmap

import numpy as np
import pytest

from tests.contract import calls
from tests.contract.calls import HOLD_LIMIT, MIB
from tests.support import cuda

KINDS = ("device", "pool", "vmm", "managed")
UPLOAD, DOWNLOAD = "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2"
ON_DEVICE = "cuMemcpyDtoDAsync_v2"


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, KINDS)))
def test_all_three_copies_work_unaligned_on_every_kind(allocate, stream, first, second):
    size = 70001
    source, target, pinned = (allocate(2 * size, kind) for kind in (first, second, "pinned"))
    calls.host_view(pinned)[:size] = calls.pattern(size)
    cuda.call(UPLOAD, source.address + 1, pinned.address, size, stream.handle)
    cuda.call(ON_DEVICE, target.address + 3, source.address + 1, size, stream.handle)
    cuda.call(DOWNLOAD, pinned.address + size, target.address + 3, size, stream.handle)
    stream.synchronize()
    assert np.array_equal(calls.host_view(pinned)[size:], calls.pattern(size))


@pytest.mark.parametrize("kind", KINDS)
def test_pinned_and_device_copies_do_not_block_the_host(allocate, stream, observe, kind):
    def enqueue():
        cuda.call(UPLOAD, memory.address, pinned.address, MIB, stream.handle)
        cuda.call(ON_DEVICE, memory.address + MIB, memory.address, MIB, stream.handle)
        cuda.call(DOWNLOAD, pinned.address, memory.address + MIB, MIB, stream.handle)

    memory, pinned = allocate(2 * MIB, kind), allocate(MIB, "pinned")
    observe("the first copies wait for the stream", calls.waits_for(stream, enqueue)[0])
    with stream.hold(HOLD_LIMIT) as latch:
        enqueue()
        assert not latch.timed_out


def test_one_copy_spans_two_vmm_handles(allocate, stream):
    pieces = cuda.Pieces(2)
    address, size = pieces.address, pieces.piece_size
    target = allocate(8192)
    cuda.write(address + size - 4096, calls.pattern(8192))
    cuda.call(ON_DEVICE, target.address, address + size - 4096, 8192, stream.handle)
    stream.synchronize()
    pieces.free()
    assert np.array_equal(target.read(), calls.pattern(8192))


@pytest.mark.parametrize("flags", [mmap.MAP_PRIVATE, mmap.MAP_SHARED], ids=["private", "shared"])
@pytest.mark.parametrize("size", [8, MIB])
def test_registered_mmap_memory_copies_asynchronously(allocate, stream, flags, size):
    array = np.frombuffer(mmap.mmap(-1, 4 * MIB, flags), np.uint8)
    address, memory = array.ctypes.data, allocate(size)
    cuda.call("cuMemHostRegister_v2", address, 2 * MIB, 1)
    try:
        with stream.hold(HOLD_LIMIT) as latch:
            array[:size] = calls.pattern(size)
            cuda.call(UPLOAD, memory.address, address, size, stream.handle)
            cuda.call(DOWNLOAD, address + MIB, memory.address, size, stream.handle)
            assert not latch.timed_out
            assert not array[MIB:].any()
        stream.synchronize()
        assert np.array_equal(array[MIB : MIB + size], calls.pattern(size))
    finally:
        cuda.call("cuMemHostUnregister", address)


def test_copies_work_across_contexts_and_portable_memory_is_pinned_in_both(allocate):
    memory, pinned = allocate(4096), allocate(4096, "pinned")
    memory.write(calls.pattern(4096))
    other = cuda.create_context()
    with cuda.pushed(other):
        own, stream = cuda.Allocation(4096), cuda.Stream()
        cuda.call(ON_DEVICE, own.address, memory.address, 4096, stream.handle)
        with stream.hold(HOLD_LIMIT) as latch:
            cuda.call(DOWNLOAD, pinned.address, own.address, 4096, stream.handle)
            assert not latch.timed_out
        stream.synchronize()
    cuda.call("cuCtxDestroy_v2", other)
    assert np.array_equal(calls.host_view(pinned), calls.pattern(4096))


def test_a_copy_that_runs_out_of_a_registration_is_no_silent_loss(allocate, stream, observe):
    array = np.frombuffer(mmap.mmap(-1, 2 * MIB, mmap.MAP_PRIVATE), np.uint8)
    memory = allocate(2 * MIB)
    memory.write(calls.pattern(2 * MIB))
    cuda.call("cuMemHostRegister_v2", array.ctypes.data, MIB, 1)
    code = cuda.raw(DOWNLOAD, array.ctypes.data, memory.address, 2 * MIB, stream.handle)
    stream.synchronize()
    cuda.call("cuMemHostUnregister", array.ctypes.data)
    observe("the copy gives", code)
    assert code != 0 or np.array_equal(array, calls.pattern(2 * MIB))


@pytest.mark.parametrize("size", [4096, 4 * MIB])
def test_pageable_copies_keep_their_place_in_the_stream(allocate, stream, observe, size):
    memory, source, target = allocate(size), calls.pattern(size), np.zeros(size, np.uint8)
    upload = UPLOAD, memory.address, source.ctypes.data, size, stream.handle
    observe("an upload blocks the host", calls.waits_for(stream, cuda.call, *upload)[0])
    stream.delay(0.02)
    stream.fill(memory.address, 7, 100)
    cuda.call(DOWNLOAD, target.ctypes.data, memory.address, size, stream.handle)
    observe("a download has landed on return", bool(target[0] == 7))
    stream.synchronize()
    assert (target[:100] == 7).all()
    assert np.array_equal(target[100:], source[100:])


def test_a_pageable_source_is_free_again_when_the_upload_returns(allocate, stream):
    memory, source = allocate(4096), calls.pattern(4096)
    stream.delay(0.02)
    cuda.call(UPLOAD, memory.address, source.ctypes.data, 4096, stream.handle)
    source[:] = 0
    stream.synchronize()
    assert np.array_equal(memory.read(), calls.pattern(4096))


def test_a_synchronous_copy_on_the_device_does_not_wait(allocate):
    memory = allocate(8192)
    with cuda.legacy_stream().hold(HOLD_LIMIT) as latch:
        cuda.call("cuMemcpyDtoD_v2", memory.address, memory.address + 4096, 4096)
        assert not latch.timed_out
