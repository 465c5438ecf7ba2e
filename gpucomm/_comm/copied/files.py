"""Reads and writes of a file. Each is one call of MPI's, so it matches those of host ranks."""

from functools import partial
from typing import Any

from mpi4py import MPI

from gpucomm._comm.copied.calls import Access, Call, Method, Role, on_copies
from gpucomm._comm.entry import entry
from gpucomm._mpi import originals, workarounds
from gpucomm._mpi.internals import keep, kept_by
from gpucomm._progress.api import ProgressPause

_LONGEST_PAUSE_SECONDS = 30

# By the file's handle: a split collective that has begun on a copy.
_begun: dict[int, Call] = {}
_pauses_until_end: dict[int, ProgressPause] = {}


def _with_thread_paused(original: Method, file: MPI.File, /, *arguments: Any, **named: Any) -> Any:
    """For as long as the read or write is open. MPI's poll hook still makes progress."""
    handle = file.handle if isinstance(file, MPI.File) else 0  # else mpi4py refuses it
    pause = ProgressPause(_LONGEST_PAUSE_SECONDS)
    try:
        result = original(file, *arguments, **named)
    except BaseException:
        del pause  # which the traceback would keep
        raise
    if isinstance(result, MPI.Request):
        keep(result, (kept_by(result), pause))
    elif original.__name__.endswith("_begin"):
        _pauses_until_end[handle] = pause
    elif original.__name__.endswith(("_end", "Close")):
        _pauses_until_end.pop(handle, None)
    return result


def _make_at_once(call: Call) -> MPI.Request:
    """By the blocking form, which needs no other rank. MPIs hang or crash in the nonblocking one
    when a write fails or a read is short."""
    call.original = getattr(originals.File, call.original.__name__[1:].capitalize())
    status = call.arguments["status"] = MPI.Status()
    call.make()

    def query(asked: MPI.Status) -> None:
        asked.Set_elements(MPI.BYTE, status.Get_elements(MPI.BYTE))

    request = MPI.Grequest.Start(query)
    request.Complete()
    return MPI.Request(request)


def _read_or_write(call: Call) -> object:
    name = call.original.__name__
    # After a short read, the status of a collective or a strided one may count the whole buffer.
    call.copy_buffers({"buf": Role(Access.UPDATED if "read" in name.lower() else Access.READ)})
    if name.startswith("I") and not name.endswith("_all"):
        return _make_at_once(call)
    if not name.endswith("_begin"):
        return call.make()
    call.begin()
    _begun[call.owner.handle] = call
    return None


def _end(call: Call) -> object:
    if (begun := _begun.get(call.owner.handle)) is None:
        return _read_or_write(call)
    call.arguments["buf"] = begun.arguments["buf"]
    result = call.begin()
    del _begun[call.owner.handle]
    begun.end()
    return result


def _close(call: Call) -> None:
    handle = call.owner.handle
    call.begin()
    _begun.pop(handle, None)


def method(original: Method) -> Method:
    if workarounds.PROGRESS_BREAKS_FILES:
        model, original = original, entry(partial(_with_thread_paused, original), like=original)
        vars(original).update(__code__=model.__code__, __defaults__=model.__defaults__)
    if original.__name__ == "Close":
        return on_copies(original, [], _close, _begun)
    if original.__name__.endswith("_end"):
        return on_copies(original, ["buf"], _end, _begun)
    return on_copies(original, ["buf"], _read_or_write)
