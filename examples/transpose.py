"""A matrix that is split by rows becomes one that is split by columns, as in a parallel FFT.

    mpiexec -n 4 python examples/transpose.py
    GPUCOMM_DRIVER=emulated mpiexec -n 4 python examples/transpose.py    # with no GPU

One Alltoallw does it all. Datatypes say which elements go where, so nothing is packed by hand, and
the parts need not be equal. `rows` and `result` could as well be CuPy or PyTorch arrays.
"""

import argparse

import numpy as np
from mpi4py import MPI

import gpucomm


def shares(length: int, ranks: int) -> list[range]:
    return [range(length * rank // ranks, length * (rank + 1) // ranks) for rank in range(ranks)]


class Transpose:
    """From each rank's rows of a matrix of doubles to its rows of the transposed matrix.

    Make it once and call it often: a datatype is decoded at its first use.
    """

    def __init__(self, comm: MPI.Intracomm, height: int, width: int) -> None:
        self.comm = comm
        rows, columns = shares(height, comm.size), shares(width, comm.size)
        self.rows, self.columns = rows[comm.rank], columns[comm.rank]
        size = MPI.DOUBLE.size

        # To each rank go its columns of our rows, row by row.
        self.sent = [MPI.DOUBLE.Create_vector(len(self.rows), len(c), width) for c in columns]
        self.sent_at = [size * part.start for part in columns]
        # Each row that arrives is written down one column of the result.
        column = MPI.DOUBLE.Create_vector(len(self.columns), 1, height)
        self.received = [column.Create_hvector(len(part), 1, size) for part in rows]
        self.received_at = [size * part.start for part in rows]
        column.Free()
        for datatype in self.sent + self.received:
            datatype.Commit()

    def __call__(self, rows: gpucomm.DeviceArray, result: gpucomm.DeviceArray) -> None:
        counts = [1] * self.comm.size
        self.comm.Alltoallw(
            [rows, counts, self.sent_at, self.sent],
            [result, counts, self.received_at, self.received],
        )

    def free(self) -> None:
        for datatype in self.sent + self.received:
            datatype.Free()


def main() -> None:
    parser = argparse.ArgumentParser(description="Transpose a matrix that is split between ranks.")
    parser.add_argument("--height", type=int, default=1000)
    parser.add_argument("--width", type=int, default=700)
    options = parser.parse_args()
    if not gpucomm.cuda.available():
        raise SystemExit("There is no GPU. To run without one, set GPUCOMM_DRIVER=emulated.")

    world = MPI.COMM_WORLD
    comm = gpucomm.wrap(world)
    device = world.Split_type(MPI.COMM_TYPE_SHARED).rank % len(gpucomm.cuda.devices())

    # Every rank makes the whole matrix on the host, to check its own part.
    whole = np.random.default_rng(0).random((options.height, options.width))
    transpose = Transpose(comm, options.height, options.width)
    rows = gpucomm.to_device(whole[transpose.rows], device=device)
    result = gpucomm.empty((len(transpose.columns), options.height), np.float64, device=device)
    transpose(rows, result)
    transpose.free()

    if not world.allreduce(np.array_equal(result.to_numpy(), whole.T[transpose.columns]), MPI.LAND):
        raise SystemExit("The result differs from NumPy's.")
    if comm.rank == 0:
        print(f"{options.height} x {options.width}, {comm.size} ranks: the result matches NumPy's.")


if __name__ == "__main__":
    main()
