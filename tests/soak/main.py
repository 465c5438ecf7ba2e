"""Mixed operations on four ranks of two threads each, on the emulator. It fails on wrong data, on
a hang, and if anything that a process holds is still growing after the warm-up."""

import argparse
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections import Counter

from tests.support.environment import EMULATOR_JOB, LOOPBACK

RANKS, THREADS = 4, 2
# Enough to meet every peer in every kind of round, and to bring the pools near their peaks.
WARM_UP_OPERATIONS = 150_000
EPOCHS = 10
SECONDS_FOR_A_ROUND = 120
ENVIRONMENT = {
    **LOOPBACK,
    **EMULATOR_JOB,
    "GPUCOMM_DRIVER": "emulated",
    "MALLOC_ARENA_MAX": "1",  # new threads would move on to arenas that are not yet resident
    # Small pools reach their limits during the warm-up, and are often full.
    "GPUCOMM_BOUNCE_SIZE": "1M",
    "GPUCOMM_PINNED_LIMIT": "8M",
    "GPUCOMM_LANDING_LIMIT": "1M",
    "GPUCOMM_CHUNK_SIZE": "64K",
    "GPUCOMM_SEGMENT_SIZE": "128K",
    "GPUCOMM_SCRATCH_LIMIT": "4M",
    "GPUCOMM_SHARED_GPU_LIMIT": "100K",  # between the two large sizes
}


def abort(world):
    print(f"rank {world.rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
    time.sleep(0.2)  # an abort discards output that the launcher has not yet forwarded
    world.Abort(1)


def work(worker, total):
    try:
        while worker.counts.total() < total:
            faulthandler.dump_traceback_later(SECONDS_FOR_A_ROUND, exit=True)
            worker.round()
    except BaseException:
        abort(worker.comm)


def soak(world, options):
    import gpucomm
    from tests.soak import holdings
    from tests.soak.worker import Worker

    comm = gpucomm.wrap(world)
    workers = [Worker(comm.Dup(), [options.seed, thread]) for thread in range(THREADS)]
    history, started = [], time.monotonic()
    for epoch in range(EPOCHS + 1):
        total = (WARM_UP_OPERATIONS + options.operations * epoch / EPOCHS) / (RANKS * THREADS)
        threads = [threading.Thread(target=work, args=(worker, total)) for worker in workers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        world.Barrier()
        history.append(holdings.at_rest(world))
        counts = world.allreduce(sum((worker.counts for worker in workers), Counter()))
        if world.rank == 0:
            print(f"{counts.total():>8} at {time.monotonic() - started:3.0f} s:", history[-1])
    routes = {name: route["messages"] for name, route in gpucomm.stats()["routes"].items()}
    if world.rank == 0:
        print("operations:", dict(counts), "\nrank 0's messages:", routes)
    assert all(routes[name] for name in ("host", "inline", "local", "ipc", "bounce", "staged"))
    holdings.check_flat(history)
    holdings.check_no_mapping_is_in_use()
    world.Barrier()
    faulthandler.cancel_dump_traceback_later()
    if world.rank == 0:
        print(f"{counts.total()} operations: the data was right, and nothing grew.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000, help="after the warm-up")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.as_rank:
        from gpucomm._cli.launch import run_ranks

        arguments = ["-u", "-m", "tests.soak.main", "--as-rank", *sys.argv[1:]]
        limit = 600 + options.operations / 200
        sys.exit(run_ranks(RANKS, arguments, environment=ENVIRONMENT | os.environ, timeout=limit))
    faulthandler.enable()
    from mpi4py.MPI import COMM_WORLD

    try:
        soak(COMM_WORLD, options)
    except BaseException:
        abort(COMM_WORLD)


if __name__ == "__main__":
    main()
