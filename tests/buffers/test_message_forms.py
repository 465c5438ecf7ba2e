"""Message forms, against mpi4py itself. Each test is a job, so that pytest never starts MPI."""

import array
import collections
import ctypes
import random

import numpy as np
import pytest

import gpucomm
from tests.support import cuda, exporters
from tests.support.exporters import export

pytestmark = pytest.mark.mpi(ranks=1)

SIZE = 96


def start():
    from mpi4py import MPI

    from gpucomm._message import message

    return MPI, message


def holds_device_memory(spec):
    from gpucomm._comm import guards

    return guards.holds_device_memory(spec)


def random_buffer(rng, MPI, arena):
    """Each lies at the start of the arena, so that mpi4py can overrun it unharmed."""
    head = arena[:SIZE]
    typed = head.view(rng.choice([*"?bBhiIlqefdFD", "S1", "U1", ">i4", "i4,i4", "S3"]))
    frozen = typed.view()
    frozen.flags.writeable = False
    address = head.ctypes.data
    return rng.choice(
        [
            typed,
            typed,
            typed.reshape(2, -1).T,
            typed[:1].reshape(()),
            typed[:0],
            frozen,
            memoryview(head).cast("h"),
            (ctypes.c_int * 7).from_address(address),
            MPI.buffer.fromaddress(address, 50),
            export(rng.choice(["cai", "dlpack", "dlpack_unversioned"]), address, (2, 3), "f8"),
            export("dlpack", address, 4, "i4", readonly=True),
            rng.choice([None, MPI.BOTTOM, 3, "text"]),
        ]
    )


def random_form(rng, MPI, arena, derived):
    basic = [MPI.BYTE, MPI.SHORT, MPI.INT, MPI.DOUBLE, MPI.DOUBLE_INT, "f", "i8", "Zd"]
    datatype = rng.choice([*basic, *derived, None, None, rng.choice([MPI.DATATYPE_NULL, "?!", 1])])
    count = rng.choice([None, None, 0, 1, 2, np.int64(3), 30, rng.choice([-1, 1.0])])
    displacement = rng.choice([None, 0, 1, 2, 12, 13, rng.choice([-1, 1.0])])
    pair = rng.choice([tuple, list])([count, displacement])
    source = random_buffer(rng, MPI, arena)
    if source is MPI.BOTTOM:
        count = pair = 0  # anything more would be read from the null page
    tails = [[datatype], [count], [pair], [count, datatype], [pair, datatype]]
    tails += [[count, displacement, datatype], rng.choice([[], [(1, 0, 0)], [1, 0, "i", 0]])]
    return (
        source if rng.random() < 0.15 else rng.choice([tuple, list])([source, *rng.choice(tails)])
    )


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:
        return error


def has_float16(MPI):
    """Open MPI 4.1 and mpi4py 4.0 have none."""
    return hasattr(MPI, "FLOAT16_T") and MPI.FLOAT16_T.handle != 0


def as_mpi4py_can_take(spec, MPI):
    """With no float16, gpucomm sends its bits and mpi4py fails."""
    if isinstance(spec, tuple | list):
        return type(spec)([as_mpi4py_can_take(spec[0], MPI), *spec[1:]])
    is_float16 = isinstance(spec, np.ndarray) and spec.dtype == np.float16
    return spec.view(np.uint16) if is_float16 and not has_float16(MPI) else spec


def test_forms_read_as_mpi4py_reads_them():
    MPI, message = start()
    rng, comm = random.Random(2), MPI.COMM_SELF
    arena = np.random.default_rng(2).integers(0, 2, 8192, np.uint8)
    derived = [
        MPI.INT.Create_contiguous(3).Commit(),
        MPI.INT.Create_vector(2, 1, 2).Commit(),
        MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.CHAR, MPI.DOUBLE]).Commit(),
        MPI.INT.Create_contiguous(0).Commit(),
    ]

    def sent(spec):
        target, status = bytearray(4096), MPI.Status()
        request = comm.Isend(spec, 0)
        comm.Recv([target, MPI.BYTE], 0, status=status)
        request.Wait()
        return bytes(target[: status.count])

    def receivable(spec):
        comm.Recv_init(spec, 0).Free()

    seen = collections.Counter()
    for _ in range(4000):
        spec, writable = random_form(rng, MPI, arena, derived), rng.random() < 0.3
        ours = outcome(message.explain, spec, writable)
        if isinstance(ours, dict) and ours["datatype"] == MPI.DATATYPE_NULL:
            assert ours["count"] == 0  # whether that is legal is for the MPI to say
            continue
        theirs = outcome(receivable if writable else sent, as_mpi4py_can_take(spec, MPI))
        if isinstance(theirs, Exception):
            assert isinstance(ours, gpucomm.GpucommError | MPI.Exception), (spec, theirs, ours)
            assert isinstance(ours, type(theirs)), (spec, theirs, ours)
            seen[type(theirs)] += 1
        elif isinstance(ours, Exception):
            # The one thing that mpi4py lets through.
            assert "past the buffer: it holds" in str(ours), (spec, ours)
            seen["overrun"] += 1
        elif not writable:
            memory = MPI.buffer.fromaddress(ours["address"], 0)
            assert sent([memory, ours["count"], ours["datatype"]]) == theirs, spec
            assert ours["size"] == len(theirs), spec
            seen["sent"] += bool(theirs)
        if not isinstance(theirs, Exception):
            assert not holds_device_memory(spec)
    kinds = ("sent", "overrun", TypeError, ValueError, KeyError, BufferError)
    assert all(seen[kind] > 20 for kind in kinds), seen
    for datatype in derived:
        datatype.Free()


