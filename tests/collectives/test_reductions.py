"""Every predefined operation on every type, the 16-bit floats, and the same bits everywhere."""

import itertools

import numpy as np
import pytest

import gpucomm
from tests.collectives import jobs
from tests.collectives.jobs import NO_KERNELS, SMALL_LIMITS
from tests.support import cuda
from tests.support.environment import TWO_NODES
from tests.support.exporters import export
from tests.support.messages import unintercepted

SETTINGS = [
    pytest.param(SMALL_LIMITS, id="one node"),
    pytest.param(SMALL_LIMITS | TWO_NODES, id="two nodes"),
    pytest.param(SMALL_LIMITS | NO_KERNELS, id="no PTX compiler"),
]
LOGICAL, BITWISE = ("LAND", "LOR", "LXOR"), ("BAND", "BOR", "BXOR")
ARITHMETIC = ("SUM", "PROD", "MAX", "MIN")
INTEGERS = """
    SIGNED_CHAR UNSIGNED_CHAR SHORT UNSIGNED_SHORT INT UNSIGNED LONG UNSIGNED_LONG LONG_LONG
    UNSIGNED_LONG_LONG INT8_T INT16_T INT32_T INT64_T UINT8_T UINT16_T UINT32_T UINT64_T
"""
ALLOWED = {
    INTEGERS: ARITHMETIC + LOGICAL + BITWISE,
    "AINT OFFSET COUNT INTEGER": ARITHMETIC + BITWISE,
    "FLOAT DOUBLE LONG_DOUBLE REAL DOUBLE_PRECISION": ARITHMETIC,
    "C_FLOAT_COMPLEX C_DOUBLE_COMPLEX C_LONG_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX": ("SUM", "PROD"),
    "C_BOOL CXX_BOOL": LOGICAL,
    "BYTE": BITWISE,
    "SHORT_INT INT_INT LONG_INT FLOAT_INT DOUBLE_INT LONG_DOUBLE_INT": ("MINLOC", "MAXLOC"),
}
UFUNCS = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum}


class Pair:
    """Device memory for the two buffers of many calls."""

    def __init__(self, size):
        self.sent, self.received = cuda.Allocation(size), cuda.Allocation(size)

    def allreduce(self, comm, values, op, datatype=None, dtype=None, on_host=False):
        if on_host:
            result = np.zeros_like(values)
            comm.Allreduce([values, datatype], [result, datatype], op)
            return result
        self.sent.write(values.view(np.uint8))
        shape, dtype = (values.nbytes, "u1") if dtype is None else (values.size, dtype)
        arrays = [export("dlpack", it.address, shape, dtype) for it in (self.sent, self.received)]
        comm.Allreduce(*([it, datatype] if datatype else it for it in arrays), op)
        return self.received.read(0, values.nbytes).view(values.dtype)


