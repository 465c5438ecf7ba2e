"""The parsers against real PyTorch and JAX, on the CPU."""

import ctypes
import warnings
import weakref

import numpy as np
import pytest

import gpucomm
from gpucomm._arrays.protocols import describe
from tests.support import exporters
from tests.support.exporters import export

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def values_of(found):
    memory = export("raw", found.address + found.low, found.high - found.low, "u1")
    return np.ndarray(found.shape, found.dtype, memory, -found.low, found.strides)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["exchange", "capsule"])
def tensor_of(request, torch):
    """As a tensor comes from this PyTorch, or from one without the C exchange API."""

    class OldTensor(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    return lambda tensor: tensor if request.param == "exchange" else tensor.as_subclass(OldTensor)


@pytest.fixture
def on_cpu():
    jax = pytest.importorskip("jax")
    return lambda host: jax.device_put(host, jax.devices("cpu")[0])


def test_torch_views(torch, tensor_of):
    base = torch.arange(24.0).reshape(4, 6)
    for view in (base, base.T, base[1:, ::2], base[2, 3], base[0].expand(2, 6)):
        found = describe(tensor_of(view))
        assert (found.address, found.kind) == (view.data_ptr(), "host")
        np.testing.assert_array_equal(values_of(found), view.numpy(), strict=True)
    assert describe(tensor_of(base[:0])).shape == (0, 6)


def test_torch_types(torch, tensor_of):
    for name in "bool", "uint8", "int64", "float16", "bfloat16", "complex64", "float8_e4m3fn":
        tensor = torch.empty(3, dtype=getattr(torch, name))
        element = describe(tensor_of(tensor)).element
        assert (element.name, element.itemsize) == (name, tensor.element_size())


def test_torch_storage_is_kept_until_the_description_goes(torch, tensor_of):
    host = np.arange(4.0)
    watched = weakref.ref(host)
    tensor = tensor_of(torch.from_numpy(host))
    found = describe(tensor)
    tensor.data = torch.zeros(1, dtype=torch.float64)
    del host, tensor
    assert watched() is not None
    del found
    assert watched() is None


def test_lazily_conjugated_or_negated_tensors_are_refused(torch, tensor_of):
    conjugate = torch.ones(1, dtype=torch.complex64).conj()
    for tensor, cure in [(conjugate, "resolve_conj"), (conjugate.imag, "resolve_neg")]:
        for writable in (False, True):
            with pytest.raises(gpucomm.BufferAccessError, match=cure):
                describe(tensor_of(tensor), writable=writable)
        assert describe(tensor_of(getattr(tensor, cure)())).shape == (1,)
        assert gpucomm.pointer_info(tensor).kind == "host"


def test_a_parameter_can_be_sent_but_not_received_into(torch, tensor_of):
    parameter = tensor_of(torch.nn.Parameter(torch.ones(3)))
    assert describe(parameter).address == parameter.data_ptr()
    with pytest.raises(gpucomm.BufferAccessError, match=r"detach\(\)"):
        describe(parameter, writable=True)
    assert describe(parameter.detach(), writable=True).address == parameter.data_ptr()


@pytest.mark.mpi(ranks=1)
def test_a_parameter_is_received_into_while_autograd_is_off(comm):
    torch = pytest.importorskip("torch")
    parameter = torch.nn.Parameter(torch.zeros(3))
    for value, mode in enumerate((torch.no_grad, torch.inference_mode), 1):
        with mode():
            comm.Sendrecv(torch.full((3,), float(value)), 0, 0, parameter, 0, 0)
            comm.Bcast(parameter)
        assert parameter.tolist() == [value] * 3 and parameter.requires_grad
        with pytest.raises(gpucomm.BufferAccessError, match="no_grad"):
            comm.Irecv(parameter, 0)


@pytest.mark.parametrize("offset", [0, 5000])
def test_a_wrapper_subclass_is_refused_with_the_cure(torch, offset):
    from gpucomm._objects.array_kinds import KINDS

    class Sharded(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments, **keywords):
            return NotImplemented

    def wrapper(device):
        return torch.Tensor._make_wrapper_subclass(
            Sharded, (4,), strides=(1,), storage_offset=offset, dtype=torch.float32, device=device
        )

    def in_object(tensor):
        return KINDS["PyTorch"].reduce(tensor, attach=None)

    for use, device in ((describe, "cpu"), (describe, "cuda:0"), (in_object, "cuda:0")):
        with pytest.raises(gpucomm.BufferAccessError, match=r"Sharded is a wrapper.*to_local"):
            use(wrapper(device))
    assert in_object(wrapper("cpu")) is NotImplemented  # as in mpi4py


@pytest.mark.mpi(ranks=1, fresh=True)
def test_a_dtensor_is_refused_and_its_local_part_travels(comm):
    torch = pytest.importorskip("torch")
    distributed = pytest.importorskip("torch.distributed.tensor")
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")  # opens no socket
    torch.distributed.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=1)
    mesh = distributed.init_device_mesh("cpu", (1,))
    tensor, received = distributed.DTensor.from_local(torch.arange(6000.0), mesh), torch.zeros(2)
    for part in (tensor, tensor[5000:]):
        with pytest.raises(gpucomm.BufferAccessError, match=r"DTensor is a wrapper.*to_local"):
            comm.Isend(part, 0)
    comm.Sendrecv(tensor.to_local()[-2:], 0, 0, received, 0, 0)
    assert received.tolist() == [5998, 5999]


