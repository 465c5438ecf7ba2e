"""Checks that run on the ranks of a job."""

import contextlib

import numpy as np
import pytest

from tests.support.messages import SMALL_AND_LARGE, Buffer, routes_used

KINDS = ("device", "host")


def pass_round(comm, kind="device", *, is_wrapped=True):
    """Each rank sends small and large buffers to the next."""
    following, previous = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    routes_used()
    for size in SMALL_AND_LARGE:
        sent, received = Buffer(size, kind, seed=comm.rank), Buffer(size, kind)
        comm.Sendrecv(sent.array, following, 7, received.array, previous, 7)
        received.check_seed(previous)
        sent.free()
        received.free()
    assert kind == "host" or ("inline" in routes_used()) == is_wrapped


def summary(status):
    return status.source, status.tag, status.count


@contextlib.contextmanager
def mpi_error(error_class):
    from mpi4py import MPI

    with pytest.raises(MPI.Exception) as caught:
        yield
    assert caught.value.Get_error_class() == error_class


@contextlib.contextmanager
def attached_buffer(size):
    from mpi4py import MPI

    MPI.Attach_buffer(np.empty(size, np.uint8))
    yield
    MPI.Detach_buffer()
