"""Compiled libraries that take mpi4py's communicators. ci/libraries installs them."""

import importlib.util

import pytest

pytestmark = pytest.mark.mpi(launches_itself=True)

COMMUNICATORS = """
        import gpucomm, numpy as np
        from tests.mpi4py_programs.checks import pass_round
        from tests.support.messages import MIB, Buffer

        world, peer = MPI.COMM_WORLD, 1 - MPI.COMM_WORLD.rank
        comms = [world, gpucomm.wrap(world), world.Split(), world.Dup().nosync(), world.plain()]
"""
each_way_in = pytest.mark.parametrize(
    ("runner", "package"), [("gpucomm", "mpi4py"), ("mpi4py", "gpucomm")]
)


def needs(name):
    return pytest.mark.skipif(importlib.util.find_spec(name) is None, reason=f"needs {name}")


@needs("petsc4py")
@each_way_in
def test_petsc4py_solves_while_a_device_message_is_in_flight(jobs, runner, package):
    jobs.check(
        f"""
        from {package} import MPI
        from petsc4py import PETSc
        {COMMUNICATORS}
        for comm in comms:
            sending = comm.Isend(Buffer(MIB, seed=1).array, peer)
            matrix = PETSc.Mat().createAIJ((40, 40), comm=comm)
            for row in range(*matrix.getOwnershipRange()):
                for column in {{max(row - 1, 0), row, min(row + 1, 39)}}:
                    matrix[row, column] = 4 if column == row else -1
            matrix.assemble()
            solution, right = matrix.createVecs()
            solution.set(3)
            matrix.mult(solution, right)
            solution.set(0)
            solver = PETSc.KSP().create(comm)
            solver.setOperators(matrix)
            solver.setTolerances(rtol=1e-12)
            solver.solve(right, solution)
            assert np.allclose(solution.array, 3) and solution.getLocalSize() == 20
            assert matrix.comm.tompi4py().allreduce(1) == 2

            comm.Recv((received := Buffer(MIB)).array, peer)
            received.check_seed(1)
            sending.Wait()
            for each in (solver, solution, right, matrix):
                each.destroy()
        pass_round(PETSc.COMM_WORLD.tompi4py())
        """,
        runner=runner,
    )


@needs("h5py")
@each_way_in
def test_h5py_writes_a_file_in_parallel(jobs, runner, package):
    jobs.check(
        f"""
        from {package} import MPI
        import h5py
        {COMMUNICATORS}
        for turn, comm in enumerate(comms):
            sending = comm.Isend(Buffer(MIB, seed=1).array, peer)
            with h5py.File("data.h5", "w", driver="mpio", comm=comm) as file:
                rows = file.create_dataset("rows", (2, 1000), "i4")
                with rows.collective:
                    rows[comm.rank] = np.full(1000, turn + comm.rank, "i4")
            with h5py.File("data.h5", "r", driver="mpio", comm=comm) as file:
                assert (file["rows"][peer] == turn + peer).all()
            comm.Recv((received := Buffer(MIB)).array, peer)
            received.check_seed(1)
            sending.Wait()
        """,
        runner=runner,
    )
