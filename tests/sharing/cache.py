"""The mapping cache's C functions, which messages call, for tests that steer it step by step."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

import gpucomm
from gpucomm._driver import context, pointer
from gpucomm._memory import ipc_cache, ipc_handle
from tests.support import cuda

_ROOM = 256  # more than any of the structures needs


class Fault(ctypes.Structure):
    _fields_ = (("call", c_char_p), ("code", c_int))


def address_of(module, name):
    """Of a function or variable that the module's .pxd declares."""
    capsule = ctypes.py_object(module.__pyx_capi__[name])
    signature = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )(capsule)
    return ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, signature)


def _function(module, name, result, *parameters):
    return ctypes.CFUNCTYPE(result, *parameters)(address_of(module, name))


_query = _function(pointer, "query_memory", c_int, c_uint64, c_void_p, c_void_p)
_context = _function(context, "context_from_handle", c_void_p, c_void_p, c_void_p)
_export = _function(ipc_handle, "export_memory", c_int, c_void_p, c_void_p, c_void_p)
_acquire = _function(ipc_cache, "acquire_mapping", c_void_p, c_char_p, c_void_p, c_int, c_void_p)
release = _function(ipc_cache, "release_mapping", None, c_void_p)


def export(address):
    memory, exported = ctypes.create_string_buffer(_ROOM), ctypes.create_string_buffer(_ROOM)
    assert _query(address, memory, byref(Fault())) == 0
    assert _export(memory, exported, byref(Fault())) == 0
    return exported.raw


def acquire(exported, may_close=True):
    """A mapping in the current context, else in device 0's."""
    fault = Fault()
    ours = _context(cuda.current_context() or cuda.use_device(0), byref(fault))
    mapping = _acquire(exported, ours, may_close, byref(fault))
    if mapping is None:
        raise gpucomm.DriverError(fault.call.decode(), fault.code, "")
    return mapping


def first_byte(mapping):
    return int(cuda.read(c_uint64.from_address(mapping).value, 1)[0])


def use(exported, may_close=True):
    mapping = acquire(exported, may_close)
    try:
        return first_byte(mapping)
    finally:
        release(mapping)


def figures(*names):
    report = gpucomm.stats()["ipc_cache"]
    return tuple(report[name] for name in names)
