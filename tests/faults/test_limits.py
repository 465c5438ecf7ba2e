"""Sizes past what an MPI count holds, pools that are full, and ranks that do not agree."""

import threading

import numpy as np
import pytest

import gpucomm
from gpucomm._base import settings
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import (
    EACH_ROUTE,
    KIB,
    MIB,
    Buffer,
    eventually,
    filled,
    only,
    pattern,
    route_of,
    routes_used,
    warm_up,
)

pytestmark = pytest.mark.timeout(700)

HUGE, PIECE = 2**31 + 8, 32 * MIB


class Huge:
    """More bytes than an int counts. No two pieces are alike, and no whole copy is ever made."""

    def __init__(self, kind="device"):
        self.base = pattern(PIECE)
        self.memory = None if kind == "host" else cuda.Allocation(HUGE, kind)
        if self.memory is None:
            self.array = np.empty(HUGE, np.uint8)
        else:
            self.array = export("cai", self.memory.address, HUGE, np.uint8)

    def pieces(self):
        for number, start in enumerate(range(0, HUGE, PIECE)):
            yield start, self.base[: HUGE - start] ^ np.uint8(number)

    def fill(self):
        for start, piece in self.pieces():
            self.memory.write(piece, start)

    def check(self, times=1):
        for start, piece in self.pieces():
            if self.memory is None:
                found = self.array[start : start + piece.size]
            else:
                found = self.memory.read(start, piece.size)
            assert np.array_equal(found, piece * np.uint8(times)), f"the piece at {start} is wrong"


@pytest.mark.slow
@pytest.mark.mpi(timeout=600)
@pytest.mark.parametrize(
    ("env", "kind"),
    [
        *(pytest.param(*route.values, "device", id=route.id) for route in EACH_ROUTE),
        pytest.param(*only("staged").values, "host", id="to the host"),
    ],
)
def test_more_bytes_than_an_int_counts(comm, env, kind):
    from mpi4py import MPI

    data, status = Huge(kind if comm.rank else "device"), MPI.Status()
    if comm.rank == 0:
        data.fill()
        comm.Send(data.array, 1)
    else:
        comm.Probe(0, status=status)
        assert status.Get_count(MPI.INT64_T) == HUGE // 8
        comm.Recv(data.array, 0, status=status)
        assert status.Get_count(MPI.INT64_T) == HUGE // 8
        data.check()
    assert gpucomm.stats()["routes"][route_of(env)] == {"messages": 1, "bytes": HUGE}
    assert gpucomm.stats()["pinned"]["bytes"] <= settings.PINNED_LIMIT


@pytest.mark.slow
@pytest.mark.mpi(ranks=1, timeout=600)
def test_more_bytes_than_an_int_counts_to_the_same_rank(comm):
    sent, received = Huge(), Huge()
    sent.fill()
    comm.Sendrecv(sent.array, 0, recvbuf=received.array)
    received.check()
    assert routes_used() == {"local": 2}


@pytest.mark.slow
@pytest.mark.mpi(timeout=600)
def test_bcast_and_allreduce_above_two_gibibytes(comm):
    from mpi4py import MPI

    data = Huge()
    if comm.rank == 0:
        data.fill()
    comm.Bcast(data.array)
    data.check()
    comm.Allreduce(MPI.IN_PLACE, data.array)
    data.check(times=2)
    assert gpucomm.stats()["pinned"]["bytes"] <= settings.PINNED_LIMIT
    assert gpucomm.stats()["scratch"]["bytes"] <= HUGE // 4


@pytest.mark.slow
@pytest.mark.mpi(fresh=True, env={"GPUCOMM_INLINE_LIMIT": "4K"}, timeout=120)
def test_running_out_of_interprocess_events_makes_the_host_wait(comm):
    def has_run_out():
        return any("pool of interprocess" in reason for reason in gpucomm.stats()["fallbacks"])

    def release_once_full():
        try:
            eventually(has_run_out, 100)
        finally:
            latch.release()

    count, size = 1020, 5 * KIB
    stream, buffer = cuda.Stream(), Buffer(size * (count if comm.rank else 1))
    view = comm.on_stream(stream.handle)
    warm_up(view, size)
    if comm.rank == 0:
        latch = stream.hold(110)
        threading.Thread(target=release_once_full, daemon=True).start()
        for turn in range(count):
            stream.fill(buffer.address, turn % 251, size)
            view.Send(buffer.array, 1)
        assert has_run_out()
        stream.synchronize()
    else:
        for turn in range(count):
            view.Recv(export("cai", buffer.address + turn * size, size, np.uint8), 0)
        stream.synchronize()
        buffer.check(np.concatenate([filled(size, turn % 251) for turn in range(count)]))


@pytest.mark.mpi(env={"GPUCOMM_PINNED_LIMIT": "0", "GPUCOMM_BOUNCE_SIZE": "4K"})
def test_the_smallest_pools_carry_many_messages_at_once(comm):
    kinds = [("device", 1000, "device"), ("pool", 70 * KIB, "device"), ("device", 70 * KIB, "host")]
    pairs = [(Buffer(n, a, seed=tag), Buffer(n, b)) for tag, (a, n, b) in enumerate(3 * kinds)]
    peer = 1 - comm.rank
    requests = [comm.Isend(sent.array, peer, tag) for tag, (sent, _) in enumerate(pairs)]
    requests += [comm.Irecv(pairs[tag][1].array, peer, tag) for tag in range(len(pairs))[::-1]]
    gpucomm.Request.Waitall(requests)
    for tag, (_, received) in enumerate(pairs):
        received.check_seed(tag)
    assert gpucomm.stats()["pinned"]["bytes"] == 0
    assert routes_used() == {"inline": 6, "bounce": 6, "staged": 6}


@pytest.mark.mpi
def test_ranks_of_different_versions_get_an_error_from_wrap():
    from mpi4py import MPI

    from gpucomm._comm import agreement

    agreement.WIRE_VERSION += MPI.COMM_WORLD.rank
    with pytest.raises(gpucomm.GpucommError, match="ranks 0 and 1 run incompatible versions"):
        gpucomm.wrap(MPI.COMM_WORLD)
    agreement.WIRE_VERSION -= MPI.COMM_WORLD.rank
    warm_up(gpucomm.wrap(MPI.COMM_WORLD), MIB)
