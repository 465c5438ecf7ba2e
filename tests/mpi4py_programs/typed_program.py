"""Is type-checked, and never run. An `ignore` that is not needed is an error too."""

from mpi4py import MPI as plain
from typing_extensions import assert_type

import gpucomm
from gpucomm import MPI


def exchange(comm: MPI.Comm, data: bytearray) -> None:
    requests = [comm.Isend(data, 0), comm.Irecv(data, MPI.ANY_SOURCE)]
    MPI.Request.Waitall(requests, [MPI.Status()])


def main(data: bytearray) -> None:
    world = MPI.COMM_WORLD
    assert_type(world, gpucomm.Intracomm)
    assert_type(MPI.Wtime(), float)
    assert_type(world.Split(1).on_stream(0).Dup(), gpucomm.Intracomm)
    assert_type(world.Create_cart([2]).Sub([True]).nosync(), gpucomm.Cartcomm)
    assert_type(gpucomm.wrap(plain.COMM_WORLD), gpucomm.Intracomm)
    assert_type(gpucomm.wrap(plain.COMM_WORLD.Create_cart([2])), gpucomm.Cartcomm)
    assert_type(gpucomm.wrap(plain.Comm.Get_parent()), gpucomm.Intercomm)
    assert_type(world.plain().Dup(), gpucomm.Intracomm)
    exchange(world, data)
    exchange(plain.COMM_WORLD, data)

    requests = [world.Isend(gpucomm.empty(1, "f4"), 0)]
    requests += [world.Ibarrier(), world.isend(None, 0)]
    objects = [world.irecv()]
    objects.append(world.Ibarrier())
    persistent = [world.Send_init(data, 0)]
    MPI.Prequest.Startall(persistent)

    world.Send(data, "one")  # type: ignore[arg-type]
    gpucomm.wrap(MPI.GROUP_EMPTY)  # type: ignore[call-overload]
    MPI.Barrier()  # type: ignore[attr-defined]
