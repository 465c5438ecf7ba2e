"""Objects that have a stream, or another option, apart from their handle."""

import functools
from typing import Any, TypeVar

from mpi4py import MPI

from gpucomm._comm.handles import VIEW_SLOT, ViewOptions, handle_state, options_of
from gpucomm._mpi.internals import copy_handle
from gpucomm._p2p.api import CommView

AnyComm = TypeVar("AnyComm", bound=MPI.Comm)


def copy_as(kind: type[AnyComm], comm: MPI.Comm) -> AnyComm:
    """With no MPI call, which a communicator that Idup is still making may not be given."""
    copy = kind.__new__(kind)
    copy_handle(copy, comm)
    return copy


def new_view(kind: type[AnyComm], comm: MPI.Comm, view: ViewOptions) -> AnyComm:
    comm_view = handle_state(comm)
    made = copy_as(kind, comm)
    setattr(made, VIEW_SLOT, view)
    if isinstance(comm_view, CommView):
        comm_view.state.add_member(comm)
        comm_view.state.add_member(made)
    return made


def is_plain(comm: MPI.Comm) -> bool:
    return bool((view := options_of(comm)) and view.is_plain)


@functools.cache
def with_view_slot(kind: Any) -> Any:
    """For a program's own class, whose overrides a view keeps."""
    if hasattr(kind, VIEW_SLOT):
        return kind
    members = {"__slots__": (VIEW_SLOT,), "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), members)


def without_view(comm: MPI.Comm) -> MPI.Comm:
    kinds = (kind for kind in type(comm).__mro__ if issubclass(kind, MPI.Comm))
    return copy_as(next(kind for kind in kinds if not hasattr(kind, VIEW_SLOT)), comm)
