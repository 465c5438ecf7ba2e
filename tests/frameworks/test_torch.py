import numpy as np
import pytest

import gpucomm
from gpucomm._arrays.protocols import describe
from gpucomm._driver.streams import stream_handle
from tests.frameworks import scenarios
from tests.frameworks.scenarios import HOST

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_takes_a_device_array_without_a_copy(torch, protocol):
    take = (
        torch.from_dlpack if protocol == "dlpack" else lambda x: torch.as_tensor(x, device="cuda")
    )
    array, stream = gpucomm.to_device(HOST), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        theirs = take(array)
        assert theirs.data_ptr() == array.address
        assert take(array[1:, ::2]).stride() == (6, 2)
        theirs += 1
    stream.synchronize()
    np.testing.assert_array_equal(array.to_numpy(), HOST + 1)
    del array
    np.testing.assert_array_equal(theirs.cpu().numpy(), HOST + 1)


def test_views(torch):
    base = torch.from_numpy(HOST).cuda()
    for view in (base, base.T, base[1:, ::2], base[2, 3]):
        found = describe(view, writable=True)
        assert (found.address, found.shape) == (view.data_ptr(), tuple(view.shape))
        assert found.strides == tuple(4 * stride for stride in view.stride())
        assert (found.dtype, found.kind, found.device) == (np.float32, "device", 0)
    assert describe(base[:0]).nbytes == 0
    assert gpucomm.pointer_info(torch.empty(4, pin_memory=True)).kind == "pinned"


def test_bfloat16(torch):
    assert describe(torch.empty(4, dtype=torch.bfloat16, device="cuda")).element.name == "bfloat16"
    assert torch.from_dlpack(gpucomm.empty(4, "bfloat16")).dtype == torch.bfloat16


def test_tensors_that_must_be_refused(torch):
    with pytest.raises(gpucomm.BufferAccessError, match="resolve_conj"):
        describe(torch.empty(2, dtype=torch.complex64, device="cuda").conj())
    parameter = torch.empty(2, device="cuda", requires_grad=True)
    assert describe(parameter).address == parameter.data_ptr()
    with pytest.raises(gpucomm.BufferAccessError, match="detach"):
        describe(parameter, writable=True)


def test_current_stream(torch):
    tensor, stream = torch.empty(4, device="cuda"), torch.cuda.Stream()
    assert describe(tensor).stream_handle == 1
    with torch.cuda.stream(stream):
        assert describe(tensor).stream_handle == stream_handle(stream) == stream.cuda_stream


def allocator(setting):
    # The name changed in PyTorch 2.9.
    return {"PYTORCH_ALLOC_CONF": setting, "PYTORCH_CUDA_ALLOC_CONF": setting}


@pytest.mark.mpi
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize(
    ("kind", "env"),
    [
        ("device", allocator("expandable_segments:False")),
        ("VMM", allocator("expandable_segments:True")),
        ("pool", allocator("backend:cudaMallocAsync")),
    ],
    ids=["default", "expandable_segments", "cudaMallocAsync"],
)
def test_messages_follow_the_current_stream(comm, kind, env):
    import torch

    def allocate(nbytes):
        tensor = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        assert describe(tensor).kind == kind
        assert gpucomm.pointer_info(tensor).kind == "device"
        return tensor, tensor.data_ptr()

    stream = torch.cuda.Stream()
    routes = scenarios.NOT_EXPORTABLE if kind == "pool" else scenarios.EXPORTABLE
    with torch.cuda.stream(stream):
        scenarios.check_stream_order(comm, allocate, stream.cuda_stream, routes)


@pytest.mark.mpi(env=allocator("expandable_segments:True"))
@pytest.mark.usefixtures("torch")
def test_expandable_segments_that_are_given_back_and_mapped_anew(comm):
    import torch

    peer = 1 - comm.rank
    gpucomm.reset_stats()
    for turn in range(1, 5):
        sent = torch.full((30 << 20,), turn + comm.rank, dtype=torch.int32, device="cuda")
        received, total = torch.empty_like(sent), torch.empty_like(sent)
        comm.Sendrecv(sent, peer, recvbuf=received)
        comm.Allreduce(sent, total)
        assert (received == turn + peer).all() and (total == 2 * turn + 1).all()
        del sent, received, total
        torch.cuda.empty_cache()
    assert scenarios.routes_used() == {"ipc"}
    assert (gpucomm.stats()["collectives"]["direct"], gpucomm.stats()["fallbacks"]) == (4, {})