def test_a_slice_of_freed_storage_is_refused(torch, tensor_of):
    tensor = tensor_of(torch.ones(6000)[5000:])
    tensor.untyped_storage().resize_(0)
    with pytest.raises(gpucomm.BufferAccessError, match="storage has been freed"):
        describe(tensor)


def test_a_shared_float4_tensor_keeps_its_type(torch):
    if not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this PyTorch has no float4")
    element = describe(torch.empty(3, dtype=torch.float4_e2m1fn_x2)).element
    memory = gpucomm.to_device(np.arange(3, dtype="u1"))
    array = gpucomm.DeviceArray._wrap(memory.address, (3,), None, element, 0, False, memory)
    with gpucomm.share(array) as offer, offer.handle.open() as view:
        assert view.to_numpy().tobytes() == bytes(range(3))
        capsule = view.__dlpack__()
        tensor = exporters.Unversioned.from_address(capsule_pointer(capsule, b"dltensor")).tensor
        assert (tensor.code, tensor.bits, tensor.lanes) == (17, 4, 2)
        assert gpucomm.to_device(view.to_numpy()).dtype == view.dtype


def test_tensors_that_are_not_plain_arrays(torch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        freed = torch.ones(3)
        freed.untyped_storage().resize_(0)
        tensors = {
            "sparse_coo": torch.eye(2).to_sparse(),
            "sparse_csr": torch.eye(2).to_sparse_csr(),
            "meta": torch.empty(2, device="meta"),
            "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
            "quantized": torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8),
            "no memory": freed,
        }
    for cause, tensor in tensors.items():
        with pytest.raises(gpucomm.BufferAccessError, match=cause):
            describe(tensor)


@pytest.mark.parametrize("ordered", [True, False])
def test_jax_arrays(on_cpu, ordered):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    for dtype in (np.bool_, np.int32, np.float16, np.complex64, ml_dtypes.bfloat16):
        host = np.arange(6).reshape(2, 3).astype(dtype)
        array = on_cpu(host)
        found = describe(array, ordered=ordered)
        assert (found.address, found.readonly) == (array.unsafe_buffer_pointer(), True)
        np.testing.assert_array_equal(values_of(found), host, strict=True)


def test_jax_arrays_cannot_be_received_into(on_cpu):
    with pytest.raises(gpucomm.BufferAccessError, match="JAX arrays are read-only"):
        describe(on_cpu(np.zeros(3)), writable=True)


def test_jax_arrays_without_memory(on_cpu):
    import jax

    array = on_cpu(np.zeros(3))
    with pytest.raises(gpucomm.BufferAccessError, match="concrete"):
        jax.make_jaxpr(describe)(array)
    array.delete()
    with pytest.raises(gpucomm.BufferAccessError, match="deleted"):
        describe(array)


# JAX's second CPU stands in for its GPU, and a copy for its import of device memory.
JAX_IN_AN_OBJECT = """
import contextlib, jax, numpy as np
from gpucomm._objects.array_kinds import KINDS

kind, device = KINDS["JAX"], jax.devices("cpu")[1]
kind._current_gpu = lambda jax: device
jax.dlpack.from_dlpack = lambda landing: jax.device_put(landing.to_numpy(), device)
strong, weak = (jax.device_put(values, device) for values in (np.ones(3, "f4"), 2.0))
scopes = [contextlib.nullcontext]
if hasattr(jax, "set_mesh"):
    scopes.append(lambda: jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu"), ("x",))))
for array in (strong, weak, strong[:0]):
    for scope in scopes:
        with scope():
            snapshot = kind.snapshot(array)
            room = kind.make_room(*snapshot.outline)
            if array.size:
                assert snapshot.memory.devices() == {device}
                assert snapshot.memory.unsafe_buffer_pointer() != array.unsafe_buffer_pointer()
                room.memory[...] = np.asarray(snapshot.memory)
            arrived = room.finish()
        assert (arrived.devices(), arrived.weak_type) == ({device}, array is weak)
        np.testing.assert_array_equal(np.asarray(arrived), np.asarray(array), strict=True)
print("intact")
"""


@pytest.mark.emulator  # for its second GPU
def test_a_jax_array_in_an_object_keeps_its_weak_type_and_ignores_the_mesh(on_cpu, run_python):
    two_cpus = "--xla_force_host_platform_device_count=2"
    assert run_python(JAX_IN_AN_OBJECT, XLA_FLAGS=two_cpus, JAX_PLATFORMS="cpu") == "intact"
