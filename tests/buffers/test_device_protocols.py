"""Each framework's GPU behaviour, by its imitation."""

import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpucomm
from gpucomm._arrays.protocols import describe
from tests.support import cuda, exporters
from tests.support.exporters import export

TYPED = exporters.WITH_STREAM
NAME_THEIR_STREAM = ("cupy", "torch", "numba", "cai")
MAKE_A_STREAM_WAIT = ("jax", "dlpack", "dlpack_unversioned")


def interface(address, **changes):
    fields = {"version": 3, "shape": (4,), "typestr": "<f4", "data": (address, False)}
    return types.SimpleNamespace(__cuda_array_interface__=fields | changes)


@pytest.mark.parametrize("kind", ["device", "pool", "vmm", "managed"])
def test_the_driver_says_what_memory_is(kind):
    with cuda.Allocation(4096, kind) as memory:
        for framework in exporters.FRAMEWORKS:
            found = describe(export(framework, memory.address + 256, (2, 3), "f4"))
            assert (found.address, found.nbytes) == (memory.address + 256, 24), framework
            assert (found.kind.lower(), found.device, found.on_device) == (kind, 0, True)
        info = gpucomm.pointer_info(memory.address + 256)
        assert (info.kind, info.device) == ("managed" if kind == "managed" else "device", 0)
        assert info.base <= memory.address <= info.base + info.size - 4096


def test_pointer_info_of_host_memory():
    host = np.zeros(4)
    for source in (host, host.ctypes.data, np.uint64(host.ctypes.data), 0):
        info = gpucomm.pointer_info(source)
        assert (info.kind, info.device, info.base, info.size) == ("host", None, None, None)
    with cuda.Allocation(4096, "pinned") as pinned:
        info = gpucomm.pointer_info(pinned.address + 8)
        assert (info.kind, info.base) == ("pinned", pinned.address)
    with pytest.raises(gpucomm.BufferValueError, match="not an address"):
        gpucomm.pointer_info(-1)


def test_a_numpy_array_may_hold_a_device_address(memory):
    found = describe(np.frombuffer(export("raw", memory.address, 8, "f8")))
    assert (found.kind, found.shape, found.stream_handle) == ("device", (8,), 1)


@pytest.mark.emulator
@pytest.mark.parametrize("framework", exporters.FRAMEWORKS)
def test_one_pointer_query_per_array(framework, memory):
    array = export(framework, memory.address, 8, "f8")
    cuda.reset_counters()
    describe(array)
    assert cuda.counters()["cuPointerGetAttributes"] == 1


@pytest.mark.parametrize("framework", TYPED)
def test_strides_and_types(framework, memory):
    for dtype in ("?", "i1", "u2", "i8", "f2", "f8", "c8"):
        size = np.dtype(dtype).itemsize
        strides = (-8 * size, 2 * size)
        found = describe(export(framework, memory.address + 512, (3, 2), dtype, strides=strides))
        assert (found.dtype, found.shape, found.strides) == (np.dtype(dtype), (3, 2), strides)
        assert (found.low, found.high, found.c_contiguous) == (-16 * size, 3 * size, False)
    element = describe(export(framework, memory.address, 2, "bfloat16")).element
    assert element.name == ("|V2" if framework in ("cai", "numba") else "bfloat16")


@pytest.mark.parametrize("framework", TYPED)
def test_unusual_shapes_are_described_as_they_are(framework, memory):
    for shape, strides, nbytes in [
        ((0, 3), None, 0),
        ((), None, 4),
        ((1, 5, 1), (400, 4, -12), 20),
        ((2, 3), (4, 8), 24),
    ]:
        found = describe(export(framework, memory.address, shape, "f4", strides=strides))
        assert (found.shape, found.nbytes, found.f_contiguous) == (shape, nbytes, True)


