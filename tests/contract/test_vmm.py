"""VMM memory: exporting it, mapping it twice, replacing it, and access to it by device."""

import contextlib
import ctypes
import os
import socket
import time
from ctypes import byref, c_int, c_uint64

import numpy as np
import pytest

from tests.contract import calls
from tests.contract.calls import HOLD_LIMIT, MIB
from tests.contract.process import Process
from tests.support import cuda
from tests.support.cuda import DESCRIPTOR

BUFFER_ID, ALLOWED_HANDLE_TYPES, MAPPING_BASE, MEMORY_BLOCK_ID = 7, 14, 19, 20
PIECE = (2 if cuda.EMULATED else 20) * MIB


def attribute(address, name):
    value = c_uint64()
    cuda.call("cuPointerGetAttribute", byref(value), name, address)
    return value.value


def ids_of(address):
    """By the one call that gpucomm makes."""
    names = (c_int * 4)(BUFFER_ID, MEMORY_BLOCK_ID, MAPPING_BASE, ALLOWED_HANDLE_TYPES)
    values = (c_uint64 * 4)()
    slots = (c_uint64 * 4)(*(ctypes.addressof(values) + 8 * n for n in range(4)))
    cuda.raw("cuPointerGetAttributes", 4, names, slots, address)
    return tuple(values)


def unmap(address, nbytes):
    """All its pieces in one call."""
    cuda.call("cuMemUnmap", address, nbytes)
    cuda.call("cuMemAddressFree", address, nbytes)


def pieces_under(address, nbytes):
    """The base and the size of each."""
    pieces, end = [], address + nbytes
    while address < end:
        code, base, size = calls.address_range(address)
        assert code == 0
        pieces.append((base, size))
        address = base + size
    return pieces


def export_piece(base):
    handle, descriptor = cuda.get("cuMemRetainAllocationHandle", base), c_int()
    cuda.call("cuMemExportToShareableHandle", byref(descriptor), handle, DESCRIPTOR, 0)
    cuda.call("cuMemRelease", handle)
    return descriptor.value


