"""The driver through ctypes, the same on the emulator and on a GPU, without gpucomm's own classes.

Nothing here is freed by the garbage collector: a free waits for every stream, and would hang a
test at a random point.
"""

import contextlib
import ctypes
import functools
import itertools
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64
from pathlib import Path

import numpy as np

from gpucomm._driver import table

EMULATED = table.library() == table.EMULATOR_LIBRARY
NOT_READY = 600
HOLD_LIMIT = 20.0


class CudaError(RuntimeError):
    def __init__(self, symbol, code):
        name = ctypes.c_char_p()
        raw("cuGetErrorName", code, byref(name))
        super().__init__(f"{symbol} failed with {(name.value or b'?').decode()} ({code})")
        self.code = code


@functools.cache
def library():
    assert table.library() is not None, table.unavailable_reason()
    return ctypes.CDLL(table.library())


def raw(symbol, *arguments):
    """Call exactly that symbol and return its code. Python integers are passed as 64 bits."""
    wide = [c_uint64(int(x)) if isinstance(x, int | np.integer) else x for x in arguments]
    return getattr(library(), symbol)(*wide)


def call(symbol, *arguments):
    code = raw(symbol, *arguments)
    if code != 0:
        raise CudaError(symbol, code)


def get(symbol, *arguments):
    """The unsigned value that a call writes through its first parameter."""
    result = c_uint64()
    call(symbol, byref(result), *arguments)
    return result.value


# Devices and contexts


def device_count():
    call("cuInit", 0)
    return get("cuDeviceGetCount")


def use_device(n=0):
    """Make the device's primary context current in this thread, and return it."""
    call("cuInit", 0)
    context = get("cuDevicePrimaryCtxRetain", n)
    call("cuCtxSetCurrent", context)
    return context


def current_context():
    """0 if there is none. Does not start CUDA."""
    context = c_uint64()
    raw("cuCtxGetCurrent", byref(context))
    return context.value


def primary_is_active(n):
    flags, active = c_int(), c_int()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxGetState", n, byref(flags), byref(active))
    return bool(active.value)


def create_context(n=0):
    call("cuInit", 0)
    context = get("cuCtxCreate_v2", 0, n)
    get("cuCtxPopCurrent_v2")
    return context


def context_id(context):
    identity = c_uint64()
    call("cuCtxGetId", context, byref(identity))
    return identity.value


@contextlib.contextmanager
def pushed(context):
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        get("cuCtxPopCurrent_v2")


def synchronize():
    """Wait for all work in the current context."""
    _some_context()
    call("cuCtxSynchronize")


def _some_context():
    return current_context() or use_device(0)


def _once_per_context(make):
    made = {}

    def find():
        identity = context_id(current_context())
        if identity not in made:
            made[identity] = make()
        return made[identity]

    return find


# Memory


class Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class MemoryProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", Location),
        ("unused", c_uint64 * 2),
    )


class MemoryAccess(ctypes.Structure):
    _fields_ = (("location", Location), ("flags", c_int))


DESCRIPTOR, FABRIC = 1, 8  # the handle types
NO_ACCESS, READ, READ_WRITE = 0, 1, 3


def set_access(address, nbytes, device, flags=READ_WRITE):
    call("cuMemSetAccess", address, nbytes, byref(MemoryAccess(Location(1, device), flags)), 1)


