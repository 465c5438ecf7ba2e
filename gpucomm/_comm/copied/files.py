"""Reads and writes of a file. Each is one call of MPI's, so it matches those of host ranks."""

from gpucomm._comm.copied.calls import Access, Call, Method, Role, on_copies

# By the file's handle: a split collective that has begun on a copy.
_begun: dict[int, Call] = {}


def _read_or_write(call: Call) -> object:
    name = call.original.__name__
    # After a short read, the status of a collective or a strided one may count the whole buffer.
    call.copy_buffers({"buf": Role(Access.UPDATED if "read" in name.lower() else Access.READ)})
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
    if original.__name__ == "Close":
        return on_copies(original, [], _close, _begun)
    if original.__name__.endswith("_end"):
        return on_copies(original, ["buf"], _end, _begun)
    return on_copies(original, ["buf"], _read_or_write)
