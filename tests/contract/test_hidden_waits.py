"""Which calls wait for a busy stream that they have nothing to do with."""

import mmap
import threading
import time

import numpy as np
import pytest

from tests.contract import calls
from tests.contract.calls import HOLD_LIMIT, MIB
from tests.support import cuda


def test_the_calls_of_a_steady_message_never_wait(peer, allocate, stream, other_stream):
    memory, pinned = allocate(2 * MIB), allocate(MIB, "pinned")
    address, handle = peer.run(calls.export_new, calls.pattern(2 * MIB))
    base = calls.open_memory(handle)
    with other_stream.hold(HOLD_LIMIT) as latch:
        calls.query_pointer(memory.address)
        calls.export(memory.address)
        cuda.context_id(cuda.current_context())
        cuda.call("cuStreamWaitEvent", stream.handle, calls.recorded_event(calls.LEGACY), 0)
        cuda.call("cuMemcpyDtoDAsync_v2", memory.address, base, MIB, stream.handle)
        cuda.call("cuMemcpyDtoHAsync_v2", pinned.address, memory.address, MIB, stream.handle)
        cuda.call("cuMemcpyHtoDAsync_v2", memory.address, pinned.address, MIB, stream.handle)
        event = calls.recorded_event(stream.handle)
        cuda.call("cuEventSynchronize", event)
        cuda.call("cuEventDestroy_v2", event)
        assert not latch.timed_out
    calls.close_memory(base)
    peer.run(calls.free, address)


def test_a_free_waits(stream):
    address = cuda.get("cuMemAlloc_v2", 4 * MIB)
    assert calls.waits_for(stream, calls.free, address)[0]


def test_whether_setting_up_and_tearing_down_wait(peer, stream, observe):
    def watch(function, symbol, *arguments):
        waited, result = calls.waits_for(stream, function, symbol, *arguments)
        observe(f"{symbol} waits", waited)
        return result

    array = np.frombuffer(mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE), np.uint8)
    address, handle = peer.run(calls.export_new, calls.pattern(4 * MIB))
    base = watch(cuda.get, "cuIpcOpenMemHandle_v2", calls.IpcHandle.from_buffer_copy(handle), 1)
    assert np.array_equal(cuda.read(base, 4 * MIB), calls.pattern(4 * MIB))
    watch(cuda.call, "cuIpcCloseMemHandle", base)
    peer.run(calls.free, address)
    watch(cuda.call, "cuMemHostRegister_v2", array.ctypes.data, array.nbytes, 1)
    watch(cuda.call, "cuMemHostUnregister", array.ctypes.data)
    watch(cuda.call, "cuMemFreeHost", watch(cuda.get, "cuMemHostAlloc", 4 * MIB, 1))
    calls.free(watch(cuda.get, "cuMemAlloc_v2", 4 * MIB))
    watch(cuda.call, "cuStreamDestroy_v2", watch(cuda.get, "cuStreamCreate", 1))


@pytest.mark.parametrize("symbol", ["cuMemFree_v2", "cuIpcCloseMemHandle"])
def test_whether_a_waiting_call_holds_up_other_threads(
    peer, context, allocate, stream, other_stream, observe, symbol
):
    def release():
        with cuda.pushed(context):
            codes.append(cuda.raw(symbol, victim))

    memory, codes = allocate(8192), []
    address, handle = peer.run(calls.export_new, calls.pattern(2 * MIB))
    closing = symbol == "cuIpcCloseMemHandle"
    victim = calls.open_memory(handle) if closing else cuda.get("cuMemAlloc_v2", 2 * MIB)
    thread = threading.Thread(target=release)
    with stream.hold(0.6) as latch:
        thread.start()
        time.sleep(0.1)
        calls.query_pointer(memory.address)
        observe("a pointer query is held up", latch.timed_out)
        copy = memory.address, memory.address + 4096, 4096, other_stream.handle
        cuda.call("cuMemcpyDtoDAsync_v2", *copy)
        cuda.call("cuEventSynchronize", calls.recorded_event(other_stream.handle))
        observe("a copy and its event are held up", is_held_up := latch.timed_out)
    thread.join()
    assert is_held_up or not cuda.EMULATED, "driver 580 holds it up, so the emulator must"
    peer.run(calls.free, address)
    assert codes == [0]


def test_asking_for_the_free_memory_does_not_wait(stream):
    with stream.hold(HOLD_LIMIT) as latch:
        cuda.available_memory()
        assert not latch.timed_out


def test_whether_copies_of_pageable_memory_wait_for_their_stream(allocate, stream, observe):
    memory, host = allocate(MIB), np.zeros(MIB, np.uint8)
    ends = {"HtoD": (memory.address, host.ctypes.data), "DtoH": (host.ctypes.data, memory.address)}
    for direction, (target, source) in ends.items():
        copy = f"cuMemcpy{direction}Async_v2", target, source, MIB, stream.handle
        observe(f"{direction} waits", waited := calls.waits_for(stream, cuda.call, *copy)[0])
    assert waited, "the download's data must be there when it returns"
