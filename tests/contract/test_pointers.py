"""How the kinds of memory are told apart."""

import mmap
from ctypes import byref, c_uint64

import numpy as np
import pytest

from tests.contract import calls
from tests.contract.calls import DEVICE, HOST, INVALID_VALUE, MIB
from tests.support import cuda


def test_ordinary_memory_succeeds_with_zeroes():
    array = np.zeros(100)
    found = calls.query_pointer(array.ctypes.data)
    assert (found.code, found.type, found.managed, found.context, found.pool) == (0, 0, 0, 0, 0)


def test_the_singular_call_refuses_ordinary_memory():
    array = np.zeros(100)
    code = cuda.raw("cuPointerGetAttribute", byref(c_uint64()), 2, array.ctypes.data)
    assert code == INVALID_VALUE


@pytest.mark.parametrize("nbytes", [1000, 3 * MIB + 1])
def test_device_memory_has_a_context_and_its_exact_range(allocate, context, nbytes):
    address = allocate(nbytes).address
    found = calls.query_pointer(address + nbytes - 1)
    assert (found.type, found.context, found.managed, found.pool) == (DEVICE, context, 0, 0)
    assert (found.ordinal, found.start, found.size) == (0, address, nbytes)
    assert calls.address_range(address + 5) == (0, address, nbytes)


def test_pool_memory_has_a_pool(allocate, observe):
    address = allocate(1000, "pool").address
    found = calls.query_pointer(address + 5)
    observe("it has a context", found.context != 0)
    observe("the range's offset and size", [found.start - address, found.size])
    assert (found.type, found.managed, found.ordinal) == (DEVICE, 0, 0)
    assert found.pool != 0
    assert found.start <= address
    assert found.start + found.size >= address + 1000


def test_vmm_memory_has_neither_context_nor_pool(allocate):
    found = calls.query_pointer(allocate(1000, "vmm").address + 5)
    assert (found.type, found.managed, found.ordinal) == (DEVICE, 0, 0)
    assert (found.context, found.pool) == (0, 0)


def test_the_vmm_range_is_the_reservation_and_the_address_range_is_mapped(observe):
    pieces = cuda.Pieces(2, spare=1)
    address, size = pieces.address, pieces.piece_size
    found = calls.query_pointer(address + size + 5)
    code, base, mapped = calls.address_range(address + size + 5)
    observe("the address range's offset and size", [base - address, mapped])
    observe("the type where nothing is mapped", calls.query_pointer(address + 2 * size).type)
    pieces.free()
    assert (found.start, found.size) == (address, 3 * size)
    assert (code, base + mapped) == (0, address + 2 * size)


def test_managed_memory_says_so_and_has_a_range(allocate, observe):
    address = allocate(10000, "managed").address
    found = calls.query_pointer(address + 5)
    observe("its type, and whether it has a context", [found.type, found.context != 0])
    observe("cuMemGetAddressRange gives", calls.address_range(address + 5)[0])
    assert found.managed
    assert (found.ordinal, found.start, found.size) == (0, address, 10000)


def test_pinned_memory_is_host_memory_with_a_range(allocate):
    address = allocate(10000, "pinned").address
    found = calls.query_pointer(address + 5)
    assert (found.type, found.managed, found.start, found.size) == (HOST, 0, address, 10000)


def test_registered_memory_is_pinned_until_it_is_unregistered():
    array = np.frombuffer(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE), np.uint8)
    cuda.call("cuMemHostRegister_v2", array.ctypes.data, MIB, 1)
    found = calls.query_pointer(array.ctypes.data + 5)
    cuda.call("cuMemHostUnregister", array.ctypes.data)
    assert (found.type, found.managed) == (HOST, 0)
    assert calls.query_pointer(array.ctypes.data + 5).type == 0


@pytest.mark.parametrize("kind", cuda.Allocation.KINDS)
def test_the_query_needs_no_context(allocate, kind):
    address = allocate(4096, kind).address
    assert calls.in_new_thread(calls.query_pointer, address) == calls.query_pointer(address)


def test_memory_names_its_own_context_whichever_is_current():
    other = cuda.create_context()
    with cuda.pushed(other):
        address = cuda.get("cuMemAlloc_v2", 4096)
    assert calls.query_pointer(address).context == other
    cuda.call("cuCtxDestroy_v2", other)


@pytest.mark.parametrize("nbytes", [512, 2 * MIB])
def test_buffer_ids_are_never_reused(allocate, nbytes):
    ids = [calls.query_pointer(allocate(nbytes).address).buffer_id for _ in range(2)]
    for _ in range(5):
        with cuda.Allocation(nbytes) as allocation:
            ids.append(calls.query_pointer(allocation.address).buffer_id)
            assert calls.query_pointer(allocation.address + nbytes - 1).buffer_id == ids[-1]
    assert len(set(ids)) == len(ids)
