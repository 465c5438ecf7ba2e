"""What one call of `share` offers: the arrays that it keeps alive, and their description."""

import contextlib
from collections.abc import Iterator

from gpucomm._arrays.api import Description
from gpucomm._base.errors import BufferAccessError, BufferTypeError, BufferValueError
from gpucomm._sharing import attachment, layout, source, tree, wire
from gpucomm._sharing.copying import isolated_copies


class Exported:
    """Call `is_ready` on one thread at a time, and `drop` only once no call can be under way."""

    def __init__(self, given: object, *, copy: bool, counts_opens: bool) -> None:
        self._root: tree.Node
        is_tree = tree.is_container(given)
        self._root, leaves = tree.flatten(given) if is_tree else (tree.ONE_ARRAY, [given])
        self._number = 0  # of the array that an error is about
        self._earlier_exporters: set[bytes] = set()
        with self._naming_the_array() if is_tree else contextlib.nullcontext():
            arrays = []
            for self._number, leaf in enumerate(leaves):
                arrays.append(_describe(leaf, copy))
            self._arrays = arrays = isolated_copies(arrays) if copy else arrays
            locations = self._locate()
        records = list(map(layout.encode_array, arrays, locations))
        self.reply = layout.encode(self._root, records, self._earlier_exporters, counts_opens)
        self._root = None
        streams = {(source.context_number(a), a.stream_handle): a for a in arrays if a.nbytes}
        self._queued_work = list(map(source.QueuedWork, streams.values()))

    def is_ready(self) -> bool:
        """Whether the work that was queued before `share` has ended."""
        return all(work.is_done() for work in self._queued_work)

    def drop(self) -> None:
        self._queued_work, self._arrays = [], []

    @contextlib.contextmanager
    def _naming_the_array(self) -> Iterator[None]:
        try:
            yield
        except (BufferAccessError, BufferTypeError, BufferValueError) as error:
            path = tree.path_to(self._root, self._number)
            raise type(error)(f"tree{path}: {error}") from error.__cause__

    def _locate(self) -> list[layout.Location]:
        """Arrays that lie together get one handle, so that a consumer maps nothing twice."""
        arrays = self._arrays
        handles = [(b"", array.address) for array in arrays]
        own = []
        for number, imported in enumerate(attachment.find_imports(arrays)):
            if imported is not None:
                handles[number] = imported[:2]
                self._earlier_exporters |= imported[2]
            elif arrays[number].nbytes:
                own.append(number)
        for run, end in _runs(arrays, own):
            self._number = run[0]
            handle = source.export_from(arrays[run[0]], end)
            for number in run:
                handles[number] = handle
        return [
            layout.Location(allocation, source.device_of(array), array.address - base)
            for array, (allocation, base) in zip(arrays, handles, strict=True)
        ]


def _describe(leaf: object, copy: bool) -> Description:
    array = source.describe_device_array(leaf)
    if len(array.element.name) > wire.MAX_REPLY_SIZE // 8:
        raise BufferTypeError("the array's record type has too many fields: share it as bytes")
    if array.nbytes and source.is_own_copy(array) and not copy:
        raise BufferAccessError("the array exports only copies of itself: pass copy=True")
    return array


def _runs(arrays: list[Description], numbers: list[int]) -> Iterator[tuple[list[int], int]]:
    """Those that one handle serves, by address, and where their bytes end."""
    run: list[int] = []
    end = 0
    for number in sorted(numbers, key=lambda n: arrays[n].address + arrays[n].low):
        array = arrays[number]
        if run and not (array.allocation == arrays[run[0]].allocation and source.joins(array, end)):
            yield run, end
            run, end = [], 0
        run.append(number)
        end = max(end, array.address + array.high)
    if run:
        yield run, end