@pytest.mark.parametrize("framework", TYPED)
def test_a_range_past_the_allocation_is_refused(framework, memory):
    base, size = describe(export("raw", memory.address, 1, "u1")).allocation
    assert describe(export(framework, base, size, "u1")).nbytes == size
    for array in (
        export(framework, base + 1, size, "u1"),
        export(framework, base, 2, "u1", strides=(-1,)),
    ):
        with pytest.raises(gpucomm.BufferValueError, match="runs past its allocation"):
            describe(array)


# Streams


@pytest.mark.parametrize("framework", NAME_THEIR_STREAM)
def test_the_current_stream_is_found(framework, memory, stream):
    for given, expected in [(stream.handle, stream.handle), (None, 1), (0, 1), (1, 1), (2, 2)]:
        array = export(framework, memory.address, 4, "f4", stream=given)
        assert describe(array).stream_handle == expected
        assert array.ledger.consumer_streams == []


@pytest.mark.parametrize("framework", MAKE_A_STREAM_WAIT)
def test_a_producer_orders_our_stream_and_the_host_does_not_wait(framework, memory, stream):
    array = export(framework, memory.address, 4, "u1", stream=stream.handle)
    memory.write(np.zeros(4, "u1"))
    cuda.Stream(handle=describe(array).stream_handle).synchronize()  # creating one may wait
    with stream.hold() as latch:
        stream.fill(memory.address, 7, 4)
        ours = cuda.Stream(handle=describe(array).stream_handle)
        assert not ours.is_idle()
    ours.synchronize()
    assert not latch.timed_out
    assert list(memory.read(0, 4)) == [7] * 4


@pytest.mark.emulator
def test_one_busy_producer_does_not_hold_up_another(memory, stream):
    busy = export("jax", memory.address, 4, "u1", stream=stream.handle)
    idle = export("jax", memory.address, 4, "u1", stream=cuda.Stream().handle)
    with stream.hold() as latch:
        waiting = {describe(busy).stream_handle for _ in range(80)}
        cuda.Stream(handle=describe(idle).stream_handle).synchronize()
        assert not any(cuda.Stream(handle=handle).is_idle() for handle in waiting)
        assert len({describe(busy).stream_handle for _ in range(1100)}) <= 1024
    assert not latch.timed_out


@pytest.mark.parametrize("framework", TYPED)
def test_unordered_reading_asks_for_no_stream(framework, memory, stream):
    array = export(framework, memory.address, 4, "f4", stream=stream.handle)
    assert describe(array, ordered=False).stream_handle is None
    expected = {"jax": [None], "dlpack": [-1], "dlpack_unversioned": [-1]}
    assert array.ledger.consumer_streams == expected.get(framework, [])


@pytest.mark.emulator
def test_a_second_device_gets_its_own_stream_and_the_first_no_context(run_python):
    program = """
import threading
from gpucomm._arrays.protocols import describe
from tests.support import cuda, exporters

context = cuda.use_device(1)
memory, stream = cuda.Allocation(64), cuda.Stream()
arrays = [
    exporters.export(name, memory.address, 4, "f4", stream=stream.handle)
    for name in ("cupy", "torch", "jax", "dlpack")
]

def look():
    for array in arrays:
        found = describe(array)
        assert found.device == 1 and cuda.current_context() == 0
        assert found.stream_handle in (stream.handle, *array.ledger.consumer_streams)
        owner = cuda.c_uint64()
        cuda.call("cuStreamGetCtx", found.stream_handle, cuda.byref(owner))
        assert owner.value == context

thread = threading.Thread(target=look)
thread.start()
thread.join()
print(cuda.primary_is_active(0))
"""
    assert run_python(program) == "False"


@pytest.mark.emulator
def test_the_stream_is_in_the_memorys_context_when_another_is_current():
    cuda.use_device(0)
    context = cuda.create_context(0)
    with cuda.pushed(context):
        memory, stream = cuda.Allocation(64), cuda.Stream()
    with memory, stream.hold():
        handle = describe(
            export("dlpack", memory.address, 4, "f4", stream=stream.handle)
        ).stream_handle
        owner = cuda.c_uint64()
        cuda.call("cuStreamGetCtx", handle, cuda.byref(owner))
        assert owner.value == context
        with cuda.pushed(context):
            assert not cuda.Stream(handle=handle).is_idle()


