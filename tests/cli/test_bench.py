import json
import os

import pytest

import gpucomm as library
from gpucomm._cli import job
from gpucomm._cli.bench import contenders
from gpucomm._cli.bench.measure import measure
from gpucomm._cli.launch import run_ranks
from gpucomm._cli.output import size_text, time_text
from tests.cli.command import assert_one_line_error, gpucomm
from tests.support.environment import RANKS_ARE_APART, route_taken_for


@pytest.mark.compact
@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize(
    "array",
    ["gpucomm", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch"))],
)
def test_p2p_reports_each_size_with_its_route(tmp_path, array):
    pytest.importorskip(array)
    options = ["--min-size=10001", "--max-size=100k", "--time=0.2", f"--array={array}"]
    result = gpucomm("bench", "p2p", *options, "--json", tmp_path / "p2p.json")
    assert result.returncode == 0, result.stderr
    figures = json.loads((tmp_path / "p2p.json").read_text())
    routes = [(row["size"], row["route"]) for row in figures["rows"]]
    assert routes == [
        *[(size, "inline") for size in (10001, 16384, 65536)],
        (102400, route_taken_for("ipc")),
    ]
    for row in figures["rows"]:
        medians = {name: timing["median"] for name, timing in row["seconds"].items()}
        assert row["ratios"] == {
            "vs staging": medians["staging"] / medians["gpucomm"],
            "vs copy": medians["copy"] / medians["gpucomm"],
        }
        assert f"{size_text(row['size'])}  {row['route']}" in result.stdout
    assert figures["mpi"] in result.stdout
    assert figures["gpus"][0]["name"] in result.stdout
    assert ("emulator, not a GPU" in result.stdout) == (os.environ["GPUCOMM_DRIVER"] == "emulated")
    gpus = 1 if RANKS_ARE_APART else min(len(library.cuda.devices()), 2)
    assert len({gpu["uuid"] for gpu in figures["gpus"]}) == gpus


@pytest.mark.mpi(launches_itself=True)
def test_staged_forces_its_route_in_a_job_that_it_joins(tmp_path):
    options = ["--max-size=256k", "--time=0.1", f"--json={tmp_path}/staged.json"]
    assert run_ranks(2, ["-m", "gpucomm", "bench", "staged", *options], timeout=60) == 0
    (row,) = json.loads((tmp_path / "staged.json").read_text())["rows"]
    assert row["route"] == "staged"
    medians = {name: timing["median"] for name, timing in row["seconds"].items()}
    slowest = max(medians[leg] for leg in ("download", "MPI", "upload"))
    assert row["ratios"]["vs slowest"] == slowest / medians["gpucomm"]


@pytest.mark.mpi(launches_itself=True)
def test_an_error_inside_the_job_ends_it_without_a_traceback():
    result = gpucomm("bench", "p2p", "--min-size=1000T")
    assert result.returncode != 0
    assert "--max-size of 1000 TiB: cuMemAlloc failed" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.mpi(ranks=2)
def test_the_check_notices_a_contender_that_drops_a_byte(comm):
    from mpi4py import MPI

    def all_but_the_last_byte(buffers, repeats):
        message = [buffers.source if comm.rank == 0 else buffers.target, 4999, MPI.BYTE]
        (comm.Send if comm.rank == 0 else comm.Recv)(message, buffers.peer)

    buffers = contenders.Buffers(job.RankGroup(comm, 0, {}), "gpucomm", 5000)
    buffers.check(contenders.GPUCOMM)
    with pytest.raises(library.TransferError, match=f"wrong bytes on rank {comm.rank} from faulty"):
        buffers.check(contenders.Contender("faulty", "", all_but_the_last_byte, uses_mpi=True))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--max-size=big"], "expected a size"),
        (["--min-size=0"], "one byte or more"),
        (["--min-size=2M", "--max-size=1M"], "--min-size is above --max-size"),
        (["--time=nan"], "seconds above zero"),
        (["--json=/no/such/folder/figures.json"], "cannot write"),
    ],
)
def test_a_bad_option_is_refused_before_any_rank_starts(options, cause):
    assert_one_line_error(gpucomm("bench", "p2p", *options), cause)


def test_the_benchmark_never_picks_the_emulator_by_itself():
    assert_one_line_error(gpucomm("bench", "p2p", GPUCOMM_DRIVER="none"), "GPUCOMM_DRIVER=emulated")


@pytest.mark.emulator
def test_a_framework_is_refused_on_the_emulator():
    assert_one_line_error(gpucomm("bench", "p2p", "--array=torch"), "PyTorch")


def test_contenders_take_turns_and_warm_up_is_left_out():
    calls = []

    def contender(name, seconds):
        return lambda repeats: calls.append(name) or seconds.pop(0)

    timings = measure(
        {"a": contender("a", [99, 99, 1, 2, 3, 4, 50]), "b": contender("b", [99] * 2 + [7] * 5)},
        seconds=1e-12,
    )
    assert "".join(calls) == "aabb" + "ab" + "ba" + "ab" + "ba" + "ab"
    assert (timings["a"].median, timings["a"].spread) == (3, 1 / 3)
    assert (timings["b"].median, timings["b"].spread) == (7, 0)


def test_figures_read_well_at_the_edges_of_their_units():
    assert [size_text(size) for size in (8, 1023, 1024, 1536, 1 << 30)] == [
        *("8 B", "1023 B", "1 KiB", "1.5 KiB", "1 GiB")
    ]
    assert [time_text(seconds) for seconds in (4.2e-7, 9.999e-6, 999.9e-6, 0.0123, 1.5)] == [
        *("0.420 us", "10.0 us", "1.00 ms", "12.3 ms", "1.50 s")
    ]
