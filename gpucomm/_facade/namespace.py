"""What `gpucomm.MPI` has in place of mpi4py's names. If MPI is running, import is collective."""

from mpi4py import MPI

from gpucomm._comm import agreement, buffered, classes, views
from gpucomm._comm.entry import entry
from gpucomm._comm.predefined import WRAPPED
from gpucomm._facade import stand_ins

# `gpucomm run` replaces these in mpi4py's own module.
PLAIN_CONSTANTS = {"COMM_WORLD": MPI.COMM_WORLD, "COMM_SELF": MPI.COMM_SELF}
_plain_init_thread = MPI.Init_thread

_constants = {name: stand_ins.Intracomm(plain) for name, plain in PLAIN_CONSTANTS.items()}
WRAPPED.update(_constants)


def _wrap_constants() -> None:
    # In place, because the program may hold them already.
    for comm in _constants.values():
        if (endpoint := classes.wrap_if_possible(comm)) is not None:
            views.adopt(comm, endpoint)
            comm.__class__ = stand_ins.Intracomm


@entry
def Init_thread(required: int = MPI.THREAD_MULTIPLE) -> int:
    """Start MPI and wrap COMM_WORLD. Asks for THREAD_MULTIPLE, which serves any lower level."""
    provided = _plain_init_thread(max(required, MPI.THREAD_MULTIPLE))
    _wrap_constants()
    return provided


@entry
def Init() -> None:
    """Start MPI with THREAD_MULTIPLE, and wrap COMM_WORLD."""
    Init_thread()


# Compiled extensions never look at these, so they may go in mpi4py's own module too.
VALUES = {**_constants, "Init": Init, "Init_thread": Init_thread}
REPLACEMENTS = {
    **VALUES,
    **stand_ins.CLASSES,
    "Attach_buffer": buffered.Attach_buffer,
    "Detach_buffer": buffered.Detach_buffer,
    "Flush_buffer": buffered.Flush_buffer,
    "Iflush_buffer": buffered.Iflush_buffer,
}

if agreement.mpi_is_running():
    _wrap_constants()
