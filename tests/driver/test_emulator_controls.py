"""The emulator's settings, counters and faults, and what it costs its host."""

import ctypes
import os
import resource
import time
import uuid
from ctypes import byref, c_uint64

import numpy as np
import pytest

from tests.contract import calls
from tests.contract.calls import INVALID_VALUE, MIB
from tests.contract.process import Process
from tests.support import cuda

pytestmark = pytest.mark.emulator

OUT_OF_MEMORY, NO_DEVICE, ILLEGAL_ADDRESS, NOT_SUPPORTED = 2, 100, 700, 801


@pytest.fixture(autouse=True)
def context():
    cuda.call("cuInit", 0)
    with cuda.pushed(cuda.get("cuDevicePrimaryCtxRetain", 0)):
        yield
    cuda.clear_faults()


def _devices():
    found = []
    for device in range(cuda.device_count()):
        name, identity = ctypes.create_string_buffer(64), ctypes.create_string_buffer(16)
        cuda.call("cuDeviceGetName", name, len(name), device)
        cuda.call("cuDeviceGetUuid_v2", identity, device)
        found.append((name.value.decode(), f"GPU-{uuid.UUID(bytes=identity.raw)}"))
    return found


def test_visible_devices_are_renumbered_and_keep_their_uuids():
    def devices(visible):
        with Process(GPUCOMM_EMULATOR_DEVICES=4, CUDA_VISIBLE_DEVICES=visible) as process:
            return process.run(_devices)

    every = devices(None)
    assert len({identity for _, identity in every}) == 4
    assert all("emulated" in name for name, _ in every)
    assert devices(f"3,{every[1][1]},{every[0][1][:8]},7,2") == [every[3], every[1], every[0]]


@pytest.mark.parametrize("setting", [{"CUDA_VISIBLE_DEVICES": ""}, {"GPUCOMM_EMULATOR_DEVICES": 0}])
def test_no_visible_device(setting):
    with Process(**setting) as process:
        assert process.run(cuda.raw, "cuInit", 0) == NO_DEVICE


@pytest.mark.parametrize(("visible", "code"), [("1", INVALID_VALUE), ("1,0", 0), ("0", 0)])
def test_a_cgroup_keeps_a_hidden_devices_memory_from_being_opened(visible, code):
    confined = {"CUDA_VISIBLE_DEVICES": visible, "GPUCOMM_EMULATOR_FAULTS": "deny-hidden-devices"}
    with cuda.Allocation(64) as memory, Process(**confined) as process:
        process.run(cuda.use_device)
        assert process.run(calls.try_open, calls.export(memory.address))[0] == code


@pytest.mark.parametrize(
    ("name", "text"),
    [("DEVICES", "17"), ("DELAY_US", "-1"), ("SEED", "1x"), ("FAULTS", "cuMemAloc=2")],
)
def test_a_bad_setting_fails_cuinit_and_is_named(capfd, name, text):
    with Process(**{f"GPUCOMM_EMULATOR_{name}": text}) as process:
        assert process.run(cuda.raw, "cuInit", 0) == INVALID_VALUE
    assert f"GPUCOMM_EMULATOR_{name}" in capfd.readouterr().err


def _try_allocate(nbytes):
    return cuda.raw("cuMemAlloc_v2", byref(c_uint64()), nbytes)


def test_memory_runs_out_and_a_killed_importer_gives_back_what_it_held():
    with Process(GPUCOMM_EMULATOR_MEMORY_MIB=8) as exporter, Process() as importer:
        address, handle = exporter.run(calls.export_new, calls.pattern(6 * MIB))
        importer.run(cuda.use_device)
        importer.run(calls.open_memory, handle)
        exporter.run(calls.free, address)
        assert exporter.run(cuda.counters)["held_bytes"] == 6 * MIB
        assert exporter.run(_try_allocate, 2**64 - 1) == OUT_OF_MEMORY
        assert exporter.run(_try_allocate, 6 * MIB) == OUT_OF_MEMORY
        importer.kill()
        assert exporter.run(_try_allocate, 6 * MIB) == 0


def test_counters_follow_copies_and_a_reset_spares_the_gauges():
    stream = cuda.Stream()
    before = cuda.counters()
    with cuda.Allocation(1000) as memory, cuda.Allocation(300, "pinned") as pinned:
        cuda.reset_counters()
        cuda.call("cuMemcpyHtoDAsync_v2", memory.address, pinned.address, 100, stream.handle)
        cuda.call("cuMemcpyAsync", pinned.address, memory.address, 20, stream.handle)
        cuda.call("cuMemcpyDtoDAsync_v2", memory.address, memory.address + 3, 3, stream.handle)
        counts = cuda.counters()
    stream.destroy()
    assert [counts[f"bytes_{way}"] for way in ("h2d", "d2h", "d2d")] == [100, 20, 3]
    assert [counts[f"copies_{way}"] for way in ("h2d", "d2h", "d2d")] == [1, 1, 1]
    assert (counts["calls"], counts["cuMemcpyAsync"], counts["cuMemcpyDtoDAsync_v2"]) == (3, 1, 1)
    assert counts["allocations"] == counts["device_syncs"] == counts["pageable_copies"] == 0
    assert counts["device_bytes"] - before["device_bytes"] == 1000
    assert counts["pinned_bytes"] - before["pinned_bytes"] == 300
    after = cuda.counters()
    assert (after["frees"], after["device_syncs"]) == (2, 2)
    assert after["device_bytes"] == before["device_bytes"]


