"""A rank that fails in a small collective fails just those whose result depends on it."""

import contextlib

import numpy as np
import pytest

import gpucomm
from tests.support import cuda

pytestmark = [pytest.mark.emulator, pytest.mark.mpi(ranks=3)]

DOWNLOAD = "cuMemcpyDtoHAsync"
# Name, further arguments, the rank that fails, the ranks that must hear of it, and each rank's
# result, when rank r contributes [r + 1] * 4. None is no result.
CASES = [
    ("Gather", {"root": 2}, 0, {2}, [None, None, [1] * 4 + [2] * 4 + [3] * 4]),
    ("Gather", {"root": 1}, 1, set(), [None, [1] * 4 + [2] * 4 + [3] * 4, None]),
    ("Reduce", {"root": 0}, 1, {0}, [[6] * 4, None, None]),
    ("Scan", {}, 1, {2}, [[1] * 4, [3] * 4, [6] * 4]),
    ("Scan", {}, 2, set(), [[1] * 4, [3] * 4, [6] * 4]),
    ("Exscan", {}, 0, {1, 2}, [None, [1] * 4, [3] * 4]),
    ("Exscan", {}, 2, set(), [None, [1] * 4, [3] * 4]),
    ("Reduce_scatter", {"recvcounts": [1, 0, 3]}, 0, {2}, [[6], [], [6] * 3]),
]


def outcome(comm, name, culprit, victims):
    if comm.rank == culprit:
        return pytest.raises(gpucomm.DriverError, match=DOWNLOAD)
    if comm.rank in victims:
        cause = f"rank {culprit} failed in {name}: {DOWNLOAD}"
        return pytest.raises(gpucomm.TransferError, match=cause)
    return contextlib.nullcontext()


def run_case(comm, blocks, name, options, culprit, victims, results):
    sent, expected = gpucomm.to_device(np.full(4, comm.rank + 1, "i4")), results[comm.rank]
    received = gpucomm.to_device(np.zeros(4 if expected is None else len(expected), "i4"))
    if comm.rank == culprit:
        cuda.inject_fault(DOWNLOAD, 999)
    with outcome(comm, name, culprit, victims) as caught:
        if blocks:
            getattr(comm, name)(sent, received, **options)
        else:
            getattr(comm, f"I{name.lower()}")(sent, received, **options).Wait()
    cuda.clear_faults()
    assert caught or expected is None or received.to_numpy().tolist() == expected, name


def test_only_the_ranks_that_would_get_its_data_raise(comm):
    for blocks in (True, False):
        for name, options, culprit, victims, results in CASES:
            run_case(comm, blocks, name, options, culprit, victims, results)
            run_case(comm, blocks, name, options, None, set(), results)


def test_failures_of_collectives_that_are_open_together_are_kept_apart(comm):
    sent = gpucomm.to_device(np.full(4, comm.rank + 1, "i4"))
    results = [gpucomm.to_device(np.zeros(4, "i4")) for _ in range(4)]
    on_host = np.full(4, comm.rank + 1, "i4")
    comm.Allreduce(sent, results[0])
    # Only rank 0 has device data in the first, only rank 1 in the third, and neither in the rest.
    culprits = [0, None, 1, None]
    inputs = [sent if comm.rank in (culprit, 2) else on_host for culprit in culprits]
    stream = cuda.Stream()
    # The last rank's results wait for its stream, so the error notifications of both failures pile
    # up there.
    if comm.rank < 2:
        cuda.inject_fault(DOWNLOAD, 999)
    with stream.hold():
        view = comm.on_stream(stream.handle) if comm.rank == 2 else comm
        outputs = results if comm.rank == 2 else [np.zeros(4, "i4") for _ in results]
        requests = [view.Iallreduce(*pair) for pair in zip(inputs, outputs, strict=True)]
    for request, culprit, output in reversed(list(zip(requests, culprits, outputs, strict=True))):
        with outcome(comm, "Allreduce", culprit, set() if culprit is None else {0, 1, 2}):
            request.Wait()
        if culprit is None:
            stream.synchronize()
            assert list(output.to_numpy() if comm.rank == 2 else output) == [6] * 4
    cuda.clear_faults()
    comm.Allreduce(sent, results[0])
    assert results[0].to_numpy().tolist() == [6] * 4
