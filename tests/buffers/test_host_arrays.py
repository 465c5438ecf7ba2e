"""NumPy arrays and the buffer protocol."""

import array
import ctypes

import numpy as np
import pytest

import gpucomm
from gpucomm._arrays.description import element_of
from gpucomm._arrays.protocols import describe

BASE = np.arange(120.0).reshape(4, 5, 6)
VIEWS = {
    "plain": BASE,
    "fortran": BASE.T,
    "strided": BASE[1:, ::2, 3],
    "reversed": BASE[::-1, :, ::-2],
    "broadcast": np.broadcast_to(BASE[0, 0], (3, 6)),
    "0-d": BASE[1, 2, 3, ...],
    "odd unit axes": np.lib.stride_tricks.as_strided(BASE, (1, 6, 1), (808, 8, -24)),
    "many axes": BASE.reshape(2, 2, 1, 5, 1, 3, 2),
    "subclass": BASE.view(np.recarray),
}


@pytest.mark.parametrize("through", [lambda x: x, memoryview], ids=["numpy", "memoryview"])
@pytest.mark.parametrize("name", VIEWS)
def test_geometry_is_numpys(name, through):
    view = VIEWS[name]
    found = describe(through(view))
    assert (found.address, found.shape, found.dtype) == (view.ctypes.data, view.shape, view.dtype)
    assert (found.nbytes, found.readonly) == (view.nbytes, not view.flags.writeable)
    assert (found.c_contiguous, found.f_contiguous) == (
        view.flags.c_contiguous,
        view.flags.f_contiguous,
    )
    offsets = [np.dot(index, view.strides) for index in np.ndindex(view.shape)]
    assert offsets == [np.dot(index, found.strides) for index in np.ndindex(view.shape)]
    assert (found.low, found.high) == (min(offsets), max(offsets) + 8)
    assert (found.kind, found.device, found.stream_handle) == ("host", None, None)


def test_an_empty_array_is_contiguous_whatever_its_strides():
    found = describe(BASE[:, :0, ::2])
    assert (found.shape, found.nbytes, found.c_contiguous) == ((4, 0, 3), 0, True)


PADDED = np.dtype([("a", "i1"), ("b", "f8", (2,))], align=True)


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLqQefdgFDG", ">i4", "S3", "U2", "M8[ms]", PADDED])
def test_a_dtype_survives_its_name(dtype):
    element = describe(np.zeros(2, dtype)).element
    assert element.dtype == element_of(element.name).dtype == np.dtype(dtype)


@pytest.mark.parametrize(
    ("source", "dtype", "shape"),
    [
        (b"abc", "u1", (3,)),
        (array.array("h", [1, 2]), "i2", (2,)),
        ((ctypes.c_long * 2 * 3)(), "l", (3, 2)),
        (ctypes.c_double(), "f8", ()),
        (np.complex64(1), "c8", ()),
    ],
    ids=["bytes", "array", "ctypes array", "ctypes scalar", "numpy scalar"],
)
def test_other_buffers(source, dtype, shape):
    found = describe(source)
    assert (found.dtype, found.shape) == (np.dtype(dtype), shape)


def test_a_buffer_is_held_exactly_as_long_as_its_description():
    source = bytearray(8)
    found = describe(source, writable=True)
    with pytest.raises(BufferError):
        source.clear()
    del found
    source.clear()


@pytest.mark.parametrize("source", [b"abc", VIEWS["broadcast"][0]], ids=["bytes", "numpy"])
def test_read_only_arrays_cannot_be_written(source):
    with pytest.raises(gpucomm.BufferAccessError, match="read-only"):
        describe(source, writable=True)


@pytest.mark.parametrize("source", [3, "text", [1.0], None, np.ndarray])
def test_a_wrong_object_is_named(source):
    with pytest.raises(gpucomm.BufferTypeError, match=f"'{type(source).__name__}' is not an array"):
        describe(source)


def test_import_loads_no_framework_and_no_mpi(run_python):
    program = """
import sys, numpy, gpucomm
gpucomm.pointer_info(numpy.zeros(1)), gpucomm.empty(1, "bfloat16").to_numpy()
unwanted = "torch", "cupy", "jax", "numba", "ml_dtypes", "mpi4py.MPI", "gpucomm._message"
print([name for name in unwanted if name in sys.modules])
"""
    assert run_python(program) == "[]"