class Pieces:
    """VMM memory on the current device, as an allocator that grows and shrinks has it: `count`
    pieces of at least `piece_size`, in a reservation with room for `spare` more."""

    def __init__(self, count, piece_size=1, *, spare=0, handle_types=DESCRIPTOR):
        self.context = _some_context()
        self.device = get("cuCtxGetDevice")
        self._properties = MemoryProperties(1, handle_types, Location(1, self.device))
        granularity = get("cuMemGetAllocationGranularity", byref(self._properties), 0)
        self.piece_size = -(-piece_size // granularity) * granularity
        self.nbytes, self._reserved = count * self.piece_size, (count + spare) * self.piece_size
        self.address = get("cuMemAddressReserve", self._reserved, 0, 0, 0)
        self._mapped = set()
        for piece in range(count):
            self.map(piece)

    def start_of(self, piece):
        return self.address + piece * self.piece_size

    def map(self, piece):
        """A new one, in the place of any that is there."""
        if piece in self._mapped:
            self.unmap(piece)
        handle = get("cuMemCreate", self.piece_size, byref(self._properties), 0)
        call("cuMemMap", self.start_of(piece), self.piece_size, 0, handle, 0)
        call("cuMemRelease", handle)
        set_access(self.start_of(piece), self.piece_size, self.device)
        self._mapped.add(piece)

    def unmap(self, piece):
        call("cuMemUnmap", self.start_of(piece), self.piece_size)
        self._mapped.remove(piece)

    def free(self):
        for piece in list(self._mapped):
            self.unmap(piece)
        call("cuMemAddressFree", self.address, self._reserved)


@_once_per_context
def _private_stream():
    return get("cuStreamCreate", 1)


def write(address, host_array):
    """Copy to any address, in the current context, ordered with no other stream."""
    data = np.ascontiguousarray(host_array)
    _copy(address, data.ctypes.data, data.nbytes)


def read(address, nbytes):
    """Copy from any address, in the current context, ordered with no other stream."""
    data = np.empty(nbytes, np.uint8)
    _copy(data.ctypes.data, address, nbytes)
    return data


def _copy(target, source, nbytes):
    _some_context()
    if nbytes:
        stream = _private_stream()
        call("cuMemcpyAsync", target, source, nbytes, stream)
        call("cuStreamSynchronize", stream)


class Allocation:
    """Memory of one kind in the current context. As a context manager it frees itself."""

    KINDS = ("device", "pool", "vmm", "managed", "pinned")

    def __init__(self, nbytes, kind="device"):
        assert kind in self.KINDS, kind
        self.nbytes, self.kind, self.context = nbytes, kind, _some_context()
        self._freed = False
        stream = _private_stream()
        size = max(nbytes, 1)
        if kind == "device":
            self.address = get("cuMemAlloc_v2", size)
        elif kind == "managed":
            self.address = get("cuMemAllocManaged", size, 1)
        elif kind == "pinned":
            self.address = get("cuMemHostAlloc", size, 1)
        elif kind == "pool":
            self.address = get("cuMemAllocAsync", size, stream)
            call("cuStreamSynchronize", stream)
        else:
            self._pieces = Pieces(-(-size // (2 << 20)))
            self.address = self._pieces.address

    def write(self, host_array, offset=0):
        assert 0 <= offset <= self.nbytes - np.asarray(host_array).nbytes
        with pushed(self.context):
            write(self.address + offset, host_array)

    def read(self, offset=0, nbytes=None):
        nbytes = self.nbytes - offset if nbytes is None else nbytes
        assert 0 <= offset <= self.nbytes - nbytes
        with pushed(self.context):
            return read(self.address + offset, nbytes)

    def free(self):
        if self._freed:
            return
        self._freed = True
        with pushed(self.context):
            if self.kind == "vmm":
                self._pieces.free()
            else:
                call("cuMemFreeHost" if self.kind == "pinned" else "cuMemFree_v2", self.address)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.free()


def available_memory():
    available, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(available), byref(total))
    return available.value


# Streams


class Latch(ctypes.Structure):
    """What a held stream watches. Releasing it is one store."""

    _fields_ = (("_released", c_uint32), ("_timed_out", c_uint32), ("_limit_ns", c_uint64))

    def release(self):
        self._released = 1

    @property
    def timed_out(self):
        return bool(self._timed_out)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.release()


class _HostLatches:
    """The emulator runs each stream's host functions on a thread of their own."""

    def enqueue(self, stream, seconds):
        latch = Latch(0, 0, int(seconds * 1e9))
        # Never freed, since a stream may still be watching it while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(latch))
        call("cuLaunchHostFunc", stream, library().gpucomm_emulator_await_latch, byref(latch))
        return latch


class _KernelLatches:
    """A GPU may run the host functions of all streams on one thread, so a kernel waits instead.

    Allocating, loading and a first launch can all wait for the device, so they happen here.
    """

    COUNT = 65536

    def __init__(self):
        source = Path(__file__).with_name("latch.ptx").read_bytes()
        module = get("cuModuleLoadData", source)
        self._kernel = get("cuModuleGetFunction", module, b"await_latch")
        portable_and_mapped = 3
        address = get("cuMemHostAlloc", self.COUNT * ctypes.sizeof(Latch), portable_and_mapped)
        self._latches = (Latch * self.COUNT).from_address(address)
        self._turns = itertools.cycle(range(self.COUNT))

        stream, scratch = _private_stream(), get("cuMemAlloc_v2", 4 << 20)
        self.enqueue(stream, 0)
        for offset, nbytes in itertools.product((0, 1), (1, 4096, 1 << 20)):
            call("cuMemsetD8Async", scratch + offset, 0, nbytes, stream)
            call("cuMemcpyDtoDAsync_v2", scratch + (2 << 20), scratch + offset, nbytes, stream)
            read(scratch, nbytes)
        call("cuMemFree_v2", scratch)

    def enqueue(self, stream, seconds):
        latch = self._latches[next(self._turns)]
        latch.__init__(0, 0, int(seconds * 1e9))
        address = c_uint64(ctypes.addressof(latch))
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(address))
        call("cuLaunchKernel", self._kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, None)
        return latch


_latches = _once_per_context(_HostLatches if EMULATED else _KernelLatches)


class Stream:
    """A new stream in the current context, or with `handle` one that exists there."""

    def __init__(self, blocking=False, *, handle=None):
        self.context = _some_context()
        self._latches = _latches()
        self.handle = get("cuStreamCreate", int(not blocking)) if handle is None else handle

    def synchronize(self):
        with pushed(self.context):
            call("cuStreamSynchronize", self.handle)

    def is_idle(self):
        with pushed(self.context):
            code = raw("cuStreamQuery", self.handle)
        if code not in (0, NOT_READY):
            raise CudaError("cuStreamQuery", code)
        return code == 0

    def fill(self, address, byte, nbytes):
        with pushed(self.context):
            call("cuMemsetD8Async", address, byte, nbytes, self.handle)

    def delay(self, seconds):
        self.hold(seconds)

    def hold(self, limit=HOLD_LIMIT):
        """Block the stream until the latch is released, or for `limit` seconds."""
        with pushed(self.context):
            return self._latches.enqueue(self.handle, limit)

    @contextlib.contextmanager
    def capturing(self, mode=0):
        """Capture, in GLOBAL mode by default. Raises at the end if the capture was invalidated."""
        graph = c_uint64()
        with pushed(self.context):
            call("cuStreamBeginCapture_v2", self.handle, mode)
        try:
            yield self
        finally:
            with pushed(self.context):
                code = raw("cuStreamEndCapture", self.handle, byref(graph))
                if graph:
                    call("cuGraphDestroy", graph)
        if code != 0:
            raise CudaError("cuStreamEndCapture", code)

    def destroy(self):
        with pushed(self.context):
            call("cuStreamDestroy_v2", self.handle)


def legacy_stream():
    return Stream(handle=1)


def per_thread_stream():
    """The handle names a different stream in each thread that uses it."""
    return Stream(handle=2)


# The emulator's controls


def counters():
    """Totals since the last reset, and gauges. A symbol is listed with and without its _v2."""
    counter = library().gpucomm_emulator_counter
    counter.restype = ctypes.c_char_p
    values, value = {}, ctypes.c_longlong()
    for index in itertools.count():
        name = counter(index, byref(value))
        if name is None:
            return values
        values[name.decode()] = values[name.decode().removesuffix("_v2")] = value.value


def reset_counters():
    library().gpucomm_emulator_reset_counters()


def inject_fault(symbol, code, nth=None):
    """Fail the nth call from now (1 is the next), or every call. 700 and its like are sticky."""
    fault = f"{symbol}={code}" if nth is None else f"{symbol}={code}@{nth}"
    call("gpucomm_emulator_inject", fault.encode())


def make_opens_wait():
    call("gpucomm_emulator_inject", b"opens-wait")


def corrupt_peer_copies(only="copies"):
    """Copies through an IPC mapping, or from or to another device, deliver inverted bytes, and so
    do kernels on a mapping. `only` may be their "loads" or their "stores"."""
    call("gpucomm_emulator_inject", f"corrupt-peer-{only}".encode())


def clear_faults():
    library().gpucomm_emulator_clear_faults()
