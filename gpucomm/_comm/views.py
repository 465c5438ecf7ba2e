"""Ties a communicator object to the endpoint of its handle."""

import time
from typing import Any, TypeVar

from mpi4py import MPI

from gpucomm._comm import family
from gpucomm._comm.agreement import mpi_is_running
from gpucomm._mpi.table import clear_comm
from gpucomm._transport.endpoint import Endpoint, existing_endpoint

Wrapper = TypeVar("Wrapper", bound=MPI.Comm)


def allocate(kind: type[Wrapper], comm: MPI.Comm | None) -> Wrapper:
    # Our slot makes MPI.Comm every wrapper's C base, so no other __new__ may allocate one.
    return MPI.Comm.__new__(kind, comm)


def await_handle(comm: object) -> None:
    """Before a copy of an object whose Idup is held back, and so has not given it a handle yet."""
    own = getattr(comm, "_endpoint", None)
    while own is not None and own.is_opening and not comm:
        time.sleep(0.001)


def adopt(comm: Any, endpoint: Endpoint) -> None:
    comm._endpoint = endpoint
    family.register(endpoint)
    endpoint.family.add(comm)


def new_view(kind: type[Wrapper], comm: MPI.Comm, endpoint: Endpoint) -> Wrapper:
    await_handle(comm)
    view = allocate(kind, comm)
    adopt(view, endpoint)
    return view


def forget_if_freed(comm: MPI.Comm) -> None:
    """Freeing a communicator through a plain object leaves its views' handles dangling."""
    endpoint = getattr(comm, "_endpoint", None)
    if endpoint is not None and endpoint.is_closed:
        clear_comm(comm)


def endpoint_for_copy(comm: MPI.Comm) -> Endpoint | None:
    """None if the handle is not wrapped. It may be one that Idup is still making."""
    own = getattr(comm, "_endpoint", None)
    if own is not None and own.is_opening:  # so MPI may not be asked about it
        return family.first_endpoint(own)
    forget_if_freed(comm)
    return existing_endpoint(comm, family.family_of) if mpi_is_running() else None


def live_endpoint(comm: MPI.Comm) -> Endpoint | None:
    """The same for a call that needs the communicator now."""
    own = getattr(comm, "_endpoint", None)
    if own is not None and own.is_opening:
        raise MPI.Exception(MPI.ERR_COMM)
    return endpoint_for_copy(comm)
