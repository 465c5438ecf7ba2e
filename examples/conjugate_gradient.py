"""Conjugate gradients for Poisson's equation, with the host running ahead of the GPU.

    mpiexec -n 4 python examples/conjugate_gradient.py
    GPUCOMM_DRIVER=emulated mpiexec -n 4 python examples/conjugate_gradient.py    # with no GPU

On CuPy, kernels, halos and dot products are all queued in one stream, and the host waits only when
it looks at the residual. Elsewhere the arithmetic is NumPy's, since `gpucomm.DeviceArray` has none;
the halos and sums still go between device arrays, but the host waits for each.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

import gpucomm

STEPS_BETWEEN_LOOKS = 20
TOLERANCE = 1e-10

InPlace = Callable[[Any], None]


def exchange_halos(comm: MPI.Intracomm, block: Any) -> None:
    """Fill the block's first and last rows from its neighbours."""
    above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
    receives = [comm.Irecv(block[0], above), comm.Irecv(block[-1], below)]
    MPI.Request.Waitall([*receives, comm.Isend(block[1], above), comm.Isend(block[-2], below)])


def add_up(comm: MPI.Intracomm, total: Any) -> None:
    comm.Allreduce(MPI.IN_PLACE, total)


def laplacian(block: Any) -> Any:
    """Of all but the outermost cells, with the sign that makes it positive."""
    around = block[:-2, 1:-1] + block[2:, 1:-1] + block[1:-1, :-2] + block[1:-1, 2:]
    return 4 * block[1:-1, 1:-1] - around


def solve(xp: Any, source: Any, exchange: InPlace, add: InPlace) -> tuple[Any, int]:
    """`xp` is NumPy or CuPy. Dot products stay in arrays, since reading one would stop the host."""

    def dot(left: Any, right: Any) -> Any:
        total = (left * right).sum().reshape(1)
        add(total)
        return total

    solution, residual = xp.zeros_like(source), source.copy()
    block = xp.pad(source, 1)
    direction = block[1:-1, 1:-1]
    square = dot(residual, residual)
    enough, steps = TOLERANCE**2 * float(square[0]), 0
    while steps % STEPS_BETWEEN_LOOKS or float(square[0]) > enough:
        exchange(block)
        image = laplacian(block)
        # The residual may reach zero between two looks.
        length = square / xp.maximum(dot(direction, image), 1e-300)
        solution += length * direction
        residual -= length * image
        previous, square = square, dot(residual, residual)
        direction *= square / xp.maximum(previous, 1e-300)
        direction += residual
        steps += 1
    return solution, steps


def solve_on_cupy(world: gpucomm.Intracomm, source: Any, device: int) -> tuple[Any, int]:
    import cupy

    with cupy.cuda.Device(device), cupy.cuda.Stream(non_blocking=True) as stream:
        comm = world.Dup_on_stream(stream)
        calls = partial(exchange_halos, comm), partial(add_up, comm)
        solution, steps = solve(cupy, cupy.asarray(source), *calls)
        result = solution.get()
        comm.Free()
        return result, steps


def solve_on_device_array(world: gpucomm.Intracomm, source: Any, device: int) -> tuple[Any, int]:
    stream = gpucomm.cuda.Stream(device=device)
    comm = world.Dup_on_stream(stream)

    def on_device(call: Callable[[MPI.Intracomm, Any], None], array: Any) -> None:
        call(comm, copy := gpucomm.to_device(array, device=device))
        stream.synchronize()
        array[...] = copy.to_numpy()

    result = solve(np, source, partial(on_device, exchange_halos), partial(on_device, add_up))
    comm.Free()
    return result


def cupy_works() -> bool:
    try:
        import cupy
    except ImportError:
        return False
    return os.environ.get("GPUCOMM_DRIVER") != "emulated" and bool(cupy.cuda.is_available())


def main() -> None:
    parser = argparse.ArgumentParser(description="Conjugate gradients on a stream communicator.")
    parser.add_argument("--rows", type=int, default=16, help="for each rank")
    parser.add_argument("--columns", type=int, default=64)
    options = parser.parse_args()
    if not gpucomm.cuda.available():
        raise SystemExit("There is no GPU. To run without one, set GPUCOMM_DRIVER=emulated.")

    world = gpucomm.wrap(MPI.COMM_WORLD)
    device = world.Split_type(MPI.COMM_TYPE_SHARED).rank % len(gpucomm.cuda.devices())
    # The source is made from a known answer.
    answer = np.random.default_rng(0).random((options.rows * world.size, options.columns))
    mine = slice(options.rows * world.rank, options.rows * (world.rank + 1))
    name, run = ("CuPy", solve_on_cupy) if cupy_works() else ("DeviceArray", solve_on_device_array)
    solution, steps = run(world, laplacian(np.pad(answer, 1))[mine], device)

    error = world.allreduce(float(np.abs(solution - answer[mine]).max()), MPI.MAX)
    if not error < 1e-6:
        raise SystemExit(f"The solution is off by {error}.")
    if world.rank == 0:
        print(f"{steps} steps on {name}, {world.size} ranks: the solution is right.")


if __name__ == "__main__":
    main()
