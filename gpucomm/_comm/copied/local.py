"""Pack, Unpack and Reduce_local. Where all their bytes are on one GPU, they stay there."""

import operator

from mpi4py import MPI

from gpucomm._arrays.api import inspect_message, is_array
from gpucomm._collectives.api import reduce_on_device
from gpucomm._comm.copied.calls import Access, Call, Method, Role, on_copies
from gpucomm._comm.guards import holds_device_memory
from gpucomm._host_copies.api import pack_on_device


def _reduce(call: Call) -> None:
    if not reduce_on_device(call.owner, **call.arguments):
        call.copy_buffers(
            {"inbuf": Role(Access.READ), "inoutbuf": Role(Access.UPDATED)}, call.owner
        )
        call.make()


def _pack_or_unpack(call: Call) -> int:
    """The call is made on just the packed bytes that it needs, from the position 0."""
    arguments, datatype = call.arguments, call.owner
    is_unpacking = call.original.__name__.startswith("Unpack")
    typed, flat = ("outbuf", "inbuf") if is_unpacking else ("inbuf", "outbuf")
    position, extent = operator.index(arguments["position"]), datatype.extent
    count = inspect_message(arguments[typed]).nbytes // extent if extent > 0 else 0
    room = inspect_message(arguments[flat]).nbytes - position
    if position < 0 or room < 0:
        raise MPI.Exception(MPI.ERR_ARG)
    # No element is larger in external32. MPICH's Pack_external_size crashes on some structs.
    size = count * datatype.size
    if "comm" in arguments:
        size = datatype.Pack_size(count, arguments["comm"])
    if size == 0:
        return position
    items = [arguments[typed], count, datatype]
    packed = [arguments[flat], min(size, room), position, MPI.BYTE]
    is_on_device = {name: holds_device_memory(arguments[name]) for name in (typed, flat)}
    keeps_bytes = "comm" in arguments and count * datatype.size == size <= room
    if keeps_bytes and all(is_on_device.values()) and pack_on_device(items, packed, is_unpacking):
        return int(position + size)

    whole = Access.FETCHED if size <= room else Access.UPDATED
    if is_on_device[typed]:
        arguments[typed] = items
        call.copy_buffers({typed: Role(whole if is_unpacking else Access.READ)})
        arguments[typed], _, call.owner = arguments[typed]
    start = 0
    if is_on_device[flat]:
        arguments[flat], arguments["position"], start = packed, 0, position
        call.copy_buffers({flat: Role(Access.READ if is_unpacking else Access.FETCHED)})
        arguments[flat] = arguments[flat][0]
    end: int = call.begin()
    if is_on_device[flat] and not is_unpacking:
        call.copies[flat].written = end
    call.end()
    return start + end


def method(original: Method) -> Method:
    if original.__name__ == "Reduce_local":
        return on_copies(original, ["inbuf", "inoutbuf"], _reduce)
    # An empty device array too, since MPIs refuse its null address here.
    return on_copies(original, ["inbuf", "outbuf"], _pack_or_unpack, is_special=is_array)
