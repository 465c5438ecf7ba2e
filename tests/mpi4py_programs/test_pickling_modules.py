"""mpi4py.util.pkl5 and mpi4py.futures, whose pickles are their own."""

import numpy as np
import pytest

import gpucomm
from tests.mpi4py_programs.checks import pass_round


@pytest.mark.mpi
def test_pkl5_carries_device_arrays_in_buffers_and_in_objects(comm):
    from mpi4py.util import pkl5

    peer = 1 - comm.rank
    inter = pkl5.Intercomm(comm.Split(comm.rank).Create_intercomm(0, comm, peer))
    for each, rank in ((pkl5.Intracomm(comm), peer), (inter, 0)):
        for size in (0, 3360, 1_000_000):
            mine, theirs = (np.arange(size, dtype="f4") + it for it in (comm.rank, peer))
            array = gpucomm.to_device(mine)
            request = each.isend({"a": array, "b": array}, rank)
            arrived = each.recv(source=rank)
            request.wait()
            assert arrived["a"] is arrived["b"]
            each.Sendrecv_replace(replaced := gpucomm.to_device(mine), rank)
            for got in (arrived["a"], each.allgather(array)[rank], replaced):
                assert np.array_equal(got.to_numpy(), theirs)
    pass_round(pkl5.Intracomm(comm))


TASKS = """
    import numpy as np
    import gpucomm
    from gpucomm import MPI
    from mpi4py.futures import MPIPoolExecutor, get_comm_workers

    def doubled(array):
        total = gpucomm.empty(array.shape, array.dtype)
        get_comm_workers().Allreduce(array, total)
        return {"twice": gpucomm.to_device(2 * total.to_numpy())}

    if __name__ == "__main__":
        for use_pkl5 in (False, True):
            with MPIPoolExecutor(1, use_pkl5=use_pkl5) as executor:
                result = executor.submit(doubled, gpucomm.to_device(np.arange(100_000))).result()
                assert (result["twice"].to_numpy() == 2 * np.arange(100_000)).all()
        print("done")
"""


@pytest.mark.mpi(launches_itself=True)
def test_futures_carry_device_arrays_in_arguments_and_results(jobs):
    outcome = jobs.launch("-m", "mpi4py.futures", jobs.write("tasks.py", TASKS))
    assert (outcome.status, outcome.output) == (0, "done\n"), outcome.errors
    jobs.check(
        """
        import gpucomm
        from mpi4py.futures import MPICommExecutor

        with MPICommExecutor() as executor:
            if executor is not None:
                (array,) = executor.submit(list, (gpucomm.to_device([1, 2]),)).result()
                assert array.to_numpy().tolist() == [1, 2]
        """
    )
