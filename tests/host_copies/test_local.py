"""Pack, Unpack, their external forms and Reduce_local."""

import numpy as np
import pytest

import gpucomm
from tests.host_copies.trials import Vectors, compare
from tests.layouts.memory import WITH_AND_WITHOUT_KERNELS
from tests.support import cuda
from tests.support.environment import has
from tests.support.messages import MIB, Buffer

pytestmark = pytest.mark.mpi(ranks=1)


def pack_and_unpack(trial, comm, is_external):
    rng = trial.own
    items, position = rng.choice([0, 1, 4, 100]), rng.choice([0, 3, 16])
    before, after = (["external32"], []) if is_external else ([], [comm])
    suffix = "_external" * is_external

    def typed():
        if trial.basics == ("INT",) and rng.random() < 0.5:
            return trial.MPI.INT, trial.ints(items * trial.item_size // 4).array
        memory, _, datatype = trial.typed(items).spec
        return datatype, memory

    packed = trial.bytes(position + items * trial.item_size + rng.choice([0, 9])).spec
    datatype, source = typed()
    trial.note(
        "Pack", getattr(datatype, f"Pack{suffix}")(*before, source, packed, position, *after)
    )
    datatype, target = typed()
    unpack = getattr(datatype, f"Unpack{suffix}")
    trial.note("Unpack", unpack(*before, packed, position, target, *after))


@pytest.mark.parametrize("env", WITH_AND_WITHOUT_KERNELS)
def test_packing_gives_what_it_does_on_the_host(comm, env):
    compare(pack_and_unpack, 0, range(150), comm, False)
    basics = ("BYTE", "SHORT", "DOUBLE")
    if has("sound datatypes"):
        compare(pack_and_unpack, 0, range(100), comm, True, basics=basics, maker=Vectors)


def reduce_locally(trial):
    MPI, count = trial.MPI, trial.own.choice([0, 1, 7, 3000])
    op = trial.own.choice([MPI.SUM, MPI.PROD, MPI.MIN, MPI.LXOR, MPI.BAND])
    op.Reduce_local(trial.ints(count).spec, inoutbuf=trial.ints(count).spec)


@pytest.mark.parametrize("env", WITH_AND_WITHOUT_KERNELS)
def test_reduce_local_gives_what_it_does_on_the_host(comm, env):
    from mpi4py import MPI

    compare(reduce_locally, 0, range(100))

    def subtract(source, target, datatype):
        np.frombuffer(target)[:] = np.frombuffer(source) - np.frombuffer(target)

    source, target = (gpucomm.to_device(np.full(5, it)) for it in (7.0, 2.0))
    MPI.Op.Create(subtract).Reduce_local(source, target)
    assert target.to_numpy().tolist() == [5] * 5
    source, target = (gpucomm.to_device(np.full(5, it, "f2")) for it in (1.5, 2))
    if env and not has("arithmetic on float16"):
        with pytest.raises(gpucomm.BufferTypeError, match="no arithmetic"):
            MPI.SUM.Reduce_local(source, target)
    else:
        MPI.SUM.Reduce_local(source, target)
        assert target.to_numpy().tolist() == [3.5] * 5


def test_bad_arguments_raise_and_write_nothing(comm):
    from mpi4py import MPI

    source, target = Buffer(64, seed=1), Buffer(32)
    for position in (33, -1):
        with pytest.raises(MPI.Exception):
            MPI.BYTE.Pack(source.array, target.array, position, comm)
    with pytest.raises(ValueError, match="mismatch"):
        MPI.BOR.Reduce_local(source.array, target.array)
    with pytest.raises(MPI.Exception):
        MPI.BOR.Reduce_local([source.array, 8, MPI.FLOAT], [target.array, MPI.FLOAT])
    with pytest.raises(TypeError):
        MPI.BYTE.Pack(source.array, target.array)
    target.check([])


@pytest.mark.emulator
def test_they_follow_the_stream_and_stay_on_the_device(comm):
    from mpi4py import MPI

    stream, odd = cuda.Stream(), MPI.BYTE.Create_resized(0, 2).Commit()
    source, packed = Buffer(2 * MIB, stream=stream), Buffer(MIB, stream=stream)
    for byte, result, call in [
        (1, 1, lambda: odd.Pack(source.array, packed.array, 0, comm)),
        (2, 3, lambda: MPI.SUM.Reduce_local([source.array, MIB, "B"], packed.array)),
    ]:
        stream.delay(0.05)
        stream.fill(source.address, byte, 2 * MIB)
        cuda.reset_counters()
        call()
        counts = cuda.counters()
        assert counts["cuLaunchKernel"] >= 1 and counts["bytes_d2h"] < 1000
        packed.check(np.full(MIB, result, np.uint8))


def test_a_datatype_of_a_class_that_frees_its_handle(comm):
    from mpi4py import MPI

    class Freed(MPI.Datatype):
        def __del__(self):
            self.free()

    odd, target = Freed(MPI.BYTE.Create_resized(0, 2).Commit()), Buffer(4, "host")
    source = gpucomm.to_device(np.arange(8, dtype="u1"))
    request = comm.Send_init([source, 4, odd], 0)
    request.Start()
    comm.Recv(target.array)
    request.Wait()
    target.check([0, 2, 4, 6])
