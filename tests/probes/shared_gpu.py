"""Which work costs more when two processes take turns at it on one GPU than when one repeats it.

Run it on two ranks. A time is the median for queueing the work and synchronising its stream.
"""

import contextlib
import statistics
import time
from ctypes import addressof, c_uint32, c_uint64
from functools import partial
from pathlib import Path

from mpi4py import MPI

from tests.contract import calls
from tests.support import cuda

KIB, MIB = 1 << 10, 1 << 20
REPEATS = 100
UNIFIED, IN_STREAM_ORDER, PREFER_OVERLAP = 4, 1, 1


def words(*values):
    return (c_uint64 * len(values))(*values)


def copy(stream, target, source, size):
    return partial(cuda.call, "cuMemcpyAsync", target, source, size, stream)


def copy_2d(stream, target, source, size):
    width = size // 2
    ends = [word for end in (source, target) for word in (0, 0, UNIFIED, 0, end, 0, size)]
    return partial(cuda.call, "cuMemcpy2DAsync_v2", words(*ends, width, 2), stream)


def copy_batch(stream, target, source, size):
    attributes = (c_uint32 * 6)(IN_STREAM_ORDER, 0, 0, 0, 0, PREFER_OVERLAP)
    lists = words(target), words(source), words(size)
    return partial(cuda.call, "cuMemcpyBatchAsync_v2", *lists, 1, attributes, words(0), 1, stream)


def copy_peer(stream, target, source, size):
    context = cuda.current_context()
    return partial(cuda.call, "cuMemcpyPeerAsync", target, context, source, context, size, stream)


def launch(stream, name, blocks, *addresses):
    module = cuda.get("cuModuleLoadData", Path(__file__).with_suffix(".ptx").read_bytes())
    kernel, values = cuda.get("cuModuleGetFunction", module, name), words(*addresses)
    parameters = words(*(addressof(values) + 8 * index for index in range(len(addresses))))
    parameters.values = values
    grid = blocks, 1, 1, 256, 1, 1, 0
    return partial(cuda.call, "cuLaunchKernel", kernel, *grid, stream, parameters, None)


def copy_by_kernel(stream, target, source, size):
    return launch(stream, b"copy_vectors", size // 4096, target, source)


def kinds_of_work(world, stream):
    """By name, what makes the list of calls."""
    other = 1 - world.rank
    own, pinned = cuda.Allocation(64 * MIB).address, cuda.Allocation(MIB, "pinned").address
    exported = calls.export(cuda.Allocation(64 * MIB).address)
    mapped = calls.open_memory(world.sendrecv(exported, other))
    event = calls.new_event(calls.DISABLE_TIMING | calls.INTERPROCESS)
    peer_event = calls.open_event(world.sendrecv(calls.export_event(event), other))
    record = partial(cuda.call, "cuEventRecord", event, stream)
    wait = partial(cuda.call, "cuStreamWaitEvent", stream, peer_event, 0)

    yield "an event", lambda: [partial(cuda.call, "cuEventRecord", calls.new_event(), stream)]
    yield "an empty kernel", lambda: [launch(stream, b"nothing", 1)]
    yield "an interprocess event", lambda: [record]
    yield "a wait for the peer's, and one", lambda: [wait, record]
    yield (
        "a 256 KiB kernel between those",
        lambda: [wait, copy_by_kernel(stream, own, mapped, 256 * KIB), record],
    )
    small = 8, 4 * KIB, 16 * KIB, 24 * KIB, 32 * KIB, 64 * KIB
    for direction, target, source, ways, sizes in (
        ("download", pinned, own, [copy], small[::5]),
        ("upload", own, pinned, [copy], small),
        ("upload", own, pinned, [copy_2d, copy_batch], small[:3:2]),
        ("own memory", own, own + 32 * MIB, [copy], [256 * KIB]),
        ("mapping", own, mapped, [copy, copy_2d, copy_peer, copy_batch], [8, 256 * KIB, 16 * MIB]),
        ("mapping", own, mapped, [copy_by_kernel], [256 * KIB, 16 * MIB]),
    ):
        for way in ways:
            for size in sizes:
                make = partial(way, stream, target, source, size)
                yield f"{direction}, {size} B, {way.__name__}", lambda make=make: [make()]


def median_microseconds(world, stream, work, working_ranks):
    times = []
    for _ in range(REPEATS):
        for rank in working_ranks:
            if world.rank == rank:
                start = time.perf_counter()
                for call in work:
                    call()
                cuda.call("cuStreamSynchronize", stream)
                times.append(time.perf_counter() - start)
            world.Barrier()
    return 1e6 * statistics.median(times or [0])


def main():
    world = MPI.COMM_WORLD
    cuda.use_device()
    stream = cuda.get("cuStreamCreate", 1)
    has_mps = cuda.get("cuDeviceGetAttribute", 133, 0) if not cuda.EMULATED else 0
    lines = [f"MPS is {'on' if has_mps else 'off'}.", f"{'us for':<42}{'alone':>8}{'in turns':>10}"]
    for name, make in kinds_of_work(world, stream):
        times = None
        with contextlib.suppress(AttributeError, cuda.CudaError):  # the driver lacks or refuses it
            for call in (work := make()):
                call()
            times = [median_microseconds(world, stream, work, ranks) for ranks in ([0], [0, 1])]
        lines.append(f"{name:<42}" + ("{:8.1f}{:10.1f}".format(*times) if times else " refused"))
    if world.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