def test_datatypes_are_inferred():
    MPI, message = start()

    def inferred(source):
        read = message.explain(source)
        return read["count"], read["datatype"]

    memory = cuda.Allocation(4096)
    for code in "?bBhHiIlLqQfdgFDG":
        assert inferred(np.zeros(3, code)) == (3, MPI.Datatype.fromcode(code)), code
    assert inferred(array.array("f", [1])) == (1, MPI.FLOAT)
    assert inferred(np.zeros(3, "M8[s]")) == (3, MPI.INT64_T)
    for framework in exporters.WITH_STREAM:
        for code in "?iledD":
            is_missing = code == "e" and not has_float16(MPI)
            expected = (3, MPI.UINT16_T if is_missing else MPI.Datatype.fromcode(code))
            assert inferred(export(framework, memory.address, 3, code)) == expected
        opaque = framework in ("cai", "numba")
        expected = (6, MPI.BYTE) if opaque else (3, MPI.UINT16_T)
        assert inferred(export(framework, memory.address, 3, "bfloat16")) == expected
    assert inferred(gpucomm.empty(3, "float8_e5m2")) == (3, MPI.UINT8_T)
    assert inferred(gpucomm.empty(3, "i4,f8")) == (36, MPI.BYTE)


def test_device_messages():
    MPI, message = start()
    memory, stream = cuda.Allocation(4096), cuda.Stream()
    source = export("torch", memory.address, 10, "f4", stream=stream.handle)

    read = message.explain([source, (3, 2), MPI.DOUBLE])
    assert (read["address"], read["size"], read["layout"]) == (memory.address + 16, 24, "bytes")
    assert (read["on_device"], read["stream"], source.ledger.deletions) == (True, stream.handle, 0)
    del read
    assert source.ledger.deletions == 1
    assert message.explain(source, ordered=False)["stream"] is None
    nothing = message.explain([source, 0])
    assert (nothing["address"], nothing["on_device"], nothing["stream"]) == (0, False, None)

    for error, cause, spec in [
        (gpucomm.BufferValueError, "count 11 is past", [source, 11]),
        (gpucomm.BufferValueError, "count 4 is past", [source, (4, 2), MPI.DOUBLE]),
        (gpucomm.BufferValueError, "too large", [source, 2**62]),
        (gpucomm.BufferValueError, "count 1 is past", [MPI.BOTTOM, 1, MPI.INT]),
    ]:
        with pytest.raises(error, match=cause):
            message.explain(spec)
    for spec, dims in [
        (gpucomm.empty((4, 4), "f4")[:, 0], ((4, 16),)),
        ([source, 2, MPI.DOUBLE_INT], ((2, 16),)),
        ([source, 1, MPI.FLOAT.Create_vector(2, 1, 2)], ((2, 8),)),
    ]:
        read = message.explain(spec)
        assert (read["layout"], read["scattered"].dims) == ("bytes", dims)


