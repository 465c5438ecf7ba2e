"""Streams and events that Python objects own, and the handles of other libraries' streams."""

cimport cython
from libc.string cimport memcpy

from gpucomm._driver.context cimport (
    Context, context_of_stream, enter, is_alive, leave, relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport choose_context, choose_device, make_current, make_current_for
from gpucomm._driver.table cimport (
    GC_EVENT_DISABLE_TIMING, GC_EVENT_INTERPROCESS, GC_NOT_READY, GC_STREAM_LEGACY,
    GC_STREAM_NON_BLOCKING, Fault, check, cu, driver_error, gc_event, gc_ipc_event, gc_result,
    gc_stream,
)

import operator

from gpucomm._base.errors import DriverUnavailableError, UnsupportedError
from gpucomm._driver.table import fork_problem

LEGACY_STREAM = <size_t>GC_STREAM_LEGACY


def stream_handle(stream) -> int:
    """The handle of an int, or of any framework's stream. The null stream is the legacy one."""
    handle = stream
    if type(stream) is int:
        pass  # what DLPack's consumers give, for every array
    elif (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        handle = (protocol() if callable(protocol) else protocol)[1]
    elif any("Stream" in cls.__name__ for cls in type(stream).__mro__):
        # PyTorch before 2.10, torch.Stream, CuPy before 14, then Numba and PyCUDA.
        for name in ("cuda_stream", "native_handle", "ptr", "handle"):
            if hasattr(stream, name):
                handle = getattr(stream, name)
                handle = getattr(handle, "value", handle) or 0
                break
    elif type(stream).__name__ == "CUstream":  # cuda.bindings
        handle = int(stream)
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise TypeError(f"expected a CUDA stream or its handle as an int, not {stream!r}")
    handle = operator.index(handle)
    # The driver follows a handle as a pointer, and no stream lies in the null page.
    if not (0 <= handle <= 2 or 4096 <= handle < 2**64):
        raise ValueError(f"{handle} is not the handle of a CUDA stream")
    return handle or LEGACY_STREAM


cdef int enter_or_refuse(Context *context) except -1:
    if not is_alive(context):
        raise DriverUnavailableError(
            fork_problem() or "the context of this stream or event has ended"
        )
    return make_current(context)


cdef int enter_if_alive(Context *context) noexcept nogil:
    cdef Fault fault
    return enter(context, &fault) if is_alive(context) else -1


cdef int finish(int entered, gc_result code, const char *call) except -1 nogil:
    leave(entered)
    return check(code, call)


cdef int finish_query(int entered, gc_result code, const char *call) except -1:
    if code == GC_NOT_READY:
        leave(entered)
        return False
    return finish(entered, code, call) == 0


@cython.final
cdef class OwnedStream:
    cdef gc_stream stream
    cdef Context *context

    def __init__(self, device, bint non_blocking):
        cdef gc_stream stream = NULL
        cdef unsigned flags = GC_STREAM_NON_BLOCKING if non_blocking else 0
        self.context = choose_context(choose_device(device))
        cdef int entered = enter_or_refuse(self.context)
        with nogil:
            finish(entered, cu.stream_create(&stream, flags), "cuStreamCreate")
        self.stream = stream

    def __dealloc__(self):
        if self.stream != NULL:
            with nogil:
                entered = enter_if_alive(self.context)
                if entered >= 0:
                    cu.stream_destroy(self.stream)
                    leave(entered)

    @property
    def handle(self):
        return <size_t>self.stream

    @property
    def device(self):
        return self.context.device

    def query(self) -> bool:
        cdef int entered = enter_or_refuse(self.context)
        return <bint>finish_query(entered, cu.stream_query(self.stream), "cuStreamQuery")

    def synchronize(self) -> None:
        cdef int entered = enter_or_refuse(self.context)
        with nogil:
            finish(entered, cu.stream_synchronize(self.stream), "cuStreamSynchronize")

    def wait(self, OwnedEvent event not None) -> None:
        cdef int entered = enter_or_refuse(self.context)
        with nogil:
            finish(entered, cu.stream_wait_event(self.stream, event.event, 0), "cuStreamWaitEvent")


@cython.final
cdef class OwnedEvent:
    """A new event, or with `exported` another process's."""

    cdef gc_event event
    cdef Context *context

    def __init__(self, device, bint interprocess, bytes exported=None):
        cdef gc_event event = NULL
        cdef gc_ipc_event handle
        cdef unsigned flags = GC_EVENT_INTERPROCESS if interprocess else 0
        cdef int ordinal = choose_device(device)
        if interprocess and cu.ipc_open_event == NULL:
            raise UnsupportedError("this CUDA driver has no interprocess events")
        if exported is not None and len(exported) != <Py_ssize_t>sizeof(handle):
            raise ValueError("this is not the handle of an interprocess event")
        self.context = choose_context(ordinal)
        cdef int entered = enter_or_refuse(self.context)
        if exported is None:
            with nogil:
                finish(entered, cu.event_create(&event, flags | GC_EVENT_DISABLE_TIMING),
                       "cuEventCreate")
        else:
            memcpy(&handle, <const char *>exported, sizeof(handle))
            with nogil:
                finish(entered, cu.ipc_open_event(&event, handle), "cuIpcOpenEventHandle")
        self.event = event

    def __dealloc__(self):
        if self.event != NULL:
            with nogil:
                entered = enter_if_alive(self.context)
                if entered >= 0:
                    cu.event_destroy(self.event)
                    leave(entered)

    @property
    def device(self):
        return self.context.device

    def export(self) -> bytes:
        cdef gc_ipc_event handle
        cdef int entered = enter_or_refuse(self.context)
        with nogil:
            finish(entered, cu.ipc_export_event(&handle, self.event), "cuIpcGetEventHandle")
        return handle.bytes[:sizeof(handle)]

    def record(self, size_t stream) -> None:
        cdef int entered = enter_or_refuse(self.context)
        with nogil:
            finish(entered, cu.event_record(self.event, <gc_stream>stream), "cuEventRecord")

    def make_wait(self, size_t stream, device) -> None:
        """`device` is that of a default stream, and else None."""
        cdef Fault fault
        cdef Context *context = self.context if device is None else choose_context(device)
        leave(enter_or_refuse(self.context))
        if (context := context_of_stream(context, <gc_stream>stream, &fault)) == NULL:
            raise driver_error(fault)
        cdef int entered = make_current_for(context, <gc_stream>stream)
        with nogil:
            finish(
                entered, cu.stream_wait_event(<gc_stream>stream, self.event, 0), "cuStreamWaitEvent"
            )

    def query(self) -> bool:
        cdef int entered = enter_or_refuse(self.context)
        return <bint>finish_query(entered, cu.event_query(self.event), "cuEventQuery")

    def synchronize(self) -> None:
        cdef int entered = enter_or_refuse(self.context)
        with nogil:
            mode = relax_capture()
            code = cu.event_synchronize(self.event)
            restore_capture(mode)
            finish(entered, code, "cuEventSynchronize")
