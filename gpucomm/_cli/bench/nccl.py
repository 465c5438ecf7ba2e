"""NCCL's own calls on float32, as a baseline. They go into the default stream."""

import ctypes
import importlib.util
from pathlib import Path
from typing import Any

from gpucomm._base.errors import GpucommError
from gpucomm._cli.job import RankGroup

_NAME = "libnccl.so.2"
_FLOAT32, _SUM = 7, 0
SYMBOLS = {
    "Allreduce": "ncclAllReduce",
    "Bcast": "ncclBroadcast",
    "Allgather": "ncclAllGather",
    "Alltoall": "ncclAlltoAll",  # from 2.28
}


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)
    bytes: "ctypes.Array[ctypes.c_uint8]"


def _open_library() -> ctypes.CDLL | None:
    """The wheel's comes first, since an older copy would break a later import of PyTorch."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = () if nvidia is None else nvidia.submodule_search_locations or ()
    for path in (*(Path(folder, "nccl/lib", _NAME) for folder in folders), _NAME):
        try:
            return ctypes.CDLL(str(path))
        except OSError:
            continue
    return None


class Nccl:
    """A communicator of the group's ranks. Their devices' contexts must be current."""

    def __init__(self, group: RankGroup, library: Any) -> None:
        self._library, self._comm = library, ctypes.c_void_p()
        library.ncclGetErrorString.restype = ctypes.c_char_p
        identity = _UniqueId()
        if group.leads:
            self._check(library.ncclGetUniqueId(ctypes.byref(identity)))
        group.plain.Bcast(identity.bytes)
        size, rank = group.plain.size, group.plain.rank
        self._check(library.ncclCommInitRank(ctypes.byref(self._comm), size, identity, rank))

    def _check(self, code: int) -> None:
        if code:
            raise GpucommError(f"NCCL failed: {self._library.ncclGetErrorString(code).decode()}")

    def has(self, operation: str) -> bool:
        return hasattr(self._library, SYMBOLS[operation])

    def bind(self, operation: str, source: int, target: int, count: int, root: int = 0) -> Any:
        """A function that queues the call. `count` is that of one block."""
        function, check = getattr(self._library, SYMBOLS[operation]), self._check
        extra = {"Allreduce": [_SUM], "Bcast": [root]}.get(operation, [])
        buffers = ctypes.c_void_p(source), ctypes.c_void_p(target), ctypes.c_size_t(count)
        arguments = (*buffers, _FLOAT32, *extra, self._comm, None)
        return lambda: check(function(*arguments))

    def bind_exchange(
        self, sends: list[tuple[int, int]], receives: list[tuple[int, int]], count: int
    ) -> Any:
        """The same for one group of messages, each an address and a rank."""
        library, check = self._library, self._check
        calls = [
            (function, (ctypes.c_void_p(address), ctypes.c_size_t(count), _FLOAT32, rank))
            for function, messages in ((library.ncclSend, sends), (library.ncclRecv, receives))
            for address, rank in messages
        ]

        def exchange() -> None:
            check(library.ncclGroupStart())
            for function, arguments in calls:
                check(function(*arguments, self._comm, None))
            check(library.ncclGroupEnd())

        return exchange

    def close(self) -> None:
        self._check(self._library.ncclCommDestroy(self._comm))


def connect(group: RankGroup) -> Nccl | str:
    """Collective. A string says why there is none."""
    gpus = [gpu["uuid"] for gpu in group.testbed["gpus"]]
    if group.testbed["emulated"]:
        return "NCCL needs a real GPU"
    if len(set(gpus)) < len(gpus):
        return "NCCL needs a GPU for each rank"
    library = _open_library()
    if not all(group.plain.allgather(library is not None)):
        return f"there is no {_NAME}, which PyTorch and the nvidia-nccl wheels bring"
    return Nccl(group, library)
