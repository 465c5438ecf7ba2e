import json

import pytest

from tests.cli.command import gpucomm


@pytest.mark.emulator  # on a GPU, ci/gpu runs the benchmark itself
def test_bench_share_times_every_step(tmp_path):
    options = ["--max-size=1M", "--time=0.1"]
    result = gpucomm("bench", "share", *options, "--json", tmp_path / "share.json")
    assert result.returncode == 0, result.stderr
    figures = json.loads((tmp_path / "share.json").read_text())
    steps = [row["step"] for row in figures["rows"]]
    assert steps == ["export", "first open", "repeated open", "close", "state dict"]
    assert all(f"MiB  {step}" in result.stdout for step in steps)
    assert "emulator, not a GPU" in result.stdout
    for row in figures["rows"]:
        assert row["seconds"]["gpucomm"]["median"] > 0
        assert ("vs torch" in row["ratios"]) == (figures["no_baseline"] is None)
