"""An object whose arrays cannot all be sent fails its receiver, which does not wait for them."""

import copyreg
import pickle

import pytest

import gpucomm
from tests.objects.arrays import await_snapshots, check, on_device
from tests.support import cuda
from tests.support.messages import KIB

pytestmark = pytest.mark.mpi

SIZES = (3000, 2000, 1000)
OUT_OF_MEMORY, UNKNOWN = 2, 999
LOST = "rank 0 could not send"


def arrays():
    return [on_device(size) for size in SIZES]


def still_works(comm):
    cuda.clear_faults()
    await_snapshots()
    for received in (comm.sendrecv(arrays(), 1 - comm.rank), comm.bcast(arrays())):
        for array, size in zip(received, SIZES, strict=True):
            check(array, size)
    await_snapshots()
    comm.Barrier()


def fail_in_turn(comm, symbol, code, call):
    """Fails each of rank 0's calls of the symbol, and returns the outcomes on both ranks."""
    outcomes, sent = [], arrays()
    for nth in range(1, 100):
        cuda.reset_counters()
        if comm.rank == 0:
            cuda.inject_fault(symbol, code, nth)
        try:
            received, error = call(sent), None
        except gpucomm.GpucommError as caught:
            # Tracebacks hold the snapshots, and on Python 3.10 its context's does too.
            received, error = None, caught.with_traceback(None)
            error.__context__ = None
        await_snapshots()
        was_reached = comm.bcast(cuda.counters()[symbol] >= nth)
        cuda.clear_faults()
        if error is None and received is not None:
            for array, size in zip(received, SIZES, strict=True):
                check(array, size)
        assert error is None or symbol in str(error) or LOST in str(error), error
        outcome = tuple(comm.allgather(error and type(error)))
        if not was_reached:
            assert outcome == (None, None)
            return set(outcomes)
        outcomes.append(outcome)
    raise AssertionError(f"{symbol} is called without end")


@pytest.mark.emulator
def test_the_driver_fails_for_one_array_of_several(comm):
    def send(sent):
        if comm.rank == 1:
            return comm.recv(source=0)
        try:
            return comm.send(sent, 1)
        except gpucomm.DriverError as error:
            if error.code == OUT_OF_MEMORY:  # then nothing was sent, and the receiver waits on
                comm.send(None, 1)
            raise

    def scatter(sent):
        return comm.scatter([None, sent])

    failed, told = gpucomm.DriverError, gpucomm.TransferError
    still_works(comm)
    for symbol in ("cuMemcpyDtoHAsync", "cuStreamIsCapturing"):
        for code in (OUT_OF_MEMORY, UNKNOWN):
            # Once one array has gone, the sender cannot take the object back.
            first = (failed, None if code == OUT_OF_MEMORY else told)
            assert fail_in_turn(comm, symbol, code, send) == {first, (None, told)}
            assert fail_in_turn(comm, symbol, code, scatter) == {(failed, told)}
            # The root's copy for itself comes last.
            assert fail_in_turn(comm, symbol, code, comm.bcast) == {(failed, told), (failed, None)}
        still_works(comm)


@pytest.mark.emulator
def test_failures_around_the_snapshot(comm):
    still_works(comm)
    sent = arrays()
    # This one shows only once the send has started.
    if comm.rank == 0:
        cuda.inject_fault("cuEventQuery", UNKNOWN)
        cuda.inject_fault("cuEventSynchronize", UNKNOWN)
        comm.send(sent, 1)
    else:
        with pytest.raises(gpucomm.TransferError, match=f"{LOST} the device arrays"):
            comm.recv(source=0)
    comm.Barrier()
    still_works(comm)

    # Idle scratch makes way for a snapshot that finds no memory.
    array = on_device(100 * KIB)
    assert gpucomm.stats()["scratch"]["idle_bytes"] > 0
    cuda.inject_fault("cuMemAlloc", OUT_OF_MEMORY, nth=1)
    sending = comm.isend(array, 1 - comm.rank)
    assert gpucomm.stats()["scratch"]["idle_bytes"] == 0
    comm.Barrier()
    check(comm.recv(source=1 - comm.rank), array.size)
    sending.wait()


class Unspeakable(Exception):
    pass


@pytest.mark.mpi(fresh=True)
def test_a_serialiser_of_the_programs_own(comm):
    from mpi4py import MPI

    def as_numpy(array):
        return list, (array.to_numpy().tolist(),)

    def dumps(obj, protocol=None):
        if getattr(getattr(obj, "function", None), "__name__", "") in refused:
            raise Unspeakable(obj.function.__name__)
        pickles.append(pickle.dumps(obj, protocol))
        return pickles[-1]

    refused, pickles, array = set(), [], on_device(100 * KIB)
    copyreg.pickle(gpucomm.DeviceArray, as_numpy)
    MPI.pickle.__init__(dumps, pickle.loads)
    try:
        check(comm.sendrecv(array, 1 - comm.rank), array.size)
        assert copyreg.dispatch_table[gpucomm.DeviceArray] is as_numpy
        with pytest.raises(gpucomm.TransferError, match="only inside its own message"):
            pickle.loads(pickles[0])

        refused = {"load_pickled_object", "open_broadcast"}
        for name, sent in (("scatter", [array, array]), ("bcast", array)):
            expected = gpucomm.TransferError if comm.rank else Unspeakable
            with pytest.raises(expected, match="|".join(refused)):
                getattr(comm, name)(sent)
    finally:
        MPI.pickle.__init__()
        del copyreg.dispatch_table[gpucomm.DeviceArray]
    await_snapshots()
    check(comm.bcast(array), array.size)