# Claims that the driver does not confirm


@pytest.mark.parametrize("framework", TYPED)
def test_a_cuda_claim_over_host_memory_is_host(framework):
    host = np.zeros(4)
    found = describe(export(framework, host.ctypes.data, 4, "f8"))
    assert (found.kind, found.address, found.stream_handle) == ("host", host.ctypes.data, None)


@pytest.mark.parametrize("framework", TYPED)
def test_a_gpu_array_in_pinned_memory_is_waited_for(framework, stream):
    with cuda.Allocation(64, "pinned") as pinned:
        host = zeros_over(pinned)
        array = export(framework, pinned.address, 64, "u1", stream=stream.handle)
        stream.delay(0.02)
        stream.fill(pinned.address, 9, 64)
        assert describe(array).kind == "pinned"
        assert (host == 9).all()


class Mapped(np.ndarray):
    """As with Numba's, a view has no `stream`, so asking for its interface fails."""

    @property
    def __cuda_array_interface__(self):
        return self.__array_interface__ | {"stream": self.stream}


def zeros_over(pinned):
    host = np.frombuffer(export("raw", pinned.address, 64, "u1"), "u1")
    host[:] = 0
    return host


@pytest.mark.parametrize("is_slice", [False, True])
def test_a_numpy_subclass_that_names_a_stream_is_waited_for(stream, is_slice):
    with cuda.Allocation(64, "pinned") as pinned:
        mapped = zeros_over(pinned).view(Mapped)
        mapped.stream = stream.handle
        array = mapped[2:][:8] if is_slice else mapped
        with stream.hold(0.1):
            stream.fill(pinned.address, 9, 64)
            assert describe(array).kind == "pinned"
            assert (array == 9).all()
        with stream.hold() as latch:
            describe(array, ordered=False)
            describe(array.view(np.ndarray))
            describe(array.copy())
        stream.synchronize()
        assert not latch.timed_out


@pytest.mark.parametrize("other_gpu", [False, pytest.param(True, marks=pytest.mark.emulator)])
def test_a_pinned_array_is_waited_for_in_its_own_context(other_gpu):
    def look():
        context = cuda.use_device(1) if other_gpu else 0
        describe(array)
        assert cuda.current_context() == context
        return host.copy()

    cuda.use_device(0)
    with cuda.Allocation(64, "pinned") as pinned, ThreadPoolExecutor(1) as new_thread:
        host, legacy = zeros_over(pinned), cuda.legacy_stream()
        array = export("numba", pinned.address, 64, "u1")
        legacy.delay(0.1)
        legacy.fill(pinned.address, 9, 64)
        assert (new_thread.submit(look).result() == 9).all()


def test_the_wait_for_a_pinned_array_leaves_captures_intact(stream):
    with cuda.Allocation(64, "pinned") as pinned, ThreadPoolExecutor(1) as other_thread:
        array = export("numba", pinned.address, 64, "u1", stream=stream.handle)
        with stream.capturing(), pytest.raises(gpucomm.UnsupportedError, match="graph capture"):
            describe(array)
        with cuda.Stream().capturing():
            assert describe(array).kind == "pinned"
            assert other_thread.submit(describe, array).result().kind == "pinned"


@pytest.mark.parametrize("framework", TYPED)
def test_a_cuda_claim_that_nobody_can_read_is_refused(framework):
    with pytest.raises(gpucomm.BufferAccessError, match="the driver does not know its address"):
        describe(export(framework, 0x8000, 4, "f8"))


