"""mpi4py's methods and functions as they are before gpucomm intercepts them.

Through these a call reaches MPI directly, whether or not its handle is wrapped. So does every call
on `Intracomm(comm)`, which is what the benchmarks and the tests compare gpucomm with.
"""

from types import SimpleNamespace
from typing import TYPE_CHECKING

from mpi4py import MPI


def _members(owner: object) -> dict[str, object]:
    return {name: getattr(owner, name, None) for name in dir(owner)}


def _snapshot(owner: object) -> SimpleNamespace:
    return SimpleNamespace(**_members(owner))


def _subclass(kind: type) -> type:
    methods = {name: member for name, member in _members(kind).items() if name[0] != "_"}
    return type(kind.__name__, (kind,), {**methods, "__slots__": (), "__module__": __name__})


if TYPE_CHECKING:
    functions = MPI
    Comm = MPI.Comm
    Intracomm = MPI.Intracomm
    Topocomm = MPI.Topocomm
    Request = MPI.Request
    Prequest = MPI.Prequest
    Message = MPI.Message
    Win = MPI.Win
    File = MPI.File
else:
    functions, Comm, Topocomm = map(_snapshot, (MPI, MPI.Comm, MPI.Topocomm))
    Request, Prequest, Message = map(_snapshot, (MPI.Request, MPI.Prequest, MPI.Message))
    Intracomm, Win, File = map(_subclass, (MPI.Intracomm, MPI.Win, MPI.File))
