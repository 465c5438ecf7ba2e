"""What interprocess events cost, and how far the driver lets a host run ahead with them.

Run it on two ranks, which take a GPU each if there are two.
"""

import statistics
import time
from functools import partial

from mpi4py import MPI

from tests.contract import calls
from tests.support import cuda

REPEATS = 200
MOST_AHEAD = 4096
SECONDS_HELD = 2


def microseconds(call):
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def hop(world, stream, record, wait):
    """On the GPUs, from one rank's record to the other's, with all of them queued beforehand."""
    hops = 20
    with stream.hold(SECONDS_HELD):
        for turn in range(hops):
            if turn % 2 == world.rank:
                wait()
                record()
            world.Barrier()
        start = time.perf_counter()
    stream.synchronize()
    return 1e6 * world.allreduce(time.perf_counter() - start, MPI.MAX) / hops


def calls_ahead(stream, call):
    """How many return behind a held stream before one blocks."""
    with stream.hold(SECONDS_HELD):
        for count in range(MOST_AHEAD):
            start = time.perf_counter()
            call()
            if time.perf_counter() - start > SECONDS_HELD / 4:
                return count
    stream.synchronize()
    return MOST_AHEAD


def main():
    world = MPI.COMM_WORLD
    cuda.use_device(world.rank % cuda.device_count())
    stream, flags = cuda.Stream(), calls.DISABLE_TIMING | calls.INTERPROCESS
    own, ordinary = calls.new_event(flags), calls.new_event()
    handles = [calls.export_event(calls.new_event(flags)) for _ in range(REPEATS)]
    theirs, *others = world.sendrecv([calls.export_event(own), *handles], 1 - world.rank)
    record, record_ordinary = (
        partial(cuda.call, "cuEventRecord", event, stream.handle) for event in (own, ordinary)
    )
    wait = partial(cuda.call, "cuStreamWaitEvent", stream.handle, calls.open_event(theirs), 0)
    figures = {
        "us to create one": microseconds(partial(calls.new_event, flags)),
        "us to open one": microseconds(lambda: calls.open_event(others.pop())),
        "us to record an ordinary event": microseconds(record_ordinary),
        "us to record one": microseconds(record),
        "us to queue a wait for one": microseconds(wait),
    }
    stream.synchronize()
    figures["us from one rank's record to the other's"] = hop(world, stream, record, wait)
    for name, call in (("an ordinary event", record_ordinary), ("one", record)):
        figures[f"records of {name} ahead, of {MOST_AHEAD}"] = calls_ahead(stream, call)
    stream.synchronize()
    world.Barrier()
    if world.rank == 0:
        print(*(f"{name:<48}{figure:9.1f}" for name, figure in figures.items()), sep="\n")


if __name__ == "__main__":
    main()
