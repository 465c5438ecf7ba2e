"""Buffered sends of device arrays, and the buffers that are attached for them."""

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import (
    MIB,
    SMALL_AND_LARGE,
    Buffer,
    held,
    unintercepted,
    warm_up,
)

pytestmark = pytest.mark.mpi


def is_in_this_mpi(call):
    try:
        call()
    except NotImplementedError:
        return False
    return True


def send_buffered(comm, owner, drain):
    """`owner` has the buffer. `drain` must not finish before a held send has used it."""
    stream, device_array = cuda.Stream(), gpucomm.empty(2 * MIB, np.uint8)
    for size in SMALL_AND_LARGE:
        buffer = Buffer(size, seed=1 if comm.rank == 0 else None, stream=stream)
        if comm.rank == 1:
            comm.Barrier()
            comm.Recv(buffer.array, 0)
            buffer.check_seed(1)
            comm.Recv(buffer.array, 0)
            assert (buffer.read() == 9).all()
            continue
        owner.Attach_buffer(device_array)
        comm.Bsend(buffer.array, 1)
        comm.Barrier()
        with held(stream):
            stream.delay(0.05)
            stream.fill(buffer.address, 9, size)
            request = comm.Ibsend(buffer.array, 1)
        drain()
        assert owner.Detach_buffer() is device_array
        request.Wait()


def test_the_buffer_of_the_process(comm):
    from mpi4py import MPI

    warm_up(comm, *SMALL_AND_LARGE)
    copy, request = comm.Idup()
    comm.Dup()
    request.Wait()
    send_buffered(copy, MPI, lambda: None)

    host = bytearray(MIB)
    MPI.Attach_buffer(host)
    can_flush = is_in_this_mpi(MPI.Flush_buffer)
    assert is_in_this_mpi(MPI.Flush_buffer) == can_flush
    assert MPI.Detach_buffer() is host
    if can_flush:
        send_buffered(comm, MPI, MPI.Flush_buffer)
        send_buffered(comm, MPI, lambda: MPI.Iflush_buffer().Wait())


def test_the_buffer_of_a_communicator(comm):
    from mpi4py import MPI

    host = bytearray(MIB)
    if not is_in_this_mpi(lambda: unintercepted(comm).Attach_buffer(host)):
        with pytest.raises(NotImplementedError) as caught:
            comm.Attach_buffer(gpucomm.empty(MIB, np.uint8))
        assert not isinstance(caught.value, gpucomm.GpucommError)
        return
    assert comm.Detach_buffer() is host
    warm_up(comm, *SMALL_AND_LARGE)
    for drain in (lambda: None, comm.Flush_buffer, lambda: comm.Iflush_buffer().Wait()):
        send_buffered(comm, comm, drain)
    comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    assert comm.Detach_buffer() is MPI.BUFFER_AUTOMATIC
