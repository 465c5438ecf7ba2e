"""Data-parallel training: each rank has some of the samples, and Allreduce averages the gradients.

    mpiexec -n 4 python examples/gradient_averaging.py
    GPUCOMM_DRIVER=emulated mpiexec -n 4 python examples/gradient_averaging.py    # with no GPU

It runs on CuPy where it can. Otherwise the gradients are computed on the host, since
`gpucomm.DeviceArray` has no arithmetic; they are still summed on the device.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from mpi4py import MPI

import gpucomm

RATE = 0.05


def backward(weights: list[Any], inputs: Any, targets: Any) -> Iterator[Any]:
    """The gradients of a two-layer network's squared error, last layer first, in NumPy or CuPy."""
    hidden = (inputs @ weights[0]).clip(0, None)
    error = (hidden @ weights[1] - targets) / len(inputs)
    yield hidden.T @ error
    yield inputs.T @ (error @ weights[1].T * (hidden > 0))


def train(
    comm: MPI.Intracomm,
    weights: list[Any],
    samples: list[Any],
    steps: int,
    to_buffer: Callable[[Any], Any] = lambda array: array,
    from_buffer: Callable[[Any], Any] = lambda array: array,
) -> list[Any]:
    """All layers' gradients are one bundle, and so one call, however many there are.

    Nothing synchronises before `Allreduce`: gpucomm orders it after the kernels of `backward`.
    """
    for _ in range(steps):
        sums = [to_buffer(gradient) for gradient in backward(weights, *samples)]
        comm.Allreduce(MPI.IN_PLACE, gpucomm.bundle(sums))
        pairs = zip(weights, reversed(sums), strict=True)
        weights = [layer - RATE / comm.size * from_buffer(total) for layer, total in pairs]
    return weights


def on_cupy(comm: MPI.Intracomm, start: Any, samples: Any, steps: int, device: int) -> list[Any]:
    import cupy

    with cupy.cuda.Device(device):
        # The arrays inside an object go from GPU to GPU too.
        weights = comm.bcast([cupy.asarray(layer) for layer in start] if comm.rank == 0 else None)
        trained = train(comm, weights, [cupy.asarray(array) for array in samples], steps)
        return [layer.get() for layer in trained]


def on_device_array(
    comm: MPI.Intracomm, start: Any, samples: Any, steps: int, device: int
) -> list[Any]:
    def upload(array: Any) -> gpucomm.DeviceArray:
        return gpucomm.to_device(array, device=device)

    return train(comm, start, samples, steps, upload, gpucomm.DeviceArray.to_numpy)


def cupy_works() -> bool:
    try:
        import cupy
    except ImportError:
        return False
    return os.environ.get("GPUCOMM_DRIVER") != "emulated" and bool(cupy.cuda.is_available())


def main() -> None:
    parser = argparse.ArgumentParser(description="Data-parallel training of a small network.")
    parser.add_argument("--width", type=int, default=256, help="of the input and the hidden layer")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if not gpucomm.cuda.available():
        raise SystemExit("There is no GPU. To run without one, set GPUCOMM_DRIVER=emulated.")

    world = MPI.COMM_WORLD
    comm = gpucomm.wrap(world)
    device = world.Split_type(MPI.COMM_TYPE_SHARED).rank % len(gpucomm.cuda.devices())

    random, width = np.random.default_rng(0), options.width
    start = [random.normal(0, width**-0.5, (width, outputs)) for outputs in (width, 4)]
    samples = [random.normal(size=(32 * comm.size, columns)) for columns in (width, 4)]
    name, run = ("CuPy", on_cupy) if cupy_works() else ("DeviceArray", on_device_array)
    mine = [array[comm.rank :: comm.size] for array in samples]
    result = run(comm, start, mine, options.steps, device)

    # Every rank also trains alone on all the samples, to check.
    expected = train(gpucomm.wrap(MPI.COMM_SELF), start, samples, options.steps)
    errors = [np.abs(ours - theirs).max() for ours, theirs in zip(result, expected, strict=True)]
    error = world.allreduce(float(sum(errors)))
    if not error < 1e-9:
        raise SystemExit(f"The result differs from NumPy's by {error}.")
    if comm.rank == 0:
        print(f"{options.steps} steps on {name}, {comm.size} ranks: the result matches NumPy's.")


if __name__ == "__main__":
    main()
