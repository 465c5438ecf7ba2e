"""However a program ends, it neither crashes nor hangs."""

import subprocess
from pathlib import Path

import pytest

from gpucomm._cli.launch import run_ranks

PRELUDE = f"""
import os, sys, time
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from mpi4py import MPI
import gpucomm
from tests.support import cuda
from tests.support.messages import MIB, Buffer, swap
comm = gpucomm.wrap(MPI.COMM_WORLD)
peer = 1 - comm.rank
for size in (8, MIB):
    for kind in ("device", "pool", "host"):
        swap(comm, Buffer(size, seed=1), Buffer(size, kind))
        swap(comm, Buffer(size, kind, seed=1), Buffer(size))
"""
OPEN_RECEIVES = """
kept = [Buffer(8), Buffer(MIB), Buffer(MIB, "host")]
requests = [comm.Irecv(buffer.array, peer, 1) for buffer in kept]
"""
ENDINGS = {
    "open receives": OPEN_RECEIVES,
    "manual finalize": OPEN_RECEIVES + "MPI.Finalize()\ntime.sleep(0.05)\ngpucomm.trim()",
    "freed send": """
if comm.rank == 0:
    comm.Isend(Buffer(MIB, seed=2).array, 1).Free()
else:
    time.sleep(0.5)
    received = Buffer(MIB)
    comm.Recv(received.array, 0)
    received.check_seed(2)
""",
    "a copy still queued": """
stream, buffer = cuda.Stream(), Buffer(MIB, seed=comm.rank)
view = comm.on_stream(stream.handle)
swap(view, buffer, Buffer(MIB))
stream.synchronize()
if comm.rank == 0:
    stream.delay(1.5)
    view.Send(buffer.array, 1)
else:
    view.Recv(buffer.array, 0)
    MPI.Finalize()
    stream.synchronize()
    buffer.check_seed(0)
""",
    "device reset": "comm.Barrier()\ncuda.call('cuDevicePrimaryCtxReset_v2', 0)\ngpucomm.trim()",
    "unmatched sends": "requests = [comm.Isend(Buffer(n).array, peer, 1) for n in (8, MIB)]",
    "an open collective": "request = comm.Iallreduce(MPI.IN_PLACE, Buffer(MIB).array)",
    "inside a user's operation": """
import numpy
slow = MPI.Op.Create(lambda *_: time.sleep(0.5), commute=True)
request = comm.Iallreduce(MPI.IN_PLACE, numpy.ones(100), slow)
time.sleep(0.1)
""",
    "a barrier in a destructor": """
class Library:
    def __del__(self, barrier=MPI.COMM_WORLD.Barrier):
        barrier()
library = Library()
if comm.rank == 0:
    comm.send([gpucomm.empty(16, "u1") for _ in range(20)], 1)
else:
    time.sleep(0.5)
    assert len(comm.recv()) == 20
""",
    "an open Idup": """
time.sleep(0.1 * (1 - comm.rank))
other, request = comm.Idup()
if comm.rank == 0:
    request.Wait()
""",
    "only one rank frees": "other = comm.Dup()\nif comm.rank: other.Free()",
}


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize("ending", ENDINGS)
def test_exit_is_clean(ending, capfd):
    try:
        status = run_ranks(2, ["-c", PRELUDE + ENDINGS[ending]], timeout=60)
    except subprocess.TimeoutExpired:
        status = "a timeout"
    errors = capfd.readouterr().err
    assert status == 0, errors
    assert "gpucomm[" not in errors


@pytest.mark.needs("one node")
@pytest.mark.mpi(launches_itself=True)
def test_debug_log_shows_each_route_choice(capfd):
    status = run_ranks(2, ["-c", PRELUDE], environment={"GPUCOMM_LOG": "debug"}, timeout=60)
    log = capfd.readouterr().err
    assert status == 0, log
    for route in ("host", "inline", "ipc", "bounce", "staged"):
        assert f"bytes to rank 1 by the {route} route" in log
    assert "fallback: ipc: pool memory cannot be exported" in log
