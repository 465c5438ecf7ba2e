"""The log. It bypasses ``logging`` because most lines come from code that may not take the GIL."""

from libc.stdio cimport fprintf, stderr
from posix.unistd cimport getpid

from gpucomm._base.varargs cimport va_end, va_list, va_start, vsnprintf

from gpucomm._base import settings
from gpucomm._base.text import printable

log_level = settings.LOG_LEVELS.index(settings.LOG)

cdef const char *level_names[4]
level_names[:] = [b"error", b"warning", b"info", b"debug"]


cdef void log(int level, const char *template, ...) noexcept nogil:
    cdef char text[1024]
    cdef va_list arguments
    if level > log_level:
        return
    va_start(arguments, template)
    vsnprintf(text, sizeof(text), template, arguments)
    va_end(arguments)
    fprintf(stderr, "gpucomm[%d] %s: %s\n", <int>getpid(), level_names[level], text)


def debug(text: str) -> None:
    line = printable(text).encode()
    log(LOG_DEBUG, "%s", <const char *>line)


def warning(text: str) -> None:
    line = printable(text).encode()
    log(LOG_WARNING, "%s", <const char *>line)


for name, nearest in settings.unknown_names().items():
    warning(f"{name} is not a setting, and is ignored; the nearest is {nearest}")
