"""A driver that lacks optional entries, or has no ring to give, still delivers the right data."""

from pathlib import Path

import numpy as np
import pytest

import gpucomm
from gpucomm._driver import table
from tests.support import cuda
from tests.support.job import run_on_two_ranks
from tests.support.messages import KIB, Buffer, eventually, pattern, routes_used, swap

pytestmark = pytest.mark.emulator

LARGE = 300 * KIB
# One entry of each capability.
ENTRIES = {
    "context_ids": "cuCtxGetId",
    "copies_2d": "cuMemcpy2DAsync_v2",
    "kernels": "cuLaunchKernel",
    "ipc_memory": "cuIpcCloseMemHandle",
    "ipc_events": "cuIpcOpenEventHandle",
    "vmm": "cuMemImportFromShareableHandle",
}


def emulator_without(capabilities, folder):
    image = Path(table.EMULATOR_LIBRARY).read_bytes()
    for capability in capabilities:
        symbol = ENTRIES[capability].encode() + b"\0"
        image = image.replace(symbol, b"no" + symbol[2:])
    path = folder / "libcuda_lesser.so"
    path.write_bytes(image)
    return str(path)


def fallbacks():
    return " | ".join(gpucomm.stats()["fallbacks"])


def works_without(comm, lacking):
    assert {name for name, is_on in table.capabilities().items() if not is_on} == set(lacking)
    peer, stream = 1 - comm.rank, gpucomm.cuda.Stream()
    sent = gpucomm.to_device(pattern(LARGE, comm.rank))
    for view in (comm, comm.on_stream(stream)):
        received = gpucomm.to_device(np.zeros(LARGE, "u1"))
        view.Sendrecv(sent, peer, 0, received, peer, 0)
        stream.synchronize()
        np.testing.assert_array_equal(received.to_numpy(), pattern(LARGE, peer))
    call = "cuIpcGetMemHandle" if "ipc_memory" in lacking else "cuIpcGetEventHandle"
    assert f"{call} failed with CUDA_ERROR_NOT_SUPPORTED" in fallbacks()
    eventually(lambda: sum(route["messages"] for route in gpucomm.stats()["routes"].values()) == 4)
    assert set(routes_used()) == {"staged" if "ipc_memory" in lacking else "ipc"}

    grid = np.arange(48, dtype="i4").reshape(6, 8)
    room = gpucomm.to_device(np.zeros_like(grid))
    comm.Sendrecv(gpucomm.to_device(grid)[:, :3], peer, 0, room[:, 5:], peer, 0)
    np.testing.assert_array_equal(room.to_numpy(), np.hstack([0 * grid[:, :5], grid[:, :3]]))

    comm.Allreduce(sent, received)
    np.testing.assert_array_equal(received.to_numpy(), pattern(LARGE, 0) + pattern(LARGE, 1))
    assert ("no kernels" in fallbacks()) == ("kernels" in lacking)
    np.testing.assert_array_equal(comm.sendrecv(sent, peer).to_numpy(), pattern(LARGE, peer))

    queued = comm.Dup_on_stream(stream)
    queued.Sendrecv(sent[:8], peer, 0, received[:8], peer, 0)
    queued.Bcast(received[:8], 1)
    stream.synchronize()
    np.testing.assert_array_equal(received[:8].to_numpy(), pattern(LARGE, 0)[:8])

    cuda.use_device()
    in_vmm = gpucomm.DeviceArray._wrap(cuda.Pieces(1).address, (LARGE,), None, "u1", 0, False, None)
    in_vmm[...] = pattern(LARGE, comm.rank)
    comm.Sendrecv(in_vmm, peer, 0, received, peer, 0)
    np.testing.assert_array_equal(received.to_numpy(), pattern(LARGE, peer))
    assert ("this driver cannot export VMM memory" in fallbacks()) == ("vmm" in lacking)

    with pytest.raises(gpucomm.UnsupportedError, match="no interprocess events"):
        gpucomm.cuda.Event(interprocess=True)
    if "ipc_memory" in lacking:
        with pytest.raises(gpucomm.BufferAccessError, match=f"cannot be exported: {call}"):
            gpucomm.share(sent)
        return
    with gpucomm.share(sent) as export:
        with comm.sendrecv(export.handle, peer).open() as shared:
            np.testing.assert_array_equal(shared.to_numpy(), pattern(LARGE, peer))
        comm.Barrier()


@pytest.mark.parametrize("lacking", [["ipc_events"], list(ENTRIES)], ids=["events", "all"])
@pytest.mark.mpi(launches_itself=True)
def test_a_driver_that_lacks_capabilities(lacking, tmp_path):
    environment = {"GPUCOMM_DRIVER": emulator_without(lacking, tmp_path)}
    run_on_two_ranks(works_without, environment, lacking=lacking)


@pytest.mark.mpi(env={"GPUCOMM_ROUTES": "inline,bounce,staged", "GPUCOMM_BOUNCE_SIZE": "4M"})
def test_a_ring_that_cannot_be_made(comm):
    """Lack of memory may pass, so the ring is tried again. A refusal to export it is for good."""
    sent, received = Buffer(LARGE, "pool", seed=1), Buffer(LARGE, "pool")

    def route_taken():
        received.write(np.zeros(LARGE, "u1"))
        swap(comm, sent, received)
        received.check_seed(1)
        comm.Barrier()
        return fallbacks(), set(routes_used())

    for symbol in ("cuMemAlloc", "cuIpcGetMemHandle"):
        held = cuda.counters()["device_bytes"]
        cuda.inject_fault(symbol, 2)
        reasons, routes = route_taken()
        assert f"{symbol} failed with CUDA_ERROR_OUT_OF_MEMORY" in reasons and routes == {"staged"}
        assert cuda.counters()["device_bytes"] == held
        cuda.clear_faults()
        assert route_taken() == ("", {"bounce"})
        comm.Barrier()
        gpucomm.trim()
        assert gpucomm.stats()["bounce"]["bytes"] == 0

    cuda.inject_fault("cuIpcGetMemHandle", 801)
    reasons, routes = route_taken()
    assert "cuIpcGetMemHandle failed with CUDA_ERROR_NOT_SUPPORTED" in reasons
    assert routes == {"staged"}
    cuda.clear_faults()
    cuda.reset_counters()
    comm = comm.Dup()
    assert route_taken()[1] == {"staged"}
    assert cuda.counters()["cuMemAlloc"] == gpucomm.stats()["bounce"]["bytes"] == 0
