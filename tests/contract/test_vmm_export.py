"""Exporting VMM memory by file descriptor, which the emulator does not model."""

import contextlib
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

pytestmark = pytest.mark.gpu

POSIX_DESCRIPTOR = 1
BUFFER_ID, ALLOWED_HANDLE_TYPES, MEMORY_BLOCK_ID = 7, 14, 20
PIECE = 20 * MIB


def attribute(address, name):
    value = c_uint64()
    cuda.call("cuPointerGetAttribute", byref(value), name, address)
    return value.value


def ids_of(address):
    return attribute(address, BUFFER_ID), attribute(address, MEMORY_BLOCK_ID)


def allow_access(address, size):
    access = cuda.MemoryAccess(cuda.Location(1, 0), 3)
    cuda.call("cuMemSetAccess", address, size, byref(access), 1)


def map_new_piece(address):
    properties = cuda.MemoryProperties(1, POSIX_DESCRIPTOR, cuda.Location(1, 0))
    handle = cuda.get("cuMemCreate", PIECE, byref(properties), 0)
    cuda.call("cuMemMap", address, PIECE, 0, handle, 0)
    cuda.call("cuMemRelease", handle)
    allow_access(address, PIECE)


def map_new_pieces(count):
    address = cuda.get("cuMemAddressReserve", count * PIECE, 0, 0, 0)
    for piece in range(count):
        map_new_piece(address + piece * PIECE)
    return address


def unmap(address, sizes):
    for piece, size in enumerate(sizes):
        cuda.call("cuMemUnmap", address + sum(sizes[:piece]), size)
    cuda.call("cuMemAddressFree", address, sum(sizes))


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
    cuda.call("cuMemExportToShareableHandle", byref(descriptor), handle, POSIX_DESCRIPTOR, 0)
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
    base = cuda.get("cuMemAddressReserve", sum(sizes), 0, 0, 0)
    for piece, descriptor in enumerate(descriptors):
        handle = cuda.get("cuMemImportFromShareableHandle", descriptor, POSIX_DESCRIPTOR)
        cuda.call("cuMemMap", base + sum(sizes[:piece]), sizes[piece], 0, handle, 0)
        cuda.call("cuMemRelease", handle)
        os.close(descriptor)
    allow_access(base, sum(sizes))
    yield base + offset, time.perf_counter() - start
    cuda.synchronize()
    unmap(base, sizes)


def test_the_address_range_is_one_piece_and_the_handle_types_are_those_asked_for(allocate):
    address = map_new_pieces(3)
    assert pieces_under(address + 5, 2 * PIECE) == [(address + n * PIECE, PIECE) for n in range(3)]
    assert attribute(address, ALLOWED_HANDLE_TYPES) == POSIX_DESCRIPTOR
    assert attribute(allocate(1000, "vmm").address, ALLOWED_HANDLE_TYPES) == 0
    unmap(address, [PIECE] * 3)


def test_each_piece_has_its_own_id_and_so_has_one_that_replaces_it(observe):
    address = map_new_pieces(2)
    seen = [ids_of(address), ids_of(address + PIECE)]
    for _ in range(5):
        cuda.call("cuMemUnmap", address, PIECE)
        map_new_piece(address)
        seen.append(ids_of(address))
    unmap(address, [PIECE] * 2)
    observe("buffer ids and block ids", seen)
    assert len({buffer_id for buffer_id, _ in seen}) == len(seen)


def test_an_import_has_every_piece_and_outlives_the_original(peer, tmp_path, observe):
    count, data = 52, calls.pattern(3 * PIECE)
    address = peer.run(map_new_pieces, count)
    peer.run(cuda.write, address + 5, data)
    with imported(peer, tmp_path / "socket", address + 5, count * PIECE - 5) as (mapped, seconds):
        observe(f"ms to import and map {count} pieces", round(1000 * seconds, 2))
        peer.run(unmap, address, [PIECE] * count)
        assert np.array_equal(calls.pull(mapped, data.size), data)


def test_whether_mapping_and_unmapping_wait(stream, observe):
    waited, address = calls.waits_for(stream, map_new_pieces, 1)
    observe("creating and mapping wait", waited)
    with stream.hold(HOLD_LIMIT) as latch:
        os.close(export_piece(address))
        assert not latch.timed_out
    observe("cuMemUnmap waits", calls.waits_for(stream, unmap, address, [PIECE])[0])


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


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_framework_s_vmm_memory_can_be_imported(framework, tmp_path, observe):
    pytest.importorskip(framework)
    with Process(PYTORCH_ALLOC_CONF="expandable_segments:True") as exporter:
        for seed in range(2):
            data = calls.pattern(50 * MIB, seed)
            address = exporter.run(new_array, framework, data)
            if not exporter.run(attribute, address, ALLOWED_HANDLE_TYPES) & POSIX_DESCRIPTOR:
                pytest.skip(f"this {framework} does not allocate exportable VMM memory")
            observe(f"array {seed}: address, ids", [hex(address), exporter.run(ids_of, address)])
            with imported(exporter, tmp_path / str(seed), address, data.size) as (mapped, _):
                assert np.array_equal(calls.pull(mapped, data.size), data)
