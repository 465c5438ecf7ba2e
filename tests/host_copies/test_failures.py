"""A copy that fails is an error, wherever it is made."""

import resource

import pytest

import gpucomm
from tests.host_copies.test_files import open_file
from tests.support import cuda
from tests.support.messages import Buffer, pattern

UNKNOWN = 999


@pytest.mark.emulator
@pytest.mark.mpi(ranks=1)
def test_each_failed_driver_call_raises_or_does_no_harm(comm, tmp_path):
    from mpi4py import MPI

    (tmp_path / "file").write_bytes(pattern(64).tobytes())
    file, window = open_file(comm, tmp_path / "file"), MPI.Win.Allocate(64, comm=comm)
    window.tomemory()[:] = pattern(64).tobytes()
    odd = MPI.BYTE.Create_resized(0, 2).Commit()

    def get(spec):
        window.Lock(0)
        try:
            window.Get(spec, 0, (0, 64, MPI.BYTE))
        finally:
            window.Unlock(0)

    symbols = ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuLaunchKernel", "cuStreamSynchronize"]
    for call in (lambda it: file.Read_at(0, it), lambda it: file.Iread_at_all(0, it).Wait(), get):
        failures = 0
        for symbol in symbols:
            for nth in (1, 2, 3):
                buffer = Buffer(128)
                expected = buffer.read().copy()
                expected[::2] = pattern(64)
                cuda.inject_fault(symbol, UNKNOWN, nth)
                try:
                    call([buffer.array, 64, odd])
                except gpucomm.GpucommError:
                    failures += 1
                    cuda.clear_faults()
                    call([buffer.array, 64, odd])
                cuda.clear_faults()
                buffer.check(expected)
        assert failures >= 3
    window.Free()
    file.Close()


@pytest.mark.emulator
@pytest.mark.mpi(ranks=1)
def test_a_flush_raises_for_one_fetch_and_delivers_the_others(comm):
    from mpi4py import MPI

    window = MPI.Win.Allocate(64, comm=comm)
    window.tomemory()[:] = pattern(64).tobytes()
    window.Lock(0)
    for fetch in (window.Get, window.Rget):
        first, second = Buffer(64), Buffer(64)
        cuda.inject_fault("cuMemcpyHtoDAsync", UNKNOWN, 1)
        request = fetch(first.array, 0)
        window.Get(second.array, 0)
        with pytest.raises(gpucomm.GpucommError):
            window.Flush(0)
        second.check_seed(0)
    with pytest.raises(gpucomm.GpucommError):
        request.Wait()
    window.Unlock(0)
    window.Free()


@pytest.mark.mpi(ranks=1)
def test_a_split_read_survives_a_mistaken_end(comm, tmp_path):
    (tmp_path / "file").write_bytes(pattern(64).tobytes())
    file, buffer = open_file(comm, tmp_path / "file"), Buffer(64)
    file.Read_at_all_begin(0, buffer.array)
    with pytest.raises(TypeError):
        file.Read_at_all_end(buffer.array, "no status")
    file.Read_at_all_end(buffer.array)
    buffer.check_seed(0)
    file.Close()


@pytest.mark.needs("failures of writes")
@pytest.mark.mpi(ranks=1, fresh=True)
def test_a_write_that_finds_no_room_raises(comm, tmp_path):
    from mpi4py import MPI

    file, buffer = open_file(comm, tmp_path / "file"), Buffer(64)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, 2**30))
    for write in (file.Write_at, file.Write_at_all, file.Iwrite_at):
        with pytest.raises(MPI.Exception):
            write(2**30, buffer.array)
    file.Close()
