"""Starting CUDA, and the life of contexts."""

import ctypes
import os
import time
from ctypes import byref, c_uint64

import pytest

from tests.contract import calls
from tests.contract.calls import INVALID_CONTEXT, NOT_INITIALIZED
from tests.contract.process import Process
from tests.support import cuda


def _try_id(context):
    identity = c_uint64()
    return None if cuda.raw("cuCtxGetId", context, byref(identity)) else identity.value


def _use_cuda_in_a_child():
    child = os.fork()
    if child == 0:
        try:
            cuda.use_device()
            cuda.get("cuMemAlloc_v2", 4096)
            os._exit(0)
        except cuda.CudaError as error:
            os._exit(min(error.code, 255))
        finally:
            os._exit(254)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_before_cuinit_and_around_a_fork(observe):
    with Process() as process:
        assert process.run(cuda.get, "cuDriverGetVersion") >= 11000
        assert process.run(calls.query_pointer, 4096).code == NOT_INITIALIZED
        assert process.run(cuda.raw, "cuStreamQuery", calls.LEGACY) == NOT_INITIALIZED
        assert process.run(_use_cuda_in_a_child) == 0

        address, _ = process.run(calls.export_new, calls.pattern(64))
        status = process.run(_use_cuda_in_a_child)
        observe("a child forked after cuInit gets", status)
        assert status != 0
        assert (process.run(cuda.read, address, 64) == calls.pattern(64)).all()


def test_a_primary_context_from_retain_through_reset_to_release(observe):
    with Process() as process:
        assert not process.run(cuda.primary_is_active, 0)
        process.run(calls.query_pointer, 4096)
        assert not process.run(cuda.primary_is_active, 0)
        primary = process.run(cuda.get, "cuDevicePrimaryCtxRetain", 0)
        assert process.run(cuda.primary_is_active, 0)
        assert process.run(cuda.current_context) == 0
        first_id = process.run(cuda.context_id, primary)

        process.run(cuda.call, "cuDevicePrimaryCtxReset_v2", 0)
        after_reset = process.run(_try_id, primary)
        observe("cuCtxGetId fails after a reset", after_reset is None)
        again = process.run(cuda.get, "cuDevicePrimaryCtxRetain", 0)
        observe("the handle survives a reset", again == primary)
        second_id = process.run(cuda.context_id, again)
        assert first_id not in (after_reset, second_id)

        for _ in range(2):
            process.run(cuda.raw, "cuDevicePrimaryCtxRelease_v2", 0)
        assert not process.run(cuda.primary_is_active, 0)
        assert process.run(_try_id, again) != second_id


def test_a_destroyed_context_never_answers_with_its_old_id(observe):
    with Process() as process:  # the call may read freed memory
        context = process.run(cuda.create_context)
        old_id = process.run(cuda.context_id, context)
        process.run(cuda.call, "cuCtxDestroy_v2", context)
        assert process.run(_try_id, context) != old_id
        successor = process.run(cuda.create_context)
        observe("the handle is reused", successor == context)
        assert process.run(cuda.context_id, successor) != old_id
        assert process.run(_try_id, context) != old_id


def test_a_new_thread_has_no_context_and_cannot_allocate():
    assert calls.in_new_thread(cuda.current_context) == 0
    code = calls.in_new_thread(cuda.raw, "cuMemAlloc_v2", byref(c_uint64()), 4096)
    assert code == INVALID_CONTEXT
    assert calls.in_new_thread(cuda.raw, "cuStreamQuery", calls.LEGACY) == INVALID_CONTEXT


def test_an_id_needs_no_current_context(context):
    assert calls.in_new_thread(cuda.context_id, context) == cuda.context_id(context)


def test_a_pop_restores_the_absence_of_a_context(context):
    def push_and_pop():
        with cuda.pushed(context):
            inside = cuda.current_context(), cuda.get("cuCtxGetDevice")
        return inside, cuda.current_context()

    assert calls.in_new_thread(push_and_pop) == ((context, 0), 0)


def test_streams_and_events_belong_to_their_context(context, stream):
    other = cuda.create_context()
    found = c_uint64()
    with cuda.pushed(other):
        cuda.call("cuStreamGetCtx", stream.handle, byref(found))
        assert found.value == context
        cuda.call("cuStreamGetCtx", calls.LEGACY, byref(found))
        assert found.value == other
        foreign = calls.recorded_event(calls.LEGACY)
    assert cuda.current_context() == context
    assert cuda.raw("cuEventRecord", foreign, stream.handle) != 0
    cuda.call("cuStreamWaitEvent", stream.handle, foreign, 0)
    stream.synchronize()
    cuda.call("cuCtxDestroy_v2", other)


def test_which_calls_work_without_a_context(stream, observe):
    event = calls.recorded_event(stream.handle)
    stream.synchronize()
    codes = {
        symbol: calls.in_new_thread(cuda.raw, symbol, *arguments)
        for symbol, *arguments in [
            ("cuStreamGetCtx", stream.handle, byref(c_uint64())),
            ("cuStreamIsCapturing", stream.handle, byref(c_uint64())),
            ("cuStreamQuery", stream.handle),
            ("cuEventQuery", event),
            ("cuEventSynchronize", event),
            ("cuEventDestroy_v2", event),
        ]
    }
    observe("without a context", codes)
    assert codes["cuStreamGetCtx"] == codes["cuEventQuery"] == 0


def test_a_device_has_unified_addressing_and_one_uuid_everywhere(peer):
    assert cuda.get("cuDeviceGetAttribute", 41, 0) == 1
    assert any(_uuid())
    assert peer.run(_uuid) == _uuid()


def _uuid():
    uuid = ctypes.create_string_buffer(16)
    cuda.call("cuDeviceGetUuid_v2", uuid, 0)
    return uuid.raw


@pytest.mark.gpu
def test_a_green_context_s_default_stream_and_memory(context, observe):
    if not hasattr(cuda.library(), "cuGreenCtxCreate"):
        pytest.skip("this driver has no green contexts")
    whole, part = (ctypes.create_string_buffer(512) for _ in range(2))
    sm_resource, with_default_stream = 1, 1
    cuda.call("cuDeviceGetDevResource", 0, whole, sm_resource)
    cuda.call("cuDevSmResourceSplitByCount", part, ctypes.byref(ctypes.c_uint(1)), whole, 0, 0, 16)
    description = cuda.get("cuDevResourceGenerateDesc", part, 1)
    green = cuda.get("cuGreenCtxCreate", description, 0, with_default_stream)
    handle, in_primary = cuda.get("cuCtxFromGreenCtx", green), cuda.legacy_stream()
    with cuda.pushed(handle), cuda.Allocation(4096) as memory:
        owner = calls.query_pointer(memory.address).context
        observe("its memory is the primary context's", owner == context)
        observe("it has the primary's id", cuda.context_id(handle) == cuda.context_id(context))
        in_green = cuda.legacy_stream()
        with in_green.hold(calls.HOLD_LIMIT):
            assert not in_green.is_idle()
            observe("the primary's default stream sees its work", not in_primary.is_idle())
            with cuda.pushed(context):
                event = calls.recorded_event(calls.LEGACY)
                time.sleep(0.05)
                observe("an event there waits for it", cuda.raw("cuEventQuery", event) != 0)
        in_green.synchronize()
    cuda.call("cuGreenCtxDestroy", green)
