"""Calling a class on a request, a message or a communicator makes a copy of it."""

import gc
import weakref

import numpy as np
import pytest

import gpucomm
from tests.mpi4py_programs.checks import mpi_error, pass_round
from tests.objects.arrays import check, on_device
from tests.support import cuda
from tests.support.messages import MIB, RTS_SIZE, Buffer, held, unintercepted


def copy_on_temporary(kind, start, size):
    """A copy of a request that has died, and a weak reference to the array that only it held."""
    array = np.full(size, 7, np.uint8)
    watched, request = weakref.ref(array), kind(start(array))
    del array
    gc.collect()
    assert watched() is not None
    return request, watched


@pytest.mark.parametrize("env", [{}, {"GPUCOMM_DRIVER": "none"}])
@pytest.mark.mpi(ranks=1)
def test_a_copy_of_a_request_keeps_the_buffer_until_it_completes(comm, env):
    from mpi4py import MPI

    class Tagged(MPI.Request):
        pass

    for kind in (MPI.Request, Tagged, lambda request: MPI.Request(Tagged(request))):
        for size in (8, MIB):
            received = np.zeros(size, np.uint8)
            request, sent = copy_on_temporary(kind, lambda array: comm.Issend(array, 0), size)
            comm.Recv(received)
            assert request.wait() is None and sent() is None and (received == 7).all()

        request, room = copy_on_temporary(kind, comm.Irecv, 8)
        comm.Send(bytes(8), 0)
        request.Wait()
        assert room() is None

        if env:  # with a driver, a collective holds its own buffers, and only while it runs
            request, room = copy_on_temporary(kind, comm.Ibcast, 8)
            request.Wait()
            assert room() is None

        request = kind(comm.issend("x" * MIB, 0))
        litter = [b"y" * MIB for _ in range(4)]
        assert comm.recv() == "x" * MIB and request.wait() is None
        del litter


@pytest.mark.mpi(ranks=1)
def test_a_copy_of_a_persistent_request_keeps_the_buffer(comm):
    from mpi4py import MPI

    def started(array):
        request = comm.Ssend_init(array, 0)
        request.Start()
        return request

    for start in (lambda array: comm.Ssend_init(array, 0), started):
        request, sent = copy_on_temporary(MPI.Prequest, start, MIB)
        for turn in range(2):
            if turn or start is not started:
                request.Start()
            received = np.zeros(MIB, np.uint8)
            comm.Recv(received)
            request.Wait()
            assert sent() is not None and (received == 7).all()
        request.Free()
        del request
        assert sent() is None


@pytest.mark.mpi(ranks=1)
def test_a_freed_request_holds_its_host_buffer_as_long_as_mpi4pys(comm):

    for each in (unintercepted(comm), comm):
        request, sent = copy_on_temporary(lambda it: it, lambda a, c=each: c.Issend(a, 0), MIB)
        request.Free()
        assert sent() is not None
        each.Recv(np.zeros(MIB, np.uint8))
        del request
        assert sent() is None


@pytest.mark.mpi(ranks=1)
def test_a_copy_of_a_message_receives_it(comm):
    from mpi4py import MPI

    for receive in (gpucomm.Message.recv, lambda message: message.irecv().wait()):
        sending = comm.isend(["text", on_device(MIB, 2)], 0)
        original = comm.mprobe()
        text, array = receive(gpucomm.Message(original))
        assert text == "text"
        check(array, MIB, 2)
        sending.wait()
        with mpi_error(MPI.ERR_REQUEST):
            original.recv()

    for size in (8, RTS_SIZE, MIB):  # the probe has to open the last two
        received, sending = Buffer(size), comm.Isend(Buffer(size, seed=1).array, 0)
        original = comm.Mprobe()
        copy = gpucomm.Message(original)
        assert copy and copy == original and copy != gpucomm.Message()
        del original
        copy.Recv(received.array)
        assert not copy
        received.check_seed(1)
        sending.Wait()


@pytest.mark.mpi
def test_a_copy_of_a_communicator_that_idup_is_still_making(comm):
    from mpi4py import MPI

    if comm.rank == 1:
        comm.recv(source=0)  # so that rank 0's cannot be complete
    new, request = comm.Idup()
    copies = [gpucomm.Intracomm(new), gpucomm.Comm(new.nosync())]
    if comm.rank == 0:
        with mpi_error(MPI.ERR_COMM):
            new.Dup()
        comm.send(None, 1)
    request.Wait()
    for each in (new, *copies):
        pass_round(each)
        check(each.bcast(on_device(8, 3)), 8, 3)
    new.Free()
    assert not any(copies)


@pytest.mark.mpi(ranks=1)
def test_free_reaches_a_copy_that_was_never_used(comm):
    from mpi4py import MPI

    for kind in (gpucomm.Intracomm, gpucomm.Comm):
        for free in (MPI.Comm.Free, lambda made: unintercepted(made).Free()):
            made = comm.Dup()
            copy = kind(made)
            free(made)
            assert free is not MPI.Comm.Free or not copy
            successor = comm.Dup()  # which may get the same handle
            with mpi_error(MPI.ERR_COMM):
                copy.Send(b"lost", 0)
            assert not successor.Iprobe()
            successor.Free()


@pytest.mark.mpi(ranks=1)
@pytest.mark.parametrize("nosync_first", [True, False])
def test_nosync_keeps_the_stream_of_on_stream(comm, nosync_first):
    pass_round(comm)  # a first use may wait for the device
    stream, sent, received = cuda.Stream(), Buffer(8, seed=1), Buffer(8, "host")
    if nosync_first:
        ordered = comm.nosync().on_stream(stream.handle)
    else:
        ordered = comm.on_stream(stream.handle).nosync()
    with held(stream):
        stream.fill(sent.address, 5, 8)
        sending = ordered.Isend(sent.array, 0)
        assert not sending.Test()
    comm.Recv(received.array)
    sending.Wait()
    received.check(np.full(8, 5, np.uint8))
