import json

import pytest

from gpucomm import TransferError
from gpucomm._cli import job
from gpucomm._cli.bench import nccl, solver
from tests.cli.command import gpucomm
from tests.cli.test_bench_collectives import imitation_of_nccl
from tests.support.exporters import export


@pytest.mark.emulator  # on a GPU, ci/gpu runs the benchmark itself
@pytest.mark.mpi(launches_itself=True)
def test_bench_solver_times_each_way_and_judges_none_on_the_emulator(tmp_path):
    options = ["--min-size=64K", "--max-size=256K", "--time=0.1", "-n", "3"]
    result = gpucomm("bench", "solver", *options, "--json", tmp_path / "solver.json")
    assert result.returncode == 0, result.stderr
    figures = json.loads((tmp_path / "solver.json").read_text())
    rows = [(row["size"] >> 10, list(row["seconds"])) for row in figures["rows"]]
    assert rows == [(size, ["stream", "plain", "staging"]) for size in (64, 256)]
    assert [(target["bound"], target["verdict"]) for target in figures["targets"]] == [
        (0.5, "not judged: the emulator is no GPU"),
        (1.5, "not measured: NCCL needs a real GPU"),
    ]


@pytest.mark.mpi
def test_the_check_passes_nccls_calls_and_notices_work_that_was_not_done(comm):
    """With two ranks both neighbours are the same, and only their order tells messages apart."""
    from mpi4py import MPI

    requests, imitation = [], imitation_of_nccl(comm)

    def start(call):
        def queue(address, count, datatype, rank, _comm, stream):
            assert (datatype, stream) == (7, None)
            requests.append(call(export("cai", address.value, count.value, "float32"), rank))

        return queue

    imitation.ncclGroupStart, imitation.ncclSend = requests.clear, start(comm.Isend)
    imitation.ncclRecv = start(comm.Irecv)
    imitation.ncclGroupEnd = lambda: not MPI.Request.Waitall(requests)
    group = job.RankGroup(comm, 0, {})
    work = solver.Solver(group, 100)
    work.check("NCCL", work.communications(100, nccl.Nccl(group, imitation))["NCCL"])
    with pytest.raises(TransferError, match="from 'idle'"):
        work.check("idle", lambda: None)