def send_pieces(path, address, nbytes):
    """Returns their sizes, and the address's offset in the first."""
    pieces = pieces_under(address, nbytes)
    descriptors = [export_piece(base) for base, _ in pieces]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.connect(path)
        socket.send_fds(sender, [b"."], descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    return [size for _, size in pieces], address - pieces[0][0]


@contextlib.contextmanager
def imported(exporter, path, address, nbytes):
    """The address in this process, and the seconds that importing and mapping took."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(str(path))
        sizes, offset = exporter.run(send_pieces, str(path), address, nbytes)
        descriptors = socket.recv_fds(receiver, 1, len(sizes))[1]
    start = time.perf_counter()
    base = cuda.get("cuMemAddressReserve", sum(sizes), 2 * MIB, 0, 0)
    for piece, descriptor in enumerate(descriptors):
        handle = cuda.get("cuMemImportFromShareableHandle", descriptor, DESCRIPTOR)
        cuda.call("cuMemMap", base + sum(sizes[:piece]), sizes[piece], 0, handle, 0)
        cuda.call("cuMemRelease", handle)
        os.close(descriptor)
    cuda.set_access(base, sum(sizes), 0)
    yield base + offset, time.perf_counter() - start
    cuda.synchronize()
    unmap(base, sum(sizes))


def test_the_address_range_is_one_piece_and_the_handle_types_are_those_asked_for():
    pieces, private = cuda.Pieces(3, PIECE), cuda.Pieces(1, handle_types=0)
    under = pieces_under(pieces.address + 5, 2 * PIECE)
    assert under == [(pieces.start_of(n), PIECE) for n in range(3)]
    assert (ids_of(pieces.address)[3], ids_of(private.address)[3]) == (DESCRIPTOR, 0)
    with pytest.raises(cuda.CudaError, match="cuMemExportToShareableHandle"):
        export_piece(private.address)
    pieces.free()


def test_each_piece_has_its_own_id_and_so_has_one_that_replaces_it(observe):
    pieces = cuda.Pieces(2, PIECE)
    assert ids_of(pieces.address) == ids_of(pieces.address + PIECE - 1)
    seen = [ids_of(pieces.address), ids_of(pieces.address + PIECE)]
    for _ in range(5):
        pieces.map(0)
        seen.append(ids_of(pieces.address))
    assert ids_of(pieces.address + PIECE) == seen[1]
    pieces.unmap(0)
    seen.append(ids_of(pieces.address))
    pieces.free()
    observe("buffer id, block id, mapping base, handle types; the last is unmapped", seen)
    assert len(set(seen)) == len(seen)


def test_an_import_has_every_piece_and_outlives_the_original(peer, tmp_path, observe):
    count, data = 52, calls.pattern(3 * PIECE)
    address = peer.run(cuda.Pieces, count, PIECE).address
    peer.run(cuda.write, address + 5, data)
    with imported(peer, tmp_path / "socket", address + 5, count * PIECE - 5) as (mapped, seconds):
        observe(f"ms to import and map {count} pieces", round(1000 * seconds, 2))
        peer.run(unmap, address, count * PIECE)
        assert np.array_equal(calls.pull(mapped, data.size), data)


def test_two_imports_of_a_piece_are_the_same_memory_as_the_original(peer, tmp_path, observe):
    address, data = peer.run(cuda.Pieces, 2, PIECE).address, calls.pattern(1000)
    with (
        imported(peer, tmp_path / "a", address, 2 * PIECE) as (whole, _),
        imported(peer, tmp_path / "b", address + PIECE, 1) as (second, _),
    ):
        cuda.write(whole + PIECE, data)
        assert np.array_equal(calls.pull(second, data.size), data)
        found = calls.query_pointer(second + 5)
        assert (found.type, found.ordinal, found.context, found.start) == (2, 0, 0, second)
        with contextlib.suppress(cuda.CudaError):
            os.close(export_piece(second))
            observe("an import can be exported again", True)
    assert np.array_equal(peer.run(cuda.read, address + PIECE, data.size), data)
    peer.run(unmap, address, 2 * PIECE)


def test_a_handle_mapped_twice_has_access_rights_for_each_mapping(stream):
    pieces, data = cuda.Pieces(1, PIECE, spare=1), calls.pattern(1000)
    handle, again = cuda.get("cuMemRetainAllocationHandle", pieces.address + 5), pieces.start_of(1)
    assert cuda.raw("cuMemMap", again, PIECE, PIECE, handle, 0) != 0  # the offset must be 0
    cuda.call("cuMemMap", again, PIECE, 0, handle, 0)
    cuda.call("cuMemRelease", handle)
    if cuda.EMULATED:  # hardware may fault instead, and that would end the process's CUDA
        assert cuda.raw("cuMemsetD8Async", again, 0, 8, stream.handle) == calls.INVALID_VALUE
        cuda.set_access(again, PIECE, 0, cuda.READ)
        assert cuda.raw("cuMemsetD8Async", again, 0, 8, stream.handle) == calls.INVALID_VALUE
    cuda.set_access(again, PIECE, 0, cuda.READ)
    cuda.write(pieces.address, data)
    pieces.unmap(0)
    assert np.array_equal(cuda.read(again, data.size), data)
    cuda.call("cuMemUnmap", again, PIECE)
    pieces.free()


@pytest.mark.parametrize("kind", ["pool", "vmm"])
def test_the_peer_copy_needs_no_access_to_the_other_gpus_memory(allocate, stream, kind):
    if cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    target, data = allocate(1000, kind), calls.pattern(1000)
    with cuda.pushed(cuda.get("cuDevicePrimaryCtxRetain", 1)):
        source = allocate(1000, kind)
    source.write(data)
    if cuda.EMULATED:
        code = cuda.raw("cuMemcpyDtoDAsync_v2", target.address, source.address, 8, stream.handle)
        assert code == calls.INVALID_VALUE
    ends = target.address, target.context, source.address, source.context
    cuda.call("cuMemcpyPeerAsync", *ends, 1000, stream.handle)
    stream.synchronize()
    assert np.array_equal(target.read(), data)


def test_memory_comes_back_once_its_last_descriptor_is_closed(observe):
    pieces = cuda.Pieces(1, 256 * MIB)
    descriptor = export_piece(pieces.address)
    observe("the descriptor is inheritable", os.get_inheritable(descriptor))
    before = cuda.available_memory()
    pieces.free()
    while_open = cuda.available_memory() - before
    os.close(descriptor)
    once_closed = cuda.available_memory() - before
    observe("MiB back with it open, and closed", [while_open >> 20, once_closed >> 20])
    assert while_open < 128 * MIB < once_closed


def test_whether_mapping_and_unmapping_wait(stream, observe):
    waited, pieces = calls.waits_for(stream, cuda.Pieces, 1, PIECE)
    observe("creating and mapping wait", waited)
    with stream.hold(HOLD_LIMIT) as latch:
        pieces_under(pieces.address, 1)
        os.close(export_piece(pieces.address))
        assert not latch.timed_out
    observe("cuMemUnmap waits", calls.waits_for(stream, pieces.free)[0])


arrays = []


def new_array(framework, data):
    """In the place of the last one, which goes back to the driver if it can. Its address."""
    arrays.clear()
    if framework == "jax":
        import jax

        arrays.append(jax.device_put(data).block_until_ready())
        address = arrays[0].unsafe_buffer_pointer()
    else:
        import torch

        torch.cuda.empty_cache()
        arrays.append(torch.from_numpy(data).cuda())
        address = arrays[0].data_ptr()
    cuda.use_device()
    cuda.synchronize()
    return address


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_framework_s_vmm_memory_can_be_imported(framework, tmp_path, observe):
    pytest.importorskip(framework)
    with Process(PYTORCH_ALLOC_CONF="expandable_segments:True") as exporter:
        for seed in range(2):
            data = calls.pattern(50 * MIB, seed)
            address = exporter.run(new_array, framework, data)
            if not exporter.run(attribute, address, ALLOWED_HANDLE_TYPES) & DESCRIPTOR:
                pytest.skip(f"this {framework} does not allocate exportable VMM memory")
            observe(f"array {seed}: address, ids", [hex(address), exporter.run(ids_of, address)])
            with imported(exporter, tmp_path / str(seed), address, data.size) as (mapped, _):
                assert np.array_equal(calls.pull(mapped, data.size), data)
