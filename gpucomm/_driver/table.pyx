"""Opens the driver library and fills the function table.

Import must not call cuInit: a child forked after it cannot use CUDA.
"""

from libc.string cimport memset, strerror
from posix.dlfcn cimport RTLD_LOCAL, RTLD_NOW, dlerror, dlopen, dlsym
from posix.unistd cimport getpid

import os

from gpucomm._base import log, settings
from gpucomm._base.errors import DriverError, DriverUnavailableError
from gpucomm._base.text import printable

# Plain libcuda.so may be the toolkit's stub.
SYSTEM_LIBRARY = "libcuda.so.1"
EMULATOR_LIBRARY = os.path.join(
    os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_emulator", "libcuda_emulated.so"
)
cdef str FORKED = (
    "this process was forked after CUDA had started, and so cannot use CUDA: start it with "
    "multiprocessing's spawn or forkserver method, or fork before the first use of a GPU"
)

cdef str library_name = None
cdef str why_unavailable = None
cdef dict optional_features = {}
cdef int started_in = 0  # a forked child must ask again, and is refused


cdef void *open_library(str name) except NULL:
    path = os.fsencode(name)
    cdef void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL)
    if library == NULL:
        raise DriverUnavailableError(f"cannot open {name}: {os.fsdecode(<bytes>dlerror())}")
    log.debug(f"driver: opened {name}")
    return library


cdef dict fill_table(void *library, str name):
    """Returns the capabilities. One that lacks any entry has all of its entries NULL."""
    cdef const gc_driver_entry *entry = gc_driver_entries()
    cdef dict missing = {}
    while entry.symbol != NULL:
        absent = missing.setdefault(entry.capability.decode(), [])
        if dlsym(library, entry.symbol) == NULL:
            absent.append(entry.symbol.decode())
        entry += 1
    if missing[""]:
        raise DriverUnavailableError(f"{name} is refused: it lacks {', '.join(missing[''])}")

    entry = gc_driver_entries()
    while entry.symbol != NULL:
        if not missing[entry.capability.decode()]:
            (<void **>(<char *>&cu + entry.offset))[0] = dlsym(library, entry.symbol)
        entry += 1
    del missing[""]
    for feature, absent in missing.items():
        state = f"off, for lack of {', '.join(absent)}" if absent else "on"
        log.debug(f"driver: capability {feature} is {state}")
    return {feature: not absent for feature, absent in missing.items()}


cdef int load(str choice) except -1:
    global driver_loaded, library_name, optional_features, why_unavailable
    cdef void *library = NULL
    memset(&cu, 0, sizeof(cu))
    if choice == "none":
        why_unavailable = "GPUCOMM_DRIVER is none"
        log.debug(f"driver: host only, because {why_unavailable}")
        return 0
    name = {"": SYSTEM_LIBRARY, "emulated": EMULATOR_LIBRARY}.get(choice, choice)
    try:
        library = open_library(name)
        optional_features = fill_table(library, name)
    except DriverUnavailableError as error:
        if choice:
            raise DriverUnavailableError(printable(f"GPUCOMM_DRIVER={choice}: {error}")) from None
        why_unavailable = str(error)
        # No driver is normal; one that is there and refused is worth a word.
        (log.debug if library == NULL else log.warning)(f"driver: host only, because {error}")
        return 0
    library_name = name
    driver_loaded = True
    return 0


cdef const char *result_name(gc_result code) noexcept nogil:
    cdef const char *name = NULL
    if code < 0:
        return strerror(-code)
    if driver_loaded and cu.error_name(code, &name) == GC_SUCCESS and name != NULL:
        return name
    return "an unknown result"


cdef object driver_error(Fault fault):
    cdef const char *text = NULL
    if not driver_loaded or cu.error_string(fault.code, &text) != GC_SUCCESS or text == NULL:
        text = ""
    return DriverError(
        fault.call.decode(), fault.code, result_name(fault.code).decode(), text.decode()
    )


cdef int check(gc_result code, const char *call) except -1 nogil:
    if code != GC_SUCCESS:
        with gil:
            raise driver_error(Fault(call, code))
    return 0


cdef int require_driver() except -1:
    global started_in
    cdef gc_result code
    if started_in == getpid():
        return 0
    if not driver_loaded:
        raise DriverUnavailableError(
            f"no CUDA driver: {why_unavailable}. To run without a GPU, set GPUCOMM_DRIVER=emulated"
        )
    with nogil:
        code = cu.init(0)
    if code != GC_SUCCESS:
        error = driver_error(Fault("cuInit", code))
        raise DriverUnavailableError(
            FORKED if code == GC_NOT_INITIALIZED
            else f"{library_name} has no usable device: {error}"
        ) from error
    started_in = getpid()
    return 0


def fork_problem() -> str | None:
    """The cause and the cure, in a child that cannot use CUDA. For failures: it may start CUDA."""
    return FORKED if driver_loaded and cu.init(0) == GC_NOT_INITIALIZED else None


def library() -> str | None:
    """The name that the driver was opened by; None when there is none."""
    return library_name


def unavailable_reason() -> str | None:
    return why_unavailable


def capabilities() -> dict[str, bool]:
    return dict(optional_features)


def version() -> int | None:
    """The driver's CUDA version, as 1000 * major + 10 * minor. Needs no cuInit."""
    cdef int number = 0
    return number if driver_loaded and cu.driver_version(&number) == GC_SUCCESS else None


load(settings.DRIVER)
