"""Buffers and checks for the multi-rank tests."""

import contextlib
import sys
import time

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.environment import LACKS_THREADS
from tests.support.exporters import export

KIB, MIB = 1024, 1024 * 1024
RTS_SIZE = 3360
INLINE = 64 * KIB
# One on each side of every threshold, and one of several uneven chunks.
SIZES = (1, 8, RTS_SIZE - 1, RTS_SIZE, RTS_SIZE + 1, INLINE, INLINE + 1, 5 * MIB + 13)
SMALL_AND_LARGE = (1000, 300 * KIB)

GUARD_SIZE, GUARD_BYTE, BLANK_BYTE = 256, 0xA5, 0x5A

# Open MPI otherwise writes a message that is too long past the end of the buffer.
NO_OVERRUN = {"OMPI_MCA_smsc": "^cma", "OMPI_MCA_btl_vader_single_copy_mechanism": "none"}


def only(route):
    """The environment in which large messages between ranks can take just that route."""
    return pytest.param(
        {"GPUCOMM_ROUTES": f"inline,{route}", "GPUCOMM_BOUNCE_SIZE": "4M"}, id=route
    )


EACH_ROUTE = [only("ipc"), only("bounce"), only("staged")]


def route_of(env):
    return env["GPUCOMM_ROUTES"].split(",")[-1]


def pattern(size, seed=0):
    return np.frombuffer(np.random.default_rng([seed, size]).bytes(size), np.uint8)


def filled(size, byte):
    return np.full(size, byte, np.uint8)


class Buffer:
    """`size` bytes of any kind of memory between guard bytes; `array` is what to send."""

    def __init__(self, size, kind="device", *, seed=None, framework="cai", stream=None):
        self.size = size
        content = np.full(size + 2 * GUARD_SIZE, GUARD_BYTE, np.uint8)
        inner = content[GUARD_SIZE : GUARD_SIZE + size]
        inner[:] = BLANK_BYTE if seed is None else pattern(size, seed)
        if kind == "host":
            self._host, self.allocation, self.array = content, None, inner
            self.address = inner.ctypes.data
            return
        self.allocation = cuda.Allocation(content.size, kind)
        self.allocation.write(content)
        self.address = self.allocation.address + GUARD_SIZE
        handle = None if stream is None else stream.handle
        self.array = export(framework, self.address, size, np.uint8, stream=handle)

    def read(self):
        content = self._host if self.allocation is None else self.allocation.read()
        assert (content[:GUARD_SIZE] == GUARD_BYTE).all(), "bytes before the buffer were written"
        assert (content[-GUARD_SIZE:] == GUARD_BYTE).all(), "bytes after the buffer were written"
        return content[GUARD_SIZE:-GUARD_SIZE]

    def write(self, content):
        if self.allocation is None:
            self.array[: len(content)] = content
        else:
            self.allocation.write(content, GUARD_SIZE)

    def check(self, expected):
        """The buffer starts with `expected`, and the rest is as it was made."""
        content = self.read()
        wrong = np.flatnonzero(content[: len(expected)] != expected)
        assert wrong.size == 0, f"{wrong.size} of {self.size} bytes are wrong, from {wrong[0]}"
        assert (content[len(expected) :] == BLANK_BYTE).all(), "bytes past the message were written"

    def check_seed(self, seed):
        self.check(pattern(self.size, seed))

    def free(self):
        if self.allocation is not None:
            self.allocation.free()


def unintercepted(comm):
    """The same handle with mpi4py's original methods, which reach MPI as C code does."""
    from gpucomm._mpi import originals

    return originals.Intracomm(comm)


def truncate(comm, source):
    """Receives a large message into a host buffer so small that its send fails too."""
    from mpi4py import MPI

    with pytest.raises(MPI.Exception) as caught:
        comm.Recv(np.zeros(16, np.uint8), source)
    assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE


def routes_used():
    """Messages per route since the last call."""
    routes = gpucomm.stats()["routes"]
    gpucomm.reset_stats()
    return {name: route["messages"] for name, route in routes.items() if route["messages"]}


def swap(comm, sent, received):
    """Each of two ranks sends to the other."""
    comm.Sendrecv(sent.array, 1 - comm.rank, 0, received.array, 1 - comm.rank, 0)


def warm_up(comm, *sizes):
    """First use may wait for the whole device, which a test that holds a stream cannot allow."""
    for size in sizes:
        swap(comm, Buffer(size, seed=0), Buffer(size))
    comm.Barrier()
    gpucomm.reset_stats()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        if LACKS_THREADS and "mpi4py.MPI" in sys.modules:
            sys.modules["mpi4py.MPI"].Request().Test()  # which makes progress
        time.sleep(0.002)


@contextlib.contextmanager
def held(stream):
    """Blocks the stream, and fails if the body had to wait for it."""
    with stream.hold() as latch:
        yield latch
        assert not latch.timed_out, "something waited for a stream that it should not wait for"
