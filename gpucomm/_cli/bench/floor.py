"""What no collective can beat: one kernel in one process, with the traffic of the first rank's GPU.

All of that traffic is in the GPU's own memory, so with several GPUs their links add to it.
"""

from collections.abc import Callable
from time import perf_counter

from gpucomm._cli.bench import arrays, raw
from gpucomm._cli.job import RankGroup


def ranks_on_first_gpu(group: RankGroup) -> int:
    gpus = [gpu["uuid"] for gpu in group.testbed["gpus"]]
    return gpus.count(gpus[0])


def has_floor(group: RankGroup) -> bool:
    return bool(group.testbed["nodes"] == 1 and group.plain.size <= raw.MOST_LISTED)


class Floor:
    def __init__(self, group: RankGroup, largest: int) -> None:
        self._group, self._sharing = group, ranks_on_first_gpu(group)
        # Parts are rounded up to 16 bytes.
        size = self._sharing * largest + 16 * group.plain.size if group.leads else 16
        self._arrays = [
            arrays.allocate_as("gpucomm", (size,), "uint8", group.device) for _ in range(2)
        ]
        self._source, self._target = map(arrays.address, self._arrays)
        raw.clear(self._source, size)

    def loop(self, operation: str, size: int) -> Callable[[int], None]:
        """`size` is that of a rank's receive buffer."""
        parts = self._group.plain.size - (operation == "Bcast")
        each = -(-size * min(self._sharing, parts) // parts // 16) * 16
        sources, targets = (
            [base + index * each for index in range(parts)] for base in (self._source, self._target)
        )
        if not self._group.leads:
            return lambda repeats: None
        if operation in ("Allreduce", "Bcast"):
            operands = sources if operation == "Allreduce" else sources[:1]
            return lambda repeats: raw.sum_floats(targets, operands, each, repeats)
        copies = [(target, source, each) for target, source in zip(targets, sources, strict=True)]
        return lambda repeats: raw.copy_each(copies, repeats)

    def two_launches(self, second: int, repeats: int) -> float:
        """Seconds for a tiny kernel on rank 0, and then one on rank `second`."""
        plain = self._group.plain
        plain.Barrier()
        start = perf_counter()
        for _ in range(repeats):
            for rank in (0, second):
                if rank == plain.rank:
                    raw.sum_floats([self._target], [self._source], 16, 1)
                plain.Barrier()
        return float(plain.bcast((perf_counter() - start) / repeats))
