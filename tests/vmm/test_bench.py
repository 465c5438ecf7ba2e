import json

import pytest

from tests.cli.command import gpucomm


@pytest.mark.emulator  # on a GPU, ci/gpu runs the benchmark itself
@pytest.mark.needs("one node")
@pytest.mark.mpi(launches_itself=True)
def test_bench_vmm_compares_both_kinds_of_memory(tmp_path):
    options = ["--min-size=1M", "--max-size=4M", "--time=0.1"]
    result = gpucomm("bench", "vmm", *options, "--json", tmp_path / "vmm.json")
    assert result.returncode == 0, result.stderr
    figures = json.loads((tmp_path / "vmm.json").read_text())
    rows = [(row["size"] >> 20, row["route"], list(row["seconds"])) for row in figures["rows"]]
    assert rows == [(size, "ipc", ["VMM", "cudaMalloc"]) for size in (1, 4)]
    (target,) = figures["targets"]
    assert (target["bound"], target["verdict"]) == (1.1, "not judged: the emulator is no GPU")