def test_without_a_driver_only_readable_claims_are_taken(run_python):
    program = """
import numpy, gpucomm
from gpucomm._arrays.protocols import describe
from tests.support import exporters

host = numpy.zeros(4)
for name in exporters.WITH_STREAM:
    assert describe(exporters.export(name, host.ctypes.data, 4, "f8")).kind == "host"
assert not gpucomm.cuda.available() and gpucomm.cuda.devices() == []
for call in (lambda: describe(exporters.export("dlpack", 0x8000, 4, "f8")),
             lambda: gpucomm.empty(0, "f4"), gpucomm.cuda.Stream, gpucomm.cuda.Event):
    try:
        call()
    except gpucomm.GpucommError as error:
        print("no CUDA driver: GPUCOMM_DRIVER is none" in str(error))
"""
    assert run_python(program, GPUCOMM_DRIVER="none").split() == ["True"] * 4


# DLPack


class Owner:
    pass


@pytest.mark.parametrize("framework", exporters.FRAMEWORKS)
def test_a_temporary_lives_as_long_as_its_description(framework, memory):
    owner = Owner()
    watched = weakref.ref(owner)
    array = export(framework, memory.address, 4, "f4", owner=owner)
    ledger = getattr(array, "ledger", exporters.Ledger())
    found = describe(array)
    del owner, array
    assert watched() is not None
    assert ledger.deletions == 0
    del found
    assert watched() is None
    assert ledger.exports == ledger.deletions == (framework in exporters.WITH_DELETER)


def edited(framework, address, **fields):
    def edit(managed):
        for name, value in fields.items():
            setattr(managed if hasattr(managed, name) else managed.tensor, name, value)

    array = export(framework, address, 4, "f4")
    array.edit_tensor = edit
    return array


@pytest.mark.parametrize("framework", ["torch", "dlpack"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"major": 2}, "DLPack 2.3"),
        ({"device_type": 10}, "ROCm"),
        ({"device_type": 99}, "device type 99"),
        ({"bits": 4}, "4 bits"),
        ({"ndim": -1}, "-1 dimensions"),
        ({"shape": None}, "no shape"),
        ({"data": None}, "address is null"),
        ({"flags": 1}, "read-only"),
        ({"flags": 2}, "writes would be lost"),
    ],
)
def test_a_refused_tensor_is_still_deleted_once(framework, fields, cause, memory):
    array = edited(framework, memory.address, **fields)
    with pytest.raises(gpucomm.GpucommError, match=cause):
        describe(array, writable=True)
    assert (array.ledger.exports, array.ledger.deletions) == (1, 1)


def test_optional_parts_of_a_tensor(memory):
    found = describe(edited("dlpack", memory.address, byte_offset=32, strides=None, lanes=3))
    assert (found.address, found.strides, found.nbytes) == (memory.address + 32, (12,), 48)


def test_a_foreign_device_is_refused_before_it_gets_a_cuda_stream(memory):
    array = export("dlpack", memory.address, 4, "f4")
    array.device_type = 10
    with pytest.raises(gpucomm.BufferAccessError, match="ROCm"):
        describe(array)
    assert array.ledger == exporters.Ledger()


def test_a_capsule_is_taken_only_once(memory):
    capsule = export("dlpack", memory.address, 4, "f4").__dlpack__()
    array = types.SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (2, 0))
    assert describe(array).address == memory.address
    with pytest.raises(gpucomm.BufferAccessError, match="not an unused DLPack capsule"):
        describe(array)


@pytest.mark.parametrize("framework", exporters.CAN_BE_READONLY)
def test_read_only_device_arrays_cannot_be_written(framework, memory):
    array = export(framework, memory.address, 4, "f4", readonly=framework != "jax")
    assert describe(array).readonly
    with pytest.raises(gpucomm.BufferAccessError, match="read-only"):
        describe(array, writable=True)


# The CUDA array interface


@pytest.mark.parametrize("version", range(4))
def test_every_version_of_the_interface(version, memory):
    found = describe(interface(memory.address, version=version))
    assert (found.shape, found.dtype, found.stream_handle) == ((4,), np.float32, 1)
    assert describe(interface(None, version=version, shape=(0,))).nbytes == 0