def test_layouts():
    MPI, message = start()
    host = np.zeros(64)

    def layout(datatype):
        return message.explain([host, 1, datatype])["layout"]

    def struct(*parts, lengths=None):
        places = [32 * n for n in range(len(parts))]
        return MPI.Datatype.Create_struct(lengths or [1] * len(parts), places, parts)

    vector = MPI.FLOAT.Create_vector(2, 1, 3)
    for datatype in (MPI.CHAR, MPI.C_LONG_DOUBLE_COMPLEX, MPI.TWOINT, MPI.FLOAT_INT):
        assert layout(datatype) == "bytes"
    for datatype in (
        vector,
        vector.Create_resized(0, 4).Dup(),
        MPI.DOUBLE.Create_subarray([4, 4], [2, 2], [1, 1]),
        MPI.SHORT.Create_indexed([1, 2], [5, 0]),
        struct(MPI.INT, vector),
        struct(MPI.INT, MPI.CHAR, lengths=[1, 0]),
    ):
        assert layout(datatype) == "uniform"
    for datatype in (
        MPI.DOUBLE_INT,
        MPI.SHORT_INT.Create_contiguous(2),
        struct(MPI.DOUBLE, vector),
        struct(MPI.INT, MPI.CHAR).Create_contiguous(2),
    ):
        assert layout(datatype) == "mixed"

    # Decoding leaves the parts alone, and a freed type's facts do not pass to its handle's heir.
    assert vector.size == 8
    handles = set()
    for turn in range(1, 21):
        datatype = struct(MPI.INT, MPI.CHAR if turn % 2 else MPI.FLOAT, lengths=[1, turn])
        handles.add(datatype.handle)
        for _ in range(2):
            assert message.explain([host, 1, datatype])["size"] == datatype.size
            assert layout(datatype) == ("mixed" if turn % 2 else "uniform")
        datatype.Free()
    assert len(handles) < 20


def test_absolute_addresses_are_checked_block_by_block():
    MPI, message = start()
    memory, hosts = cuda.Allocation(4096), [np.zeros(8), np.zeros(1 << 18)]
    low, high = sorted(host.ctypes.data for host in hosts)

    def types_over(addresses):
        hindexed = MPI.DOUBLE.Create_hindexed([1, 2, 1], addresses)
        return [
            hindexed,
            hindexed.Create_resized(0, 8),
            MPI.DOUBLE.Create_hindexed_block(2, addresses),
            MPI.Datatype.Create_struct([1, 1, 1], addresses, [MPI.INT, MPI.DOUBLE, MPI.CHAR]),
            MPI.Datatype.Create_struct(
                [1], [addresses[0]], [MPI.INT.Create_hvector(2, 1, addresses[1] - addresses[0])]
            ),
        ]

    for datatype in types_over([low, high, low + 8]):
        assert message.explain([MPI.BOTTOM, 1, datatype])["size"] == datatype.size
        assert not holds_device_memory([MPI.BOTTOM, 1, datatype])
    relative = MPI.DOUBLE.Create_hindexed([1, 1], [0, memory.address - low])
    specs = [[MPI.BOTTOM, 1, datatype] for datatype in types_over([low, memory.address, high])]
    specs.append([MPI.buffer.fromaddress(low, 8), 1, relative])
    for spec in specs:
        assert holds_device_memory(spec)
        with pytest.raises(gpucomm.UnsupportedError, match="device memory"):
            message.explain(spec)
    past_length = [MPI.buffer.fromaddress(memory.address, 0), 1, MPI.INT.Create_contiguous(2)]
    assert holds_device_memory(past_length)
    assert message.explain(past_length)["on_device"]


def test_holds_device_memory_takes_collective_forms():
    MPI, _ = start()
    memory, host = cuda.Allocation(4096), np.zeros(8, "i4")
    counts, places, types = [2, 2], [0, 4], [MPI.INT, MPI.INT]
    tails = [
        [MPI.INT],
        [counts],
        [(counts, places)],
        [counts, "i"],
        [np.array(counts), MPI.INT],
        [(counts, None), MPI.INT],
        [2, 4, MPI.INT],
        [counts, places, None],
        [types],
        [(counts, places), types],
        [[counts, places], tuple(types)],
        [counts, np.array(places), types],
        [[0, 2], places, [MPI.DATATYPE_NULL, MPI.INT]],
    ]
    sources = [(export(name, memory.address, 8, "i4"), True) for name in exporters.FRAMEWORKS]
    sources += [(gpucomm.empty((4, 4), "i4")[:, 0], True), (host, False), (b"", False)]
    sources += [(export("cai", host.ctypes.data, 8, "i4"), False)]
    sources += [(other, False) for other in (None, MPI.IN_PLACE, MPI.BOTTOM, 3, "text")]
    for source, expected in sources:
        for spec in (source, *([source, *tail] for tail in tails)):
            assert holds_device_memory(spec) is expected, spec
    assert not any(map(holds_device_memory, ([], [host], (), {}, [host, 1.5, "?!"])))

    addresses = [host.ctypes.data, memory.address]
    assert holds_device_memory([MPI.BOTTOM, counts, addresses, types])
    assert holds_device_memory([MPI.BOTTOM, (counts, addresses), MPI.BYTE])
    assert not holds_device_memory([MPI.BOTTOM, [2, 0], addresses, types])
