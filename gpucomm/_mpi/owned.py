"""MPI objects that are freed with their last reference, on a thread that may call MPI."""

from collections import deque

from mpi4py import MPI

_deferred = deque["Owned"]()


def _may_call_mpi() -> bool:
    """A garbage collection runs on any thread, and at any time. Any may ask these two."""
    level = MPI.Query_thread()
    return level == MPI.THREAD_MULTIPLE or (level < MPI.THREAD_SERIALIZED and MPI.Is_thread_main())


class Owned:
    """Make one only inside a program's call of MPI, which then frees those that had to wait."""

    __slots__ = ()

    def __init__(self, *arguments: object) -> None:
        while _deferred:
            _deferred.pop().release()

    def release(self) -> None:
        self.free()  # type: ignore[attr-defined]

    def __del__(self) -> None:
        if MPI.Is_finalized():
            return
        if not MPI.Is_initialized() or _may_call_mpi():
            self.release()
        else:
            _deferred.append(self)
