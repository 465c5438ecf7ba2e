"""Keeps device addresses from an MPI that cannot take them, in calls without device support."""

from gpucomm._arrays.description cimport Description
from gpucomm._arrays.protocols cimport ONLY_LOOKING, WITH_STREAM, find_array
from gpucomm._driver.checked cimport context_of, wait_for_stream
from gpucomm._driver.pointer cimport MEMORY_MANAGED, is_on_device

from mpi4py import MPI

from gpucomm._base.errors import UnsupportedError
from gpucomm._message.screening import holds_device_memory
from gpucomm._mpi.table import supports_cuda


cdef bint hand_over(spec) except -1:
    """Whether MPI can take this device buffer. If so, its stream has caught up."""
    source = spec[0] if isinstance(spec, (list, tuple)) else spec
    cdef Description array = None
    if source is not None and source is not MPI.BOTTOM:
        array = find_array(source, ONLY_LOOKING | WITH_STREAM)
    if not supports_cuda() and (array is None or array.memory.kind != MEMORY_MANAGED):
        return False
    if array is not None and is_on_device(&array.memory) and array.stream != NULL:
        wait_for_stream(array.stream, context_of(&array.memory))
    return True


def guarded(original, *, parameter=None, why=None):
    """mpi4py's method or function. `parameter` is the position and the keyword of its one buffer,
    if the other arguments may be any object. `why` ends the error's text, from the first."""
    owner, _, name = original.__qualname__.rpartition(".")
    cdef bint is_persistent = name.endswith("_init")  # no start would wait for the stream

    def method(*arguments, **keywords):
        if parameter is not None:
            specs = (*arguments[parameter[0]:parameter[0] + 1], keywords.get(parameter[1]))
        else:
            specs = (*arguments[bool(owner):], *keywords.values())
        for spec in specs:
            if spec is None or type(spec) is int or not holds_device_memory(spec):
                continue
            if is_persistent or not hand_over(spec):
                raise UnsupportedError(
                    f"{title(owner, name, arguments)} does not take device buffers"
                    + ("; pass a host copy" if why is None else why(arguments[0]))
                )
        return original(*arguments, **keywords)

    return method


cdef str title(str owner, str name, tuple arguments):
    if not owner:
        return name
    return f"{owner if isinstance(arguments[0], type) else type(arguments[0]).__name__}.{name}"
