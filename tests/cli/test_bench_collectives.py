import json

import pytest

import gpucomm as library
from gpucomm._cli import job
from gpucomm._cli.bench import collective_work
from tests.cli.command import gpucomm


@pytest.mark.mpi(launches_itself=True)
def test_each_operation_is_timed_beside_staging_on_three_ranks(tmp_path):
    options = ["--ranks=3", "--min-size=300k", "--max-size=300k", "--time=0.1"]
    result = gpucomm("bench", "collectives", *options, "--json", tmp_path / "figures.json")
    assert result.returncode == 0, result.stderr
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert "Hardware: 3 ranks" in result.stdout
    names = ["Allreduce", "Bcast", "Allgather", "Alltoall"]
    assert [row["work"] for row in figures["rows"]] == names
    largest, *never_slower = figures["targets"]
    assert (largest["work"], largest["bound"]) == ("Allreduce, 256 MiB", 10)
    assert largest["verdict"] == "not measured: outside this run's sizes"
    for row, target in zip(figures["rows"], never_slower, strict=True):
        ours, theirs = (row["seconds"][name]["median"] for name in ("gpucomm", "staging"))
        assert row["ratios"] == {"vs staging": theirs / ours}
        assert target["figure"] == ours / theirs
        assert ("not judged" in target["verdict"]) == figures["emulated"]


@pytest.mark.mpi(ranks=3)
def test_the_check_passes_both_ways_and_notices_work_that_was_not_done(comm):

    group = job.RankGroup(comm, 0, {})
    memory = collective_work.Memory(group, "gpucomm", 4000)
    for name, operation in collective_work.OPERATIONS.items():
        for size in (1, 4000):  # less than an element for each rank, and no multiple of them
            work = operation(group, memory, size)
            work.check("staging")
            work.check("gpucomm")
        work.loops["idle"] = lambda repeats: None
        if name == "Bcast" and comm.rank == 0:
            work.check("idle")
        else:
            with pytest.raises(library.TransferError, match=f"from idle's {name}"):
                work.check("idle")
