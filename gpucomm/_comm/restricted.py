"""Communicators that are held to certain routes, for the tools that test and time each one."""

from collections.abc import Collection

from mpi4py import MPI

from gpucomm._comm import agreement
from gpucomm._comm.classes import Intracomm, wrap
from gpucomm._mpi import originals


def wrap_restricted(comm: MPI.Comm, routes: Collection[str] | None) -> Intracomm:
    """Collective: a new communicator of the same ranks, which has dropped no route yet.

    Its large device messages take only those of `routes` that GPUCOMM_ROUTES allows.
    """
    fresh = MPI.Intracomm(originals.Comm.Split(comm))
    agreement.open_comm_view(fresh, routes)
    return wrap(fresh)
