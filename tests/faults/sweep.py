"""Fails each driver call of a scenario in turn, on each of two ranks, and judges what happens.

The ranks talk to each other through the plain COMM_WORLD, which makes no driver call.
"""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import itertools
import os
import sys
import tempfile
import threading
import time
from typing import NamedTuple

import gpucomm
from tests.sharing.cache import address_of
from tests.support import cuda
from tests.support.messages import unintercepted

OUT_OF_MEMORY, ILLEGAL_ADDRESS, UNKNOWN = 2, 700, 999
STUCK_SECONDS = 20
# A call that is repeated while a rank waits is failed at this many positions, first to last.
MOST_POSITIONS = 12
HELD = ("device_bytes", "pinned_bytes", "open_mappings")
POOLS = ("pinned", "bounce", "send_ring", "scratch", "peer_checks", "ipc_cache")
# More than any scenario has in flight at once; a leak on an error path soon passes it.
MOST_EVENTS = 16


class Fault(NamedTuple):
    rank: int
    symbol: str
    nth: int
    code: int


class Outcome(NamedTuple):
    error: str  # empty if the call succeeded
    log: str
    fired: bool
    fell_back: bool


class Sweep:
    """`scenario` is a class from scenarios.py. With `first_use`, each trial has new contexts, on
    two GPUs, and empty pools; otherwise everything is set up, on one GPU."""

    def __init__(self, comm, scenario, code, first_use):

        self.world, self.root, self.comm = unintercepted(comm), comm, comm.Dup()
        self.kind, self.code, self.first_use, self.rank = scenario, code, first_use, comm.rank
        self.seeds = itertools.count()
        self.doing = ("the start", time.monotonic())

    def run(self):
        """Returns how many faults were injected, and how many of those gave errors."""
        injected = errors = 0
        with self.watched(), contextlib.ExitStack() as lasting:
            if not self.first_use:
                self.scenario = lasting.enter_context(self.fresh_scenario())
                self.trial(None)
            events = cuda.counters()["events"]
            self.trial(None)
            for rank, calls in enumerate(self.world.allgather(self.calls)):
                for symbol, count in calls.items():
                    for nth in positions(count):
                        outcomes = self.trial(Fault(rank, symbol, nth, self.code))
                        injected += outcomes[rank].fired
                        errors += any(outcome.error for outcome in outcomes)
            assert cuda.counters()["events"] <= events + MOST_EVENTS
        self.comm.Free()
        return injected, errors

    @contextlib.contextmanager
    def watched(self):
        def watch():
            while not over.wait(1):
                if time.monotonic() > self.doing[1] + STUCK_SECONDS:
                    os.write(stderr, f"rank {self.rank} hangs in {self.describe()}\n".encode())
                    faulthandler.dump_traceback(stderr)
                    time.sleep(2)  # for the other rank to say the same
                    os._exit(1)

        over, stderr = threading.Event(), os.dup(2)
        with tempfile.TemporaryFile("a+") as self.log:
            threading.Thread(target=watch, daemon=True).start()
            os.dup2(self.log.fileno(), 2)
            try:
                yield
            except BaseException as error:
                raise AssertionError(f"{self.describe()}\n{self.logged()}") from error
            finally:
                over.set()
                os.dup2(stderr, 2)
                os.close(stderr)

    def describe(self):
        return f"{self.kind.__name__}, first use {self.first_use}, {self.doing[0]}"

    def logged(self):
        sys.stderr.flush()
        return os.pread(self.log.fileno(), 1 << 16, 0).decode(errors="replace")

    @contextlib.contextmanager
    def fresh_scenario(self):
        before = held_after_trim()
        context = cuda.create_context(
            self.rank if self.first_use and self.kind.may_span_gpus else 0
        )
        with cuda.pushed(context):
            scenario = self.kind(self.rank)
        scenario.context = context
        yield scenario
        scenario.close()
        self.world.Barrier()
        # After a sticky error the driver releases nothing until the context ends.
        if self.code != ILLEGAL_ADDRESS:
            self.await_release(before, HELD)
        self.await_release(before, POOLS)
        self.world.Barrier()
        cuda.call("cuCtxDestroy_v2", context)

    def await_release(self, before, names):
        deadline = time.monotonic() + 10
        while True:
            after = held_after_trim()
            if all(after[name] == before[name] for name in names):
                return
            assert time.monotonic() < deadline, f"a leak: {before} became {after}"
            time.sleep(0.001)
            if time.monotonic() > deadline - 9.9:
                gc.collect()

    def trial(self, fault):
        self.doing = (fault, time.monotonic())
        self.log.truncate(0)
        with contextlib.ExitStack() as stack:
            if self.first_use:
                self.scenario = stack.enter_context(self.fresh_scenario())
            outcomes = self.world.allgather(self.play(fault))
            self.judge(fault, outcomes)
        if any(outcome.fell_back for outcome in outcomes):  # a route may be dropped for good
            self.comm.Free()
            self.comm = self.root.Dup()
        return outcomes

    def play(self, fault):
        from mpi4py import MPI

        scenario, error = self.scenario, ""
        with cuda.pushed(scenario.context):
            scenario.prepare(next(self.seeds))
        current = scenario.context if scenario.needs_context or not self.first_use else 0
        cuda.call("cuCtxSetCurrent", current)
        gpucomm.reset_stats()
        cuda.reset_counters()
        is_culprit = fault is not None and fault.rank == self.rank
        if is_culprit:
            cuda.inject_fault(fault.symbol, fault.code, fault.nth)
        try:
            scenario.act(self.comm)
        except (gpucomm.GpucommError, MPI.Exception) as raised:
            error = f"{raised!s} "
        scenario.await_peer(self.comm, bool(error))
        while active_operations().value:  # a real sticky error would not go away under them
            time.sleep(0.0002)
        counters = cuda.counters()
        cuda.clear_faults()
        self.calls = {
            name: count
            for name, count in counters.items()
            if count and name.startswith("cu") and not name.endswith("_v2")
        }
        fired = is_culprit and counters[fault.symbol] >= fault.nth
        assert cuda.current_context() == current, "the caller's context was not restored"
        assert capture_mode() == 0, "the caller's capture mode was not restored"
        with cuda.pushed(scenario.context):
            cuda.synchronize()
            try:
                self.comm.Iprobe(MPI.PROC_NULL)
            except gpucomm.TransferError as raised:
                assert scenario.leaves_work
                error += f"{raised!s} "
            # Work that a sticky error dropped after the call had returned fails the stream's wait.
            if scenario.leaves_work and fired and fault.code == ILLEGAL_ADDRESS:
                error += "CUDA_ERROR_ILLEGAL_ADDRESS "
            error += scenario.finish(self.comm, bool(error))
        cuda.call("cuCtxSetCurrent", 0)
        fell_back = set(gpucomm.stats()["fallbacks"]) - set(scenario.usual_fallbacks)
        return Outcome(error, self.logged(), fired, bool(fell_back))

    def judge(self, fault, outcomes):
        errors = [outcome.error for outcome in outcomes]
        if fault is None or not outcomes[fault.rank].fired:
            assert not any(errors), errors
            return
        if any(errors):
            # A sticky error shows in whichever call comes next.
            cause = "ILLEGAL_ADDRESS" if fault.code == ILLEGAL_ADDRESS else fault.symbol
            culprit = outcomes[fault.rank]
            assert cause in (culprit.error or "".join(errors)) + culprit.log, outcomes
        self.scenario.judge(errors)


def held_after_trim():
    gpucomm.trim()
    counters, stats = cuda.counters(), gpucomm.stats()
    pools = {name: stats[name].get("bytes", stats[name].get("mapped_bytes")) for name in POOLS}
    return pools | {name: counters[name] for name in HELD}


@functools.cache
def active_operations():
    from gpucomm._progress import engine

    return ctypes.c_int64.from_address(address_of(engine, "active_operations"))


def positions(count):
    if count <= MOST_POSITIONS:
        return range(1, count + 1)
    half = MOST_POSITIONS // 2
    return [*range(1, half + 1), *(half + (count - half) * n // half for n in range(1, half + 1))]


def capture_mode():
    mode = ctypes.c_int(0)
    cuda.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    return mode.value
