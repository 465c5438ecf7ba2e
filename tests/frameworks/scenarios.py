"""What each framework's arrays must do between two ranks."""

import time

import numpy as np

import gpucomm
from tests.support import cuda
from tests.support.messages import unintercepted

DELAY = 0.1
SIZES = (1 << 10, 48 << 20)  # the larger spans several of PyTorch's expandable segments
HOST = np.arange(24, dtype=np.float32).reshape(4, 6)
EXPORTABLE, NOT_EXPORTABLE = {"ipc"}, {"bounce", "staged"}


def plain_barrier():
    from mpi4py import MPI

    unintercepted(MPI.COMM_WORLD).Barrier()


def routes_used():
    """By either rank, since the last reset."""
    from mpi4py import MPI

    mine = {name for name, use in gpucomm.stats()["routes"].items() if use["messages"]}
    return set().union(*unintercepted(MPI.COMM_WORLD).allgather(mine))


def assert_filled(address, nbytes, byte, when):
    found = cuda.read(address, nbytes)
    assert (found == byte).all(), f"{when}, {nbytes} bytes: expected {byte}, not {np.unique(found)}"


def check_stream_order(comm, allocate, stream_handle, routes):
    """Messages follow their streams. `allocate(nbytes)` gives an array whose current stream has
    that handle, which must be a non-blocking one, and its address."""
    stream = cuda.Stream(handle=stream_handle)
    for nbytes in SIZES:
        array, address = allocate(nbytes)
        gpucomm.reset_stats()
        # Setting up a route may wait for the whole device, which would hide a missing wait.
        for _ in range(2):
            _exchange(comm, array, address, nbytes, stream, 1, None, True)
        cases = [(slow_rank, blocking) for slow_rank in (0, 1) for blocking in (True, False)]
        for byte, (slow_rank, blocking) in enumerate(cases, start=2):
            _exchange(comm, array, address, nbytes, stream, byte, slow_rank, blocking)
        used = routes_used()
        assert used and used <= (routes if nbytes == SIZES[-1] else {"inline"}), used


def _exchange(comm, array, address, nbytes, stream, byte, slow_rank, blocking):
    """Rank 0 sends `byte`, and rank 1 first scribbles on its buffer. One of them is slow."""
    is_sender, is_slow = comm.rank == 0, comm.rank == slow_rank
    fill = byte if is_sender else 255
    stream.fill(address, 0 if is_slow else fill, nbytes)
    stream.synchronize()
    plain_barrier()
    if is_slow:
        # A blocking call cannot release the stream, so there it opens by itself.
        latch = stream.hold(DELAY) if blocking else stream.hold()
        stream.fill(address, fill, nbytes)
    if blocking:
        (comm.Send if is_sender else comm.Recv)(array, 1 - comm.rank)
    else:
        request = (comm.Isend if is_sender else comm.Irecv)(array, 1 - comm.rank)
        if is_slow:
            assert not latch.timed_out, "the nonblocking call waited for the GPU"
            time.sleep(DELAY)
            assert not request.Test()
            latch.release()
        request.Wait()
    if not is_sender:
        when = f"slow rank {slow_rank}, blocking {blocking}"
        assert_filled(address, nbytes, byte, when)
        stream.synchronize()
        assert_filled(address, nbytes, byte, f"{when}, after the stream")
    plain_barrier()
