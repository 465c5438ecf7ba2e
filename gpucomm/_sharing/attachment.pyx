"""An exported allocation, as the consumer reaches it."""

cimport cython
from libc.string cimport memcpy

from gpucomm._driver.context cimport (
    Context, context_of_memory, enter, is_alive, leave, relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport choose_context
from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport GC_SUCCESS, Fault, cu, driver_error, gc_address, gc_result
from gpucomm._memory.api cimport (
    IpcHandle, Mapping, acquire_mapping, process_identity, release_and_close_mapping,
)

from gpucomm._base.errors import SharingError

cdef enum:
    FIRST_CAPTURE_ERROR = 900
    LAST_CAPTURE_ERROR = 908


@cython.final
cdef class Attachment:
    """Holds the mapping until `detach`. An empty array has none, nor has one of this process."""

    cdef readonly gc_address base
    cdef readonly size_t size
    cdef Context *context
    cdef Mapping *mapping

    def attach(self, bytes allocation not None, int device) -> None:
        cdef Fault fault
        cdef IpcHandle exported
        cdef Memory memory
        cdef Context *context = NULL
        if not allocation:
            return
        if len(allocation) != <Py_ssize_t>sizeof(IpcHandle):
            raise SharingError("the exporting process sent a reply that cannot be read")
        memcpy(&exported, <const char *>allocation, sizeof(IpcHandle))
        if exported.process == process_identity():
            # The driver refuses a process its own handles.
            with nogil:
                if query_memory(exported.base, &memory, &fault) == 0:
                    context = context_of_memory(&memory, &fault)
            if context == NULL:
                raise driver_error(fault)
            if memory.buffer_id != exported.buffer_id:
                raise SharingError("the exported memory was freed while it was shared")
            self.base = exported.base
        else:
            context = choose_context(device)
            with nogil:
                self.mapping = acquire_mapping(&exported, context, True, &fault)
            if self.mapping == NULL:
                raise driver_error(fault)
            self.base = self.mapping.base
        self.size = exported.size
        self.context = context

    def finish_work(self) -> bool:
        """Waits for the context, since work on any of its streams may still use the memory.

        False means that a graph was being captured: nothing was waited for, so try again later.
        The attempt has invalidated that capture. CUDA cannot say beforehand whether any stream
        of a context is being captured.
        """
        cdef Fault fault
        cdef gc_result code = GC_SUCCESS
        cdef int entered, capture_mode
        if self.context == NULL:
            return True
        with nogil:
            # One failure need not mean that the work has ended.
            for _ in range(2 if is_alive(self.context) else 0):
                entered = enter(self.context, &fault)
                if entered < 0:
                    continue
                capture_mode = relax_capture()
                code = cu.context_synchronize()
                restore_capture(capture_mode)
                leave(entered)
                if code == GC_SUCCESS or FIRST_CAPTURE_ERROR <= code <= LAST_CAPTURE_ERROR:
                    break
        # After any other error the context runs nothing more.
        return not FIRST_CAPTURE_ERROR <= code <= LAST_CAPTURE_ERROR

    def detach(self) -> bool:
        """Unmaps after `finish_work`, and is False when that is."""
        if not self.finish_work():
            return False
        if self.mapping != NULL:
            with nogil:
                release_and_close_mapping(self.mapping)
        self.mapping = NULL
        self.context = NULL
        return True
