"""Who may take the passthrough route, the only one on which a device address reaches MPI."""

from gpucomm._driver.pointer cimport MEMORY_DEVICE

from gpucomm._base import log, settings
from gpucomm._mpi.table import supports_cuda

cdef bint is_supported = False, was_asked = False


def check_support() -> None:
    """Call once MPI is running, which is when it knows."""
    global is_supported, was_asked
    if "passthrough" in settings.ROUTES and not was_asked:
        is_supported, was_asked = supports_cuda(), True
        if not is_supported:
            log.warning("the passthrough route is refused: this MPI does not report CUDA support")


cdef const char *why_not_passed(const Memory *memory) noexcept nogil:
    if not is_supported:
        return "this MPI does not report CUDA support"
    if memory.kind != MEMORY_DEVICE:
        # An MPI that does not know the newer kinds would read them with the CPU.
        return "MPI is given only memory from cudaMalloc"
    return NULL
