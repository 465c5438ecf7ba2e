"""Pickles an object by `MPI.pickle`, with a number in the place of each device array."""

import copyreg
import gc
import io
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mpi4py import MPI

from gpucomm._base.errors import TransferError
from gpucomm._objects.array_kinds import Kind, array_classes, kind_of

Arrays = list[tuple[Kind, Any]]


class _ThisThread(threading.local):
    collected: Arrays | None = None  # while a serialiser of the program's own is running
    received: list[Any] | None = None  # while an object is being unpickled


_this_thread = _ThisThread()


def attached_array(number: int) -> Any:
    """Pickles name this function."""
    if _this_thread.received is None:
        raise TransferError("this pickle stands for a device array only inside its own message")
    return _this_thread.received[number]


def _reduce(obj: object, arrays: Arrays) -> Any:
    kind = kind_of(type(obj))
    if kind is None:
        return NotImplemented

    def attach() -> tuple[Callable[[int], Any], tuple[int]]:
        arrays.append((kind, obj))
        return attached_array, (len(arrays) - 1,)

    return kind.reduce(obj, attach)


class _Pickler(pickle.Pickler):
    __slots__ = ("arrays",)
    arrays: Arrays

    def reducer_override(self, obj: object) -> Any:
        return NotImplemented if kind_of(type(obj)) is None else _reduce(obj, self.arrays)


# A serialiser of the program's own, such as cloudpickle or dill, can be reached only through
# copyreg's table. That is global, so our entries are there only while some thread is sending.
_table_lock = threading.Lock()
_table_users = 0
_displaced: dict[type, Callable[[Any], Any] | None] = {}


def _reduce_by_table(obj: object) -> Any:
    arrays = _this_thread.collected
    reduced = NotImplemented if arrays is None else _reduce(obj, arrays)
    if reduced is not NotImplemented:
        return reduced
    reducer = _displaced.get(type(obj))
    return obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL) if reducer is None else reducer(obj)


@contextmanager
def _collecting_by_table(arrays: Arrays) -> Iterator[None]:
    global _table_users
    table, classes = copyreg.dispatch_table, array_classes()
    with _table_lock:
        _table_users += 1
        for cls in classes - _displaced.keys():
            _displaced[cls] = table.get(cls)
            table[cls] = _reduce_by_table
    outer, _this_thread.collected = _this_thread.collected, arrays
    try:
        yield
    finally:
        _this_thread.collected = outer
        with _table_lock:
            _table_users -= 1
            if not _table_users:
                for cls, reducer in _displaced.items():
                    if reducer is None:
                        table.pop(cls, None)
                    else:
                        table[cls] = reducer
                _displaced.clear()


def _is_standard() -> bool:
    """Whether `MPI.pickle` calls `pickle.dumps`, which it tells only the garbage collector."""
    return pickle.dumps in gc.get_referents(MPI.pickle)


def dumps(obj: object) -> tuple[bytes, Arrays]:
    """Without device arrays, the bytes are those of `MPI.pickle.dumps`."""
    arrays: Arrays = []
    if not _is_standard():
        with _collecting_by_table(arrays):
            return MPI.pickle.dumps(obj), arrays
    file = io.BytesIO()
    pickler = _Pickler(file, MPI.pickle.PROTOCOL)
    pickler.arrays = arrays
    pickler.dump(obj)
    return file.getvalue(), arrays


def loads(data: bytes, arrays: list[Any]) -> Any:
    outer, _this_thread.received = _this_thread.received, arrays
    try:
        return MPI.pickle.loads(MPI.buffer(data))
    finally:
        _this_thread.received = outer
