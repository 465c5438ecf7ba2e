"""Memory handles between processes."""

import numpy as np
import pytest

import gpucomm
from tests.contract import calls
from tests.contract.calls import DEVICE, INVALID_CONTEXT, MIB
from tests.contract.process import Process
from tests.support import cuda


def test_both_processes_see_the_same_memory(peer, allocate):
    allocation = allocate(4 * MIB)
    allocation.write(calls.pattern(1000, 1), offset=3 * MIB + 1)
    base = peer.run(calls.open_memory, calls.export(allocation.address))
    assert np.array_equal(peer.run(cuda.read, base + 3 * MIB + 1, 1000), calls.pattern(1000, 1))
    peer.run(cuda.write, base + 7, calls.pattern(1000, 2))
    assert np.array_equal(allocation.read(7, 1000), calls.pattern(1000, 2))
    peer.run(calls.close_memory, base)


def test_export_is_repeatable(peer, allocate, observe):
    allocation = allocate(2 * MIB)
    allocation.write(calls.pattern(64))
    handles = [calls.export(allocation.address) for _ in range(2)]
    observe("two exports give the same handle", handles[0] == handles[1])
    observe("an inner address gives it too", calls.export(allocation.address + 512) == handles[1])
    for handle in handles:
        base = peer.run(calls.open_memory, handle)
        assert np.array_equal(peer.run(cuda.read, base, 64), calls.pattern(64))
        peer.run(calls.close_memory, base)


def test_small_neighbours_open_at_their_own_offsets_and_close_independently(peer, observe):
    data = [calls.pattern(5000, seed) for seed in range(3)]
    addresses, handles = zip(*map(calls.export_new, data), strict=True)
    observe("they share a 2 MiB block", len({address // (2 * MIB) for address in addresses}) == 1)
    assert [calls.query_pointer(address + 9).start for address in addresses] == list(addresses)
    bases = [peer.run(calls.open_memory, handle) for handle in handles]
    for first_open in range(3):
        for base, expected in zip(bases[first_open:], data[first_open:], strict=True):
            assert np.array_equal(peer.run(calls.pull, base + 100, 4900), expected[100:])
        peer.run(calls.close_memory, bases[first_open])
    for address in addresses:
        calls.free(address)


def test_reopening_gives_the_same_address_and_needs_its_own_close(peer):
    address, handle = calls.export_new(calls.pattern(2 * MIB))
    base = peer.run(calls.open_memory, handle)
    assert peer.run(calls.open_memory, handle) == base
    peer.run(calls.close_memory, base)
    assert np.array_equal(peer.run(cuda.read, base, 2 * MIB), calls.pattern(2 * MIB))
    peer.run(calls.close_memory, base)
    assert peer.run(calls.query_pointer, base).type == 0
    calls.free(address)


def test_cuda_visible_devices_does_not_block_an_open(allocate):
    if cuda.device_count() < 2 or not cuda.get("cuDeviceCanAccessPeer", 1, 0):
        pytest.skip("needs two GPUs with peer access")
    allocation = allocate(2 * MIB)
    allocation.write(calls.pattern(1000))
    with Process(CUDA_VISIBLE_DEVICES=gpucomm.cuda.devices()[1].uuid) as other:
        other.run(cuda.use_device)
        base = other.run(calls.open_memory, calls.export(allocation.address))
        assert np.array_equal(other.run(calls.pull, base, 1000), calls.pattern(1000))
        other.run(calls.close_memory, base)


def test_a_process_cannot_open_its_own_handle(allocate):
    assert calls.try_open(calls.export(allocate(2 * MIB).address))[0] == INVALID_CONTEXT


@pytest.mark.parametrize("kind", ["pool", "vmm", "managed"])
def test_other_kinds_refuse_export(allocate, observe, kind):
    code, _ = calls.try_export(allocate(2 * MIB, kind).address)
    observe("the export gives", code)
    assert code != 0
    cuda.synchronize()


@pytest.mark.parametrize("nbytes", [5000, 4 * MIB])
def test_a_mapping_is_device_memory_of_the_opening_context(peer, context, observe, nbytes):
    address, handle = peer.run(calls.export_new, calls.pattern(nbytes))
    base = calls.open_memory(handle)
    found = calls.query_pointer(base + 100)
    observe("the range's offset and size", [found.start - base, found.size])
    observe("exporting a mapping again gives", calls.try_export(base)[0])
    calls.close_memory(base)
    peer.run(calls.free, address)
    assert (found.type, found.context, found.managed, found.pool) == (DEVICE, context, 0, 0)
    assert found.start <= base
    assert found.start + found.size >= base + nbytes


def test_a_mapping_closes_from_another_thread(peer, context):
    def close():
        with cuda.pushed(context):
            calls.close_memory(base)

    address, handle = peer.run(calls.export_new, calls.pattern(2 * MIB))
    base = calls.open_memory(handle)
    calls.in_new_thread(close)
    assert calls.query_pointer(base).type == 0
    peer.run(calls.free, address)


def test_opening_needs_a_context(peer):
    address, handle = peer.run(calls.export_new, calls.pattern(2 * MIB))
    assert calls.in_new_thread(calls.try_open, handle)[0] == INVALID_CONTEXT
    peer.run(calls.free, address)


def _try_read(address, nbytes):
    try:
        return cuda.read(address, nbytes)
    except cuda.CudaError as error:
        return error.code


def test_after_the_exporter_is_killed_nothing_hangs_or_reads_wrong_bytes(observe):
    data = calls.pattern(4 * MIB)
    with Process() as exporter, Process() as importer:
        handles = [exporter.run(calls.export_new, data)[1] for _ in range(2)]
        importer.run(cuda.use_device)
        base = importer.run(calls.open_memory, handles[0])
        exporter.kill()
        with cuda.Allocation(64 * MIB) as newcomer:  # would get the memory, were it free
            cuda.call("cuMemsetD8Async", newcomer.address, 0, newcomer.nbytes, calls.LEGACY)
            cuda.synchronize()
            seen = importer.run(_try_read, base, data.nbytes)
        intact = np.array_equal(seen, data)
        observe("a read gives", seen if isinstance(seen, int) else f"intact: {intact}")
        late_open, _ = importer.run(calls.try_open, handles[1])
        observe("a later open gives", late_open)
        observe("the close gives", importer.run(cuda.raw, "cuIpcCloseMemHandle", base))
    assert intact or isinstance(seen, int)
    assert late_open != 0