def test_records_keep_their_fields(memory):
    found = describe(interface(memory.address, typestr="|V8", descr=[("x", "<f4"), ("n", "<i4")]))
    assert found.dtype.names == ("x", "n")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mask": object()}, "mask"),
        ({"shape": (-1,)}, "negative"),
        ({"shape": (2**40, 2**40)}, "too large"),
        ({"shape": (2**70,)}, "too large"),
        ({"strides": (4, 4)}, "do not fit"),
        ({"shape": None}, "malformed"),
        ({"shape": (1.5,)}, "malformed"),
        ({"typestr": "float"}, "malformed"),
        ({"data": 5}, "malformed"),
        ({"stream": -1}, "malformed"),
    ],
)
def test_a_bad_interface_is_refused(changes, cause, memory):
    with pytest.raises(gpucomm.GpucommError, match=cause):
        describe(interface(memory.address, **changes))


def test_a_cupy_that_is_too_old_is_named(memory, monkeypatch):
    array = export("cupy", memory.address, 4, "f4")
    old_cupy = sys.modules[type(array).__module__]
    monkeypatch.setattr(old_cupy.cuda, "get_current_stream", lambda: None)
    with pytest.raises(gpucomm.UnsupportedError, match=r"too old.*CuPy 13"):
        describe(array)
    assert describe(array, ordered=False).address == memory.address


@pytest.mark.mpi(ranks=1)
def test_a_broadcast_numba_array_sends_its_repeats(comm):
    memory = gpucomm.to_device(np.arange(12, dtype="i4"))
    array = export("numba", memory.address, (3, 4), "i4")
    array.strides = (0, 4)  # which its interface leaves out
    received = np.zeros((3, 4), "i4")
    comm.Sendrecv(array, 0, 0, received, 0, 0)
    assert received.tolist() == [[0, 1, 2, 3]] * 3
    with pytest.raises(gpucomm.BufferAccessError, match="overlap"):
        comm.Irecv(array, 0)


@pytest.mark.mpi
@pytest.mark.parametrize("size", [1000, 300_000])
def test_a_jax_array_can_be_donated_as_soon_as_its_call_is_over(comm, size):
    from mpi4py import MPI

    memory, room, peer = gpucomm.empty(size, "u1"), gpucomm.empty(size, "u1"), 1 - comm.rank
    array, kept = export("jax", memory.address, size, "u1"), []

    def finish(request, how):
        kept.append(request)
        how(request)

    def exchange(start, how):
        receiving = comm.Irecv(room, peer)
        finish(start(array, peer), how)
        receiving.Wait()

    def poll(request):
        while not request.Test():
            pass

    def restart_and_free(request):
        request.Start()
        request.Wait()
        request.Free()

    calls = {
        "Sendrecv": lambda: comm.Sendrecv(array, peer, 0, room, peer),
        "Wait": lambda: exchange(comm.Isend, gpucomm.Request.Wait),
        "Test": lambda: exchange(comm.Isend, poll),
        "Waitall": lambda: exchange(comm.Isend, lambda it: gpucomm.Request.Waitall([it])),
        "Send_init": lambda: exchange(comm.Send_init, restart_and_free),
        "Allreduce": lambda: comm.Allreduce(array, room, MPI.BOR),
        "Iallreduce": lambda: finish(comm.Iallreduce(array, room, MPI.BOR), gpucomm.Request.Wait),
        "pointer_info": lambda: kept.append(gpucomm.pointer_info(array)),
        "share a copy": lambda: kept.append(gpucomm.share(array, copy=True)),
        "share": lambda: finish(gpucomm.share(array), gpucomm.Export.revoke),
    }
    for name, call in calls.items():
        before = array.ledger.exports
        call()
        assert before < array.ledger.exports == array.ledger.deletions, name
