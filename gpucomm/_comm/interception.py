"""Does for mpi4py's methods what a PMPI layer does for MPI's functions: puts gpucomm's in their
place, by the tables in `methods`. So a handle is wrapped, not an object.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from mpi4py import MPI

from gpucomm._comm import (
    buffered,
    constructors,
    low_thread_level,
    matched,
    methods,
    persistent,
    request,
    split_and_free,
)
from gpucomm._comm.collectives import Collectives
from gpucomm._comm.copied import communicators, files, local, windows
from gpucomm._comm.entry import comm_entry, entry
from gpucomm._comm.guards import guarded
from gpucomm._comm.info import info_with_cuda
from gpucomm._comm.methods import Policy
from gpucomm._comm.object_collectives import ObjectCollectives
from gpucomm._comm.objects import Objects
from gpucomm._comm.point_to_point import PointToPoint
from gpucomm._mpi.internals import replace
from gpucomm._p2p.api import finalize

Method = Callable[..., Any]

_MESSAGES = {**vars(PointToPoint), **vars(Objects)}
_COLLECTIVES = {**vars(Collectives), **vars(ObjectCollectives)}
# These take mpi4py's method first.
_CONSTRUCTORS: dict[str | Policy, Method] = {
    Policy.DERIVES: constructors.derive,
    Policy.CONNECTS: constructors.connect,
    Policy.FREES: split_and_free.release,
    "Create_intercomm": constructors.join_groups,
    **dict.fromkeys(("Clone", "Dup", "Dup_with_info"), constructors.duplicate),
    **dict.fromkeys(("Idup", "Idup_with_info"), constructors.start_duplicating),
}
_BARRIERS: dict[str, Method] = {
    "Ibarrier": constructors.start_barrier,
    "Barrier_init": constructors.after_idups,
}
_ON_COPIES: dict[object, Callable[[Method], Method]] = {
    MPI.File: files.method,
    MPI.Win: windows.method,
    MPI.Datatype: local.method,
    MPI.Op: local.method,
}
_RAISING_NO_LATE_FAILURE = (Policy.FREES, Policy.HOST_ONLY, Policy.CONNECTS, Policy.NAMES_CUDA)
# Where the calls on objects take a buffer for the pickle: its position and its keyword.
_PICKLE_BUFFERS = {"recv": (1, "buf"), "irecv": (1, "buf"), "sendrecv": (4, "recvbuf")}


def own_methods(owner: object) -> Iterator[tuple[str, Method]]:
    """The public ones that a class, or mpi4py's module, defines itself. None is bound."""
    for name, member in list(vars(owner).items()):
        function = getattr(member, "__func__", member)
        if not name.startswith("_") and callable(function) and hasattr(function, "__code__"):
            yield name, function


def takes_buffer(method: Method) -> bool:
    notes = [str(note) for name, note in method.__annotations__.items() if name != "return"]
    return any("buf" in note.lower() and not note.startswith("Callable") for note in notes)


def _put(owner: object, name: str, function: Method) -> None:
    member = vars(owner).get(name)
    if name.startswith("__"):
        replace(owner, name, function)
    elif isinstance(member, classmethod):
        replace(owner, name, classmethod(entry(function, like=member.__func__)))
    else:
        replace(owner, name, entry(function, like=member))


def _without_wrapping(name: str, original: Method, policy: Policy) -> Method:
    if policy is Policy.OBJECTS:
        parameter = _PICKLE_BUFFERS.get(name)
        return original if parameter is None else guarded(original, parameter=parameter)
    return buffered.around(original) if "_buffer" in name else communicators.method(original)


def _comm_method(kind: type, name: str, original: Method, policy: Policy) -> Method:
    if_wrapped: Method
    if_host_only: Method
    if_plain: Method | None = None
    if (constructor := _CONSTRUCTORS.get(name) or _CONSTRUCTORS.get(policy)) is not None:
        if_wrapped = if_host_only = partial(constructor, original)
        if name == "Split":
            if_wrapped = partial(split_and_free.split, original)
        if policy is not Policy.FREES:
            if_plain = partial(constructors.after_idups, original)
    elif policy is Policy.BARRIER:
        if_wrapped = partial(_BARRIERS[name], original) if name in _BARRIERS else original
        if_host_only = original
    elif policy is Policy.NAMES_CUDA:
        if_wrapped = if_host_only = partial(info_with_cuda, original)
    elif policy is Policy.HOST_ONLY:
        if_wrapped = if_host_only = guarded(original)
    else:
        if_wrapped = _MESSAGES.get(name) or _COLLECTIVES.get(name) or buffered.around(original)
        if_host_only = _without_wrapping(name, original, policy)
        if name in _COLLECTIVES:
            if_plain = partial(constructors.plain_collective, if_host_only)
    return comm_entry(
        kind,
        original,
        if_wrapped=if_wrapped,
        if_host_only=if_host_only,
        if_plain=if_plain,
        if_threadless=low_thread_level.comm_method(name, if_wrapped),
        raises_late_failures=policy not in _RAISING_NO_LATE_FAILURE,
        is_watched=name in methods.WAITING_INSIDE_MPI,
    )


def _intercept_comm_class(kind: type) -> None:
    for name, original in own_methods(kind):
        policy = methods.COMMUNICATOR.get(name, Policy.HOST_ONLY)
        if policy is Policy.UNCHANGED or name == "free":  # which calls Free
            continue
        if not isinstance(vars(kind)[name], classmethod):
            replace(kind, name, _comm_method(kind, name, original, policy))
        elif policy in _CONSTRUCTORS:
            _put(kind, name, partial(_CONSTRUCTORS[policy], original))
        else:
            _put(kind, name, guarded(original))


def _from_handle(original: Method, cls: type, /, *arguments: Any, **keywords: Any) -> Any:
    made = original(cls, *arguments, **keywords)
    if isinstance(made, MPI.Message):
        matched.adopt_match(made)
    else:
        persistent.adopt_persistent(made)
    return made


def _intercept(owner: object, table: Mapping[str, Policy], ours: Mapping[str, Method]) -> None:
    for name, original in own_methods(owner):
        policy = table.get(name, Policy.HOST_ONLY if takes_buffer(original) else Policy.UNCHANGED)
        if owner is MPI.Win and name == "Create":
            _put(owner, name, partial(windows.create, original))
        elif policy in (Policy.HOST_ONLY, Policy.WINDOW, Policy.OWN_MEMORY):
            _put(owner, name, guarded(original))
        elif owner is MPI.Win and policy is Policy.ENDS_COPIED:
            replace(owner, name, windows.completing_method(original))
        elif policy in (Policy.COPIED, Policy.KERNEL, Policy.ENDS_COPIED):
            replace(owner, name, _ON_COPIES[owner](original))
        elif policy is Policy.CONVERTS:
            _put(owner, name, partial(_from_handle, original))
        elif policy is Policy.DEVICE and name not in ours:
            _put(owner, name, buffered.around(original))
    for name, function in ours.items():
        _put(owner, name, function)


def install() -> None:
    for kind in list(vars(MPI).values()):
        if isinstance(kind, type) and issubclass(kind, MPI.Comm):
            _intercept_comm_class(kind)
    _intercept(MPI.Request, methods.REQUEST, request.METHODS)
    _intercept(MPI.Prequest, methods.REQUEST, persistent.METHODS)
    _intercept(MPI.Message, methods.MESSAGE, matched.METHODS)
    for name, table in methods.OTHER_CLASSES.items():
        _intercept(getattr(MPI, name), table, {})
    _intercept(MPI, methods.FUNCTIONS, {"Finalize": partial(finalize, MPI.Finalize)})
