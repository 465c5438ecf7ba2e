import json
import types
from functools import partial

import pytest

import gpucomm as library
from gpucomm._cli import job
from gpucomm._cli.bench import collective_work, nccl, targets
from gpucomm._cli.bench.measure import Timing
from tests.cli.command import gpucomm
from tests.support.exporters import export


@pytest.mark.mpi(launches_itself=True)
def test_each_operation_is_timed_beside_staging_on_three_ranks(tmp_path):
    options = ["--ranks=3", "--min-size=300k", "--max-size=300k", "--time=0.1"]
    result = gpucomm("bench", "collectives", *options, "--json", tmp_path / "figures.json")
    assert result.returncode == 0, result.stderr
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert "Hardware: 3 ranks" in result.stdout
    names = ["Allreduce", "Bcast", "Allgather", "Alltoall"]
    assert [row["work"] for row in figures["rows"]] == names
    over_floor, over_staging, *others = figures["targets"]
    for target, bound in ((over_floor, 1.3), (over_staging, 50)):
        assert (target["work"], target["bound"]) == ("Allreduce, 256 MiB", bound)
        assert target["verdict"] == "not measured: outside this run's sizes"
    shares = [4 / 3, 1, 2 / 3, 2 / 3]
    for row, target, share in zip(figures["rows"], others[::2], shares, strict=True):
        ours, theirs = (row["seconds"][name]["median"] for name in ("gpucomm", "staging"))
        assert row["ratios"]["vs staging"] == theirs / ours
        assert row["ratios"]["vs floor"] == row["seconds"]["floor"]["median"] / ours
        assert row["bus_bandwidth"] == pytest.approx(300 * 1024 * share / ours)
        assert list(row["cost"].values())[:3] == [1, 0, 0]
        assert target["figure"] == ours / theirs
        assert ("not judged" in target["verdict"]) == figures["emulated"]
    assert all(target["verdict"].startswith("not measured") for target in others[1::2])


def test_the_targets_beside_the_floor_and_nccl():
    seconds = {"gpucomm": 6.0, "staging": 600.0, "floor": 3.0, "NCCL": 4.0}
    timings = {name: Timing(each, each, each, 9, 1) for name, each in seconds.items()}
    by_size = {8: timings | {"NCCL": Timing(1, 1, 1, 9, 1)}, 256 << 20: timings}
    found = targets.of_collective("Allreduce", by_size, {"emulated": False}, 2.0, "")
    assert [(it.figure, it.verdict) for it in found] == [
        (1.2, "holds"),
        (100, "holds"),
        (0.01, "holds"),
        (1.5, "MISSED"),
    ]


def imitation_of_nccl(comm):
    """With the meanings that NCCL's manual gives the arguments."""

    def floats(address, count):
        return export("cai", address.value, count, "float32")

    def collective(name, sent_blocks, received_blocks):
        def call(source, target, count, datatype, *rest):
            assert datatype == 7 and rest[-1] is None and rest[:-2] in ((), (0,))
            sent = floats(source, sent_blocks * count.value)
            getattr(comm, name)(sent, floats(target, received_blocks * count.value))

        return call

    def broadcast(source, target, count, datatype, root, _comm, _stream):
        assert datatype == 7 and source.value == target.value
        comm.Bcast(floats(target, count.value), root)

    def init(_comm, size, identity, rank):
        assert (size, rank, identity.bytes[127]) == (comm.size, comm.rank, 42)

    return types.SimpleNamespace(
        ncclGetErrorString=lambda code: b"",
        ncclGetUniqueId=lambda identity: identity._obj.bytes.__setitem__(127, 42),
        ncclCommInitRank=init,
        ncclAllReduce=collective("Allreduce", 1, 1),
        ncclAllGather=collective("Allgather", 1, comm.size),
        ncclAlltoAll=collective("Alltoall", comm.size, comm.size),
        ncclBroadcast=broadcast,
    )


@pytest.mark.mpi(ranks=3)
def test_the_check_passes_every_way_and_notices_work_that_was_not_done(comm):

    group = job.RankGroup(comm, 0, {})
    memory = collective_work.Memory(group, "gpucomm", 4000)
    baseline = nccl.Nccl(group, imitation_of_nccl(comm))
    for name, operation in collective_work.OPERATIONS.items():
        for size in (1, 4000):  # less than an element for each rank, and no multiple of them
            work = operation(group, memory, size)
            work.check("staging")
            work.check("gpucomm")
            work.loops["NCCL"] = partial(work.nccl, baseline)
            work.check("NCCL")
        work.loops["idle"] = lambda repeats: None
        if name == "Bcast" and comm.rank == 0:
            work.check("idle")
        else:
            with pytest.raises(library.TransferError, match=f"from idle's {name}"):
                work.check("idle")
