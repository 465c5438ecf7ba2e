"""Exported allocations, as the consumer reaches them."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR
from libc.string cimport memcpy

from gpucomm._arrays.api cimport Description
from gpucomm._base.threads cimport monotonic_seconds
from gpucomm._driver.context cimport (
    Context, context_of_memory, enter, is_alive, leave, relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport choose_context
from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport GC_SUCCESS, Fault, cu, driver_error, gc_address, gc_result
from gpucomm._memory.api cimport (
    IpcHandle, Mapping, acquire_mapping, is_span, is_span_gone, process_identity,
    release_and_close_mapping,
)

import bisect

from gpucomm._base import settings
from gpucomm._base.errors import SharingError

cdef enum:
    FIRST_CAPTURE_ERROR = 900
    LAST_CAPTURE_ERROR = 908

# By the base of a mapping of another process's memory: its allocation's record, its size, and how
# many attachments depend on each exporter. Changed only where no Python code can run in between.
cdef dict imports = {}


@cython.final
cdef class Attachment:
    """Holds the mapping until `detach`. An empty array has none, nor has one of this process."""

    cdef readonly gc_address base
    cdef readonly size_t size
    cdef Context *context
    cdef Mapping *mapping
    cdef tuple exporters  # None unless it is counted in `imports`

    def attach(self, bytes allocation not None, int device, tuple exporters not None) -> None:
        """`exporters` must all live for the memory to last."""
        cdef IpcHandle exported
        if not allocation:
            return
        if len(allocation) != <Py_ssize_t>sizeof(IpcHandle):
            raise SharingError("the exporting process sent a reply that cannot be read")
        memcpy(&exported, <const char *>allocation, sizeof(IpcHandle))
        self.size = exported.size
        if exported.process == process_identity():
            self.find_own(&exported)  # the driver refuses a process its own handles
            return
        self.map(&exported, choose_context(device))
        unseen = (allocation, self.size, {})
        cdef dict counts = imports.setdefault(self.base, unseen)[2]
        for exporter in exporters:
            counts[exporter] = counts.get(exporter, 0) + 1
        self.exporters = exporters

    cdef int find_own(self, const IpcHandle *exported) except -1:
        cdef Fault fault
        cdef Memory memory
        cdef Context *context = NULL
        cdef bint is_freed
        with nogil:
            if query_memory(exported.base, &memory, &fault) == 0:
                context = context_of_memory(&memory, &fault)
            is_freed = (
                is_span_gone(exported.buffer_id) if is_span(exported.buffer_id)
                else memory.buffer_id != exported.buffer_id
            )
        if context == NULL:
            raise driver_error(fault)
        if is_freed:
            raise SharingError("the exported memory was freed while it was shared")
        self.base, self.context = exported.base, context
        return 0

    cdef int map(self, const IpcHandle *exported, Context *context) except -1:
        cdef Fault fault
        cdef double deadline = monotonic_seconds() + settings.OPEN_TIMEOUT
        while True:
            with nogil:
                self.mapping = acquire_mapping(exported, context, True, &fault)
            if self.mapping != NULL:
                self.base, self.context = self.mapping.base, context
                return 0
            PyErr_CheckSignals()
            if fault.code != -EINTR or monotonic_seconds() > deadline:
                raise driver_error(fault)

    def detach(self) -> None:
        """Only after `finish_work`: unmapping VMM memory waits for nothing."""
        cdef dict counts
        cdef Mapping *mapping = self.mapping
        if self.exporters is not None:
            counts = imports[self.base][2]
            for exporter in self.exporters:
                counts[exporter] -= 1
                if not counts[exporter]:
                    del counts[exporter]
            if not counts:
                del imports[self.base]
        self.exporters, self.mapping, self.context = None, NULL, NULL
        if mapping != NULL:
            with nogil:
                release_and_close_mapping(mapping)


cdef bint synchronize(Context *context) noexcept nogil:
    cdef Fault fault
    cdef gc_result code = GC_SUCCESS
    cdef int entered, capture_mode
    # One failure need not mean that the work has ended.
    for _ in range(2 if is_alive(context) else 0):
        entered = enter(context, &fault)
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


def finish_work(attachments) -> bool:
    """Waits for their contexts, since work on any of the streams may still use the memory.

    False means that a graph was being captured: nothing was waited for there, so try again later.
    The attempt has invalidated that capture. CUDA cannot say beforehand whether any stream of a
    context is being captured.
    """
    cdef size_t context
    cdef bint is_finished = True
    for context in {<size_t>(<Attachment?>each).context for each in attachments} - {0}:
        with nogil:
            is_finished &= synchronize(<Context *>context)
    return is_finished


def find_imports(list arrays not None) -> list[tuple[bytes, int, set[bytes]] | None]:
    """For each that lies in a view of another process's memory: the allocation's record, its base
    here, and the exporters. The driver would not export that again, so its handle is passed on."""
    cdef Description array
    cdef dict known = imports.copy()
    cdef list bases = sorted(known), found = [None] * len(arrays)
    for number, array in enumerate(arrays if known else ()):
        place = bisect.bisect_right(bases, array.address) - 1
        if place >= 0 and array.nbytes:
            allocation, size, counts = known[bases[place]]
            if array.address < bases[place] + size:
                found[number] = allocation, bases[place], set(counts)
    return found
