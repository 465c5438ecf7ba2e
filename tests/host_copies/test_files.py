"""MPI.File with device buffers."""

import gc
import os
import tracemalloc

import numpy as np
import pytest

import gpucomm
from gpucomm._comm import methods
from tests.host_copies.trials import FromZero, Predefined, compare, finish
from tests.support import cuda
from tests.support.environment import has
from tests.support.messages import MIB, Buffer, pattern

READS = [n for n in methods.OTHER_CLASSES["File"] if "read" in n.lower() and "_end" not in n]


def open_file(comm, path, mode="MODE_RDWR"):
    from mpi4py import MPI

    creates = MPI.MODE_CREATE if mode == "MODE_RDWR" else 0
    return MPI.File.Open(comm, os.fspath(path), getattr(MPI, mode) | creates)


def access(trial, comm, file, name, offset, message):
    """Returns the bytes that the status counts."""
    status, offsets = trial.MPI.Status(), [offset] if "_at" in name else []
    file.Seek(offset)
    file.Seek_shared(0)
    for turn in range(comm.size) if "shared" in name else [comm.rank]:
        if turn == comm.rank:
            if name.startswith("I"):
                finish(trial, getattr(file, name)(*offsets, message.spec), status)
            elif name.endswith("_begin"):
                getattr(file, name)(*offsets, buf=message.spec)
                getattr(file, name.replace("_begin", "_end"))(message.spec, status)
            else:
                getattr(file, name)(*offsets, message.spec, status=status)
        comm.Barrier()
    return status.Get_elements(trial.MPI.BYTE), file.Get_position(), file.Get_position_shared()


def write_and_read(trial, comm, folder):
    MPI, rng, read = trial.MPI, trial.common, READS[trial.seed % len(READS)]
    write = read.replace("Read", "Write").replace("Iread", "Iwrite")
    path = folder / f"{trial.seed}{trial.on_host}"
    items = rng.choice([1, 3, 40])
    size = items * trial.item_size
    if comm.rank == 0:
        path.write_bytes(pattern(5 * size * comm.size + 64).tobytes())
    comm.Barrier()
    file, offset = open_file(comm, path), comm.rank * size
    filetype = MPI.BYTE.Create_contiguous(4).Create_resized(0, 8).Commit()
    if rng.random() < 0.5 and trial.maker is not Predefined:
        file.Set_view(12, MPI.BYTE, filetype)
    trial.note(write, access(trial, comm, file, write, offset, trial.message(items)))
    file.Sync()
    comm.Barrier()
    file.Sync()
    trial.note(f"the file after {write}", path.read_bytes())
    trial.note(read, access(trial, comm, file, read, offset + 4, trial.message(items)))
    trial.note_memory(read)
    file.Close()
    filetype.Free()


@pytest.mark.mpi(timeout=120)
def test_every_read_and_write_gives_what_it_does_on_the_host(comm, tmp_path):
    maker = FromZero if has("derived types in files") else Predefined
    compare(write_and_read, comm.rank, range(4 * len(READS)), comm, tmp_path, maker=maker)


@pytest.mark.mpi(ranks=1)
def test_a_short_read_leaves_the_rest_alone(comm, tmp_path):
    from mpi4py import MPI

    (tmp_path / "short").write_bytes(pattern(100).tobytes())
    file = open_file(comm, tmp_path / "short", "MODE_RDONLY")
    names = ["Read_at", "Read_at_all", "Iread_at"]
    if MPI.get_vendor()[0] != "Open MPI":  # where these never complete, on the host either
        names += ["Iread_at_all", "Read_at_all_begin"]
    for name in names:
        for offset in (0, 60, 100):
            on_host, on_device = Buffer(4096, "host"), Buffer(4096)
            for buffer in (on_host, on_device) if "all" in name else [on_device]:
                request = getattr(file, name)(offset, buffer.array)
                if name.endswith("_begin"):
                    file.Read_at_all_end(buffer.array, MPI.Status())
                elif request is not None:
                    request.Wait()
            on_device.check(on_host.read() if "all" in name else pattern(100)[offset:])
    file.Close()


@pytest.mark.mpi(ranks=1)
def test_a_failed_call_raises_as_on_the_host_and_writes_nothing(comm, tmp_path):
    from mpi4py import MPI

    (tmp_path / "file").write_bytes(bytes(64))
    for mode, names in {
        "MODE_RDONLY": ("Write", "Iwrite", "Write_all", "Write_all_begin"),
        "MODE_WRONLY": ("Read", "Iread", "Read_all", "Read_all_begin"),
    }.items():
        for name in names:
            classes = []
            for buffer in (Buffer(64, "host", seed=1), Buffer(64, seed=1)):
                file = open_file(comm, tmp_path / "file", mode)
                with pytest.raises(MPI.Exception) as caught:
                    getattr(file, name)(buffer.array)
                classes.append(caught.value.Get_error_class())
                buffer.check_seed(1)
                file.Close()
            assert classes[0] == classes[1], name
    assert (tmp_path / "file").read_bytes() == bytes(64)


@pytest.mark.mpi(ranks=1)
def test_calls_come_after_the_arrays_stream(comm, tmp_path):
    file, stream = open_file(comm, tmp_path / "file"), cuda.Stream()
    buffer = Buffer(MIB, stream=stream)
    for byte, write in enumerate([file.Write_at, lambda *it: file.Iwrite_at(*it).Wait()], start=1):
        stream.delay(0.05)
        stream.fill(buffer.address, byte, MIB)
        write(0, buffer.array)
        stream.delay(0.05)
        stream.fill(buffer.address, 9, MIB)
        file.Iread_at_all(0, buffer.array).Wait()
        stream.synchronize()
        buffer.check(np.full(MIB, byte, np.uint8))
    file.Close()


@pytest.mark.mpi(ranks=1)
def test_host_memory_is_the_datas_size_and_is_released(comm, tmp_path):
    file = open_file(comm, tmp_path / "file")
    column = gpucomm.to_device(np.ones((4 * MIB, 4), np.uint8))[:, 1]

    def split():
        file.Read_at_all_begin(0, column)
        file.Read_at_all_end(column)

    calls = [lambda: file.Write_at(0, column), lambda: file.Iread_at_all(0, column).Wait(), split]
    gc.disable()
    for call in calls:
        call()
        tracemalloc.start()
        call()
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert kept < MIB // 8 and 4 * MIB <= peak < 4.125 * MIB
    gc.enable()
    file.Close()