def test_the_nth_call_or_every_call_fails():
    event = calls.new_event()
    cuda.inject_fault("cuEventQuery", 999, nth=2)
    assert [cuda.raw("cuEventQuery", event) for _ in range(3)] == [0, 999, 0]
    cuda.inject_fault("cuEventDestroy", NOT_SUPPORTED)
    assert [cuda.raw("cuEventDestroy_v2", event) for _ in range(2)] == [NOT_SUPPORTED] * 2
    cuda.clear_faults()
    cuda.call("cuEventDestroy_v2", event)


@pytest.mark.parametrize("fault", ["cuInit", "cuInit=0", "cuInit=1@0", "cuInit=1@", "cuIni=1"])
def test_a_bad_fault_is_refused(fault):
    assert cuda.raw("gpucomm_emulator_inject", fault.encode()) == INVALID_VALUE
    cuda.call("cuInit", 0)


def test_a_sticky_error_fails_later_calls():
    cuda.inject_fault("cuCtxSynchronize", ILLEGAL_ADDRESS, nth=1)
    assert cuda.raw("cuCtxSynchronize") == ILLEGAL_ADDRESS
    assert _try_allocate(64) == cuda.raw("cuStreamQuery", calls.LEGACY) == ILLEGAL_ADDRESS
    cuda.clear_faults()
    cuda.synchronize()


def test_clearing_a_sticky_error_does_not_revive_the_work_that_it_dropped():
    stream = cuda.Stream()
    with cuda.Allocation(64) as memory:
        memory.write(np.zeros(64, np.uint8))
        with stream.hold():
            stream.fill(memory.address, 7, 64)
            cuda.inject_fault("cuStreamQuery", ILLEGAL_ADDRESS, nth=1)
            assert cuda.raw("cuStreamQuery", stream.handle) == ILLEGAL_ADDRESS
            cuda.clear_faults()
        stream.synchronize()
        assert not memory.read().any()


def test_faults_from_the_environment_and_corrupt_peer_copies():
    faults = "cuIpcOpenMemHandle=801@1, corrupt-peer-copies"
    with Process(GPUCOMM_EMULATOR_FAULTS=faults) as process, cuda.Allocation(64) as memory:
        memory.write(calls.pattern(64))
        handle = calls.export(memory.address)
        own, _ = process.run(calls.export_new, calls.pattern(64))
        assert process.run(calls.try_open, handle)[0] == NOT_SUPPORTED
        base = process.run(calls.open_memory, handle)
        assert (process.run(calls.pull, base, 64) != calls.pattern(64)).all()
        assert (process.run(calls.pull, own, 64) == calls.pattern(64)).all()
        counts = process.run(cuda.counters)
        assert (counts["ipc_opens"], counts["open_mappings"], counts["mapped_bytes"]) == (1, 1, 64)
        process.run(cuda.use_device, 1)
        assert (process.run(calls.pull, own, 64) != calls.pattern(64)).all()


def _export_many(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    cuda.use_device()
    addresses = [cuda.get("cuMemAlloc_v2", 256) for _ in range(count)]
    for index, address in enumerate(addresses):
        cuda.call("cuMemsetD8Async", address, index % 251, 256, calls.LEGACY)
    cuda.synchronize()
    return [calls.export(address) for address in addresses]


def _open_many(handles):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    cuda.use_device()
    bases = [calls.open_memory(handle) for handle in handles]
    return [int(cuda.read(base + 255, 1)[0]) for base in bases[::97]]


def _costs():
    with open("/proc/self/maps") as maps:
        return len(maps.readlines()), len(os.listdir("/proc/self/fd"))


def test_ten_thousand_mappings_cost_no_descriptors_maps_or_files():
    settings = {"GPUCOMM_EMULATOR_DELAY_US": 0}
    with Process(**settings) as exporter, Process(**settings) as importer:
        before = [process.run(_costs) for process in (exporter, importer)]
        values = importer.run(_open_many, exporter.run(_export_many, 10_000))
        assert values == [index % 251 for index in range(0, 10_000, 97)]
        for process, (maps, descriptors) in zip((exporter, importer), before, strict=True):
            assert (np.array(process.run(_costs)) <= (maps + 50, descriptors + 2)).all()
            with open(f"/proc/{process.pid}/maps") as mapped:
                assert "/dev/shm" not in mapped.read()


def _emulator_threads():
    names = []
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/comm") as name:
                names.append(name.read().strip())
        except OSError:  # it has just ended
            continue
    return names.count("emulated stream")


def test_an_idle_stream_has_no_thread():
    stream = cuda.Stream()
    with stream.hold():
        assert _soon(lambda: _emulator_threads() > 0)
    assert _soon(lambda: _emulator_threads() == 0)
    stream.destroy()


def _soon(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_a_process_exits_cleanly_with_work_queued():
    with Process() as process:
        process.run(_hold_the_legacy_stream)
        assert process.close() == 0


def _hold_the_legacy_stream():
    memory, stream = cuda.Allocation(MIB), cuda.legacy_stream()
    stream.hold(60)
    stream.fill(memory.address, 0, MIB)