def predefined_operations(comm, sizes):
    from mpi4py import MPI
    from mpi4py.util.dtlib import to_numpy_dtype

    from tests.collectives.cases import operands

    generator, pair, sizes = np.random.default_rng(comm.rank), Pair(1 << 16), itertools.cycle(sizes)
    for names, ops in ALLOWED.items():
        for name, op_name in itertools.product(names.split(), ops):
            datatype, op = getattr(MPI, name), getattr(MPI, op_name)
            if not datatype or not datatype.size:  # this MPI was built without that language
                continue
            dtype = to_numpy_dtype(datatype)
            values = np.zeros(next(sizes) // dtype.itemsize, dtype)
            for field in dtype.names or ():
                values[field] = generator.integers(0, 3, values.size)  # with many ties
            if not dtype.names:
                values[:] = operands(generator, values.size, dtype, op_name)
            if name == "OFFSET":  # which Open MPI 5.0.11 compares as unsigned
                values = abs(values)
            if op_name in LOGICAL:
                values *= dtype.type(1 + comm.rank)
            expected = pair.allreduce(unintercepted(comm), values, op, datatype, on_host=True)
            result = pair.allreduce(comm, values, op, datatype)
            np.testing.assert_array_equal(result, expected, f"{op_name} of {name}")


def to_bfloat16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


HALVES = {
    "float16": (lambda x: x.astype(np.float16).view(np.uint16), lambda x: x.view(np.float16)),
    "bfloat16": (to_bfloat16, from_bfloat16),
}


def sixteen_bit_floats(comm):
    """The values add up exactly in float32, but not in 16 bits, so one rounding is the only way."""
    from mpi4py import MPI

    pair = Pair(1 << 16)
    for (dtype, (narrow, widen)), length in itertools.product(HALVES.items(), (1, 100, 20001)):
        result = pair.allreduce(comm, narrow(np.full(length, 1.5)), MPI.SUM, dtype=dtype)
        assert (widen(result) == 1.5 * comm.size).all()
        generator = np.random.default_rng(length)
        scales = 2.0 ** generator.integers(-8, 0, (comm.size, length))
        everyone = narrow(generator.integers(1, 256, scales.shape) * scales)
        wide = widen(everyone).astype(np.float32)
        for name, ufunc in UFUNCS.items():
            if name == "PROD" and comm.size > 3:
                continue  # which would round in float32
            with np.errstate(over="ignore"):
                expected = narrow(ufunc.reduce(wide))
            result = pair.allreduce(comm, everyone[comm.rank], getattr(MPI, name), dtype=dtype)
            np.testing.assert_array_equal(result, expected, f"{name} of {length} {dtype}")
        other_reductions(comm, everyone[comm.rank], dtype, narrow(np.cumsum(wide, 0)))


def other_reductions(comm, mine, dtype, totals):
    rank, size = comm.rank, comm.size
    each, counts = mine.size // size, [len(part) for part in np.array_split(mine, size)]
    with cuda.Allocation(mine.nbytes) as sent, cuda.Allocation(mine.nbytes) as received:
        sent.write(mine)

        def call(name, length, expected, *arguments):
            source = export("dlpack", sent.address, length, dtype)
            result = export("dlpack", received.address, expected.size, dtype)
            getattr(comm, name)(source, result, *arguments)
            return received.read(0, expected.nbytes).view(np.uint16) == expected

        assert call("Scan", mine.size, totals[rank]).all()
        assert call("Exscan", mine.size, totals[rank - 1]).all() or rank == 0
        assert call("Reduce", mine.size, totals[-1]).all() or rank != 0
        assert call(
            "Reduce_scatter", mine.size, np.array_split(totals[-1], size)[rank], counts
        ).all()
        assert call("Reduce_scatter_block", each * size, totals[-1][rank * each :][:each]).all()


def same_bits(comm):
    """Values whose sum depends on the order, on device ranks alone and then with a host rank."""
    from mpi4py import MPI

    pair, plain = Pair(1 << 17), unintercepted(comm)
    for dtype, length, host_ranks in itertools.product(("f2", "f4", "c16"), (7, 5001), ((), (1,))):
        generator = np.random.default_rng([length, comm.rank])
        values = (generator.normal(size=length) * 10 ** generator.uniform(-2, 2, length)).astype(
            dtype
        )
        results = []
        for _ in range(2):
            if comm.rank in host_ranks:
                results.append(np.empty_like(values))
                comm.Allreduce(values, results[-1])
            else:
                results.append(pair.allreduce(comm, values, MPI.SUM, dtype=dtype))
        everyones = plain.allgather([result.tobytes() for result in results])
        assert len({bits for ranks in everyones for bits in ranks}) == 1, (dtype, length)
        exact = plain.allreduce(values.astype(complex))
        tolerance = np.finfo(dtype).eps * comm.size * plain.allreduce(abs(values.astype(complex)))
        assert (abs(results[0] - exact) <= tolerance).all(), (dtype, length)


@pytest.mark.parametrize("env", SETTINGS)
@pytest.mark.mpi(ranks=3, timeout=170)
def test_each_operation_reduces_each_type(comm, env):
    if "MPIR_CVAR_NUM_CLIQUES" in env and not jobs.has_two_nodes(comm):
        return
    predefined_operations(comm, [5000] if env == SMALL_LIMITS else [64, 5000, 20000])
    sixteen_bit_floats(comm)
    same_bits(comm)
    reasons = gpucomm.stats()["fallbacks"]
    assert any(it.startswith("no kernels") for it in reasons) == ("CUDA_DISABLE_PTX_JIT" in env)


@pytest.mark.mpi(env=SMALL_LIMITS)
def test_bad_arguments_raise_as_in_mpi4py(comm):
    """On every rank, and the communicator still works."""
    from mpi4py import MPI

    def calls(floats, others):
        return [
            lambda comm: comm.Allreduce(floats, others, MPI.BAND),
            lambda comm: comm.Allreduce(floats, others, MPI.MINLOC),
            lambda comm: comm.Allreduce(floats, others, MPI.OP_NULL),
            lambda comm: comm.Allreduce(floats, others, max),
            lambda comm: comm.Allreduce(floats[1:], others),
            lambda comm: comm.Allreduce([floats, MPI.INT], others),
            lambda comm: comm.Iallreduce(floats, others, MPI.BXOR).Wait(),
            lambda comm: comm.Bcast(floats, 2),
            lambda comm: comm.Ibcast(floats, -7),
            lambda comm: comm.Reduce(floats, others, root=2),
            lambda comm: comm.Bcast("text"),
            lambda comm: comm.Alltoall(floats[1:], others[1:]),
            lambda comm: comm.Alltoallv([floats, [1]], [others, [1]]),
            lambda comm: comm.Alltoallv([floats, [-1, -1]], [others, [-1, -1]]),
            lambda comm: comm.Reduce_scatter(floats, others, [1, 1]),
        ]

    for length in (4, 4000):
        on_host = [np.ones(length, np.float32) for _ in range(2)]
        on_device = [gpucomm.to_device(array) for array in on_host]
        pairs = zip(calls(*on_host), calls(*on_device), strict=True)
        for number, (plain_call, call) in enumerate(pairs):
            with pytest.raises((MPI.Exception, TypeError, ValueError)) as expected:
                plain_call(unintercepted(comm))
            for each in (plain_call, call):
                with pytest.raises(expected.type) as caught:
                    each(comm)
                if expected.type is MPI.Exception:
                    assert caught.value.error_class == expected.value.error_class, number
        comm.Allreduce(*on_device)
        assert (on_device[1].to_numpy() == 2).all()
