"""A signal handler that raises does so once the call is over, as in mpi4py."""

import functools
import operator
import random
import signal
import time

import numpy as np
import pytest

import gpucomm

pytestmark = pytest.mark.mpi(fresh=True)


class Alarm(BaseException):
    """Like KeyboardInterrupt, no Exception."""


def interrupted(call, delay, kind):
    """Makes the call with a timer running, and returns its result. As no bytecode lies between the
    two, mpi4py would always make the whole call."""

    def handler(*_):
        raise kind

    results, call_it = [], operator.methodcaller("__call__")
    signal.signal(signal.SIGALRM, handler)
    arm = functools.partial(signal.setitimer, signal.ITIMER_REAL, delay)
    with pytest.raises(kind):
        results.extend(map(call_it, [arm, call]))
        time.sleep(10)
    assert len(results) == 2, "the call was cut short"
    return results[1]


def calls_of(comm, turn):
    """Each is a call, and what turns its result into numbers that should all be `turn`."""
    from mpi4py import MPI

    def state():
        return [gpucomm.to_device(np.full(size, turn)) for size in (10, 20_000, 10)]

    def numbers(objects):
        if isinstance(objects, list):
            return np.concatenate([numbers(it) for it in objects] or [[turn]])
        return objects.to_numpy().ravel() if isinstance(objects, gpucomm.DeviceArray) else [objects]

    def freed(made):
        result = made.bcast(turn)
        made.Free()
        return [result]

    def after(request, result):
        request.Wait()
        return numbers(result)

    peer, call = 1 - comm.rank, functools.partial
    sent, received = gpucomm.to_device(np.full((2, 20_000), turn)), gpucomm.empty((2, 20_000), int)
    yield call(comm.allreduce, turn, MPI.MAX), numbers
    yield call(comm.scan, turn, MPI.MAX), numbers
    yield call(comm.bcast, state()), numbers
    yield call(comm.allgather, state()), numbers
    yield call(comm.alltoall, [state(), state()]), numbers
    yield call(comm.gather, state()), lambda result: numbers(result or turn)
    yield call(comm.scatter, [state(), state()]), numbers
    yield call(comm.sendrecv, state(), peer), numbers
    yield call(comm.isend, state(), peer), lambda request: after(request, comm.recv(None, peer))
    sending = comm.isend(state(), peer)
    yield call(MPI.Request.waitall, [comm.irecv(None, peer)]), lambda result: after(sending, result)
    sending = comm.isend(state(), peer)
    yield comm.mprobe(peer).recv, lambda result: after(sending, result)
    yield call(comm.Allreduce, sent, received, MPI.MAX), lambda _: numbers(received)
    view = received[:, : 1000 + turn]  # of a new shape, which takes Python code to read
    yield call(comm.Ialltoall, sent[:, : 1000 + turn], view), lambda request: after(request, view)
    yield call(comm.Sendrecv_replace, view, peer), lambda _: numbers(view)
    made = []
    yield call(comm.Allreduce_init, sent, received, MPI.MAX), lambda it: made.append(it) or [turn]
    yield call(gpucomm.Prequest.Startall, made), lambda _: after(made[0], received)
    yield comm.Dup, freed
    yield call(comm.Create_cart, [2]), freed
    yield comm.Idup, lambda pair: pair[1].Wait() and freed(pair[0])
    yield call(gpucomm.wrap, MPI.COMM_WORLD.Dup()), freed
    yield comm.Dup().Free, lambda _: [turn]


@pytest.mark.compact
def test_a_handler_that_raises_at_a_random_moment_cuts_no_call_short(comm):
    draw = random.Random(comm.rank)
    for turn in range(12):
        for call, numbers in calls_of(comm, turn):
            result = interrupted(call, 10 ** draw.uniform(-6, -2.5), draw.choice([Alarm, OSError]))
            assert set(numbers(result)) == {turn}, call
    comm.Barrier()
    assert gpucomm.stats()["communicators"]["open"] == 1


def test_ctrl_c_in_a_call_that_waits_for_a_peer(comm):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    if comm.rank:
        time.sleep(0.3)
        comm.allreduce(1)
    else:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            comm.allreduce(1)
    assert comm.allreduce(10) == 20


@pytest.mark.mpi(ranks=1, fresh=True)
def test_handlers_look_and_work_as_they_were_set():
    from mpi4py import MPI

    def handler(number, _frame):
        seen.append(number)

    def operation(left, _right):
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        assert not seen
        return left

    class Operand:
        def __reduce__(self):
            return operation(int, None), ()

    seen = []
    signal.signal(signal.SIGUSR1, handler)
    comm = gpucomm.wrap(MPI.COMM_WORLD)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.signal(signal.SIGUSR2, handler) is signal.SIG_DFL
    comm.bcast(Operand())
    assert seen == [signal.SIGUSR1, signal.SIGUSR2]
    assert signal.signal(signal.SIGUSR1, signal.SIG_IGN) is handler
